//! The server side of the protocol as a deterministic data structure: operations and the time go
//! in, and outcomes and pushes come out.

use std::sync::Arc;

use foldhash::HashMap;

use super::lock::Lock;
use super::transaction::{ADDRESS, Record, SharedState, StoreClient, Transaction};
use crate::protocol::rules::{DEADLINE_PASSED, describe_restart_grace};
use crate::protocol::{Action, BackendError, BackendErrorKind, Operation, Outcome, Push};
use crate::time::{MonotonicTime, to_millis};

/// Locks and `once` records with the same semantics as the Lua script.
#[derive(Default)]
pub(crate) struct MemoryStore {
    /// The Unix time in microseconds at `MonotonicTime(0)`.
    epoch_us: u64,
    locks: HashMap<Arc<str>, Lock>,
    records: HashMap<Arc<str>, Record>,
    shared: SharedState,
    grace_until: MonotonicTime,
    /// The number of locks and records at which the expired ones are next deleted.
    cleanup_threshold: usize,
}

impl MemoryStore {
    /// `epoch_us` is the Unix time in microseconds at `MonotonicTime(0)`. Tokens and `every`
    /// periods derive from it.
    pub fn new(epoch_us: u64) -> Self {
        Self { epoch_us, ..Self::default() }
    }

    /// Executes `operation`. `now` must not decrease between calls.
    pub fn apply(
        &mut self,
        now: MonotonicTime,
        client: &StoreClient,
        operation: &Operation,
    ) -> Outcome {
        let refuse = |cause: &str| {
            Outcome::Failed(BackendError::new(BackendErrorKind::Transient, ADDRESS, cause))
        };
        if operation.has_deadline() && now > operation.sent_at + client.command_timeout {
            return refuse(DEADLINE_PASSED);
        }
        if operation.is_acquire() && now < self.grace_until {
            return refuse(&describe_restart_grace(to_millis(self.grace_until - now)));
        }
        let now_us = self.epoch_us.wrapping_add(now.0);
        let (key, now_ms) = (&operation.key, now_us / 1000);
        if operation.action == Action::Inspect {
            let info = self.locks.get(key).and_then(|lock| lock.describe(key, now_ms));
            return info.map_or(Outcome::Absent, |info| Outcome::Found(Box::new(info)));
        }
        self.delete_expired(now_ms);
        let mut record = self.records.remove(key).filter(|record| record.expiry > now_ms);
        if operation.action == Action::Forget {
            return record.map_or(Outcome::Absent, |_| Outcome::Done);
        }
        let mut lock = self.locks.remove(key).unwrap_or_default();
        let outcome =
            Transaction::new(&mut lock, &mut record, &mut self.shared, client, operation, now_us)
                .execute(now >= self.grace_until);
        if lock.len() > 0 {
            self.locks.insert(key.clone(), lock);
        }
        self.records.extend(record.map(|record| (key.clone(), record)));
        outcome
    }

    /// Removes and returns the pending pushes, each with the name of its recipient.
    pub fn take_pushes(&mut self) -> Vec<(Arc<str>, Push)> {
        std::mem::take(&mut self.shared.pushes)
    }

    /// Sets whether `client` has a subscription, as every client does initially. The waiters of a
    /// client without one are discarded at the head of the queue, unless they poll.
    #[cfg(test)]
    pub fn set_subscribed(&mut self, client: &Arc<str>, is_subscribed: bool) {
        if is_subscribed {
            self.shared.unsubscribed.remove(client);
        } else {
            self.shared.unsubscribed.insert(client.clone());
        }
    }

    /// Refuses acquires and admits no waiter before `time`, as after a server restart.
    #[cfg(test)]
    pub fn set_grace_until(&mut self, time: MonotonicTime) {
        self.grace_until = time;
    }

    /// The keys of all locks in arbitrary order, possibly including expired ones.
    pub fn list_keys(&self) -> Vec<Arc<str>> {
        self.locks.keys().cloned().collect()
    }

    fn delete_expired(&mut self, now_ms: u64) {
        if self.locks.len() + self.records.len() > self.cleanup_threshold {
            self.locks.retain(|_, lock| lock.has_live_entry(now_ms));
            self.records.retain(|_, record| record.expiry > now_ms);
            self.cleanup_threshold = (self.locks.len() + self.records.len()) * 2 + 64;
        }
    }
}
