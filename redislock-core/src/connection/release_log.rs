//! The releases that a server may lack after a failover or an outage. No caller waits for a release
//! to reach a replica or a quorum's minority, so without a repeat its key would stay locked.

use std::collections::VecDeque;

use crate::protocol::Operation;
use crate::time::MonotonicTime;

/// Later releases are dropped: the oldest are those whose acquires reached the server.
const CAPACITY: usize = 100_000;

/// Ordered by the time of recording.
#[derive(Default)]
pub(super) struct ReleaseLog(VecDeque<(MonotonicTime, Operation)>);

impl ReleaseLog {
    pub fn record_release(&mut self, release: &Operation, now: MonotonicTime) {
        if self.0.len() < CAPACITY {
            self.0.push_back((now, release.clone()));
        }
    }

    /// Replicas have confirmed a write that was sent at `sent_at`, and so every earlier one.
    pub fn remove_confirmed(&mut self, sent_at: MonotonicTime) {
        self.0.drain(..self.0.partition_point(|(recorded_at, _)| *recorded_at < sent_at));
    }

    pub fn remove_expired(&mut self, now: MonotonicTime) {
        self.0.retain(|(_, release)| now < release.get_release_deadline());
    }

    /// Removes and returns the oldest releases, at most `max_count`.
    pub fn take_releases(&mut self, max_count: usize) -> Vec<Operation> {
        self.0.drain(..max_count.min(self.0.len())).map(|(_, release)| release).collect()
    }
}
