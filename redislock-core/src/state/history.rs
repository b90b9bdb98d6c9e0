//! What an acquisition's operations may have stored in Redis, or may still store.
//!
//! It covers acquires, and also renewals, because a backend may send one as a restore.

use std::time::Duration;

use crate::protocol::{Action, Operation, Outcome};
use crate::time::MonotonicTime;

#[derive(Default)]
pub(super) struct AcquireHistory {
    may_be_stored: bool,
    /// A grant can write a `once` record, which outlasts the lock unless a release deletes it.
    has_grant: bool,
    unanswered_count: u32,
    /// When the server starts to ignore the latest operation.
    latest_expires_at: MonotonicTime,
    /// Until then, an operation that failed in doubt may still arrive.
    in_doubt_until: MonotonicTime,
    /// Operations or replies may be out of order, so a reply does not show the final state.
    has_reordering: bool,
}

impl AcquireHistory {
    pub fn record_send(&mut self, now: MonotonicTime, expiry: Duration) {
        self.has_reordering |= self.unanswered_count > 0 || now < self.in_doubt_until;
        self.unanswered_count += 1;
        self.latest_expires_at = now + expiry;
    }

    pub fn record_outcome(&mut self, operation: &Operation, outcome: &Outcome, expiry: Duration) {
        self.unanswered_count = self.unanswered_count.saturating_sub(1);
        match (operation.action, outcome) {
            (_, Outcome::Failed(error)) if error.in_doubt => {
                self.may_be_stored = true;
                self.in_doubt_until = self.in_doubt_until.max(operation.sent_at + expiry);
            }
            (_, Outcome::Failed(_)) => {}
            // These replies leave no queue entry.
            (Action::Acquire { queue: false, .. }, Outcome::Busy { .. })
            | (_, Outcome::Recorded(_)) => self.may_be_stored &= self.has_reordering,
            (_, Outcome::Granted(_)) => self.record_grant(),
            _ => self.may_be_stored = true,
        }
    }

    pub fn record_grant(&mut self) {
        self.has_grant = true;
    }

    /// The time from which no operation can take effect.
    pub fn get_settle_time(&self) -> MonotonicTime {
        if self.unanswered_count > 0 { self.latest_expires_at } else { self.in_doubt_until }
    }

    pub fn may_store_later(&self, now: MonotonicTime) -> bool {
        now < self.get_settle_time()
    }

    pub fn needs_release(&self) -> bool {
        self.has_grant || self.may_be_stored || self.unanswered_count > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::BackendError;

    const EXPIRY: Duration = Duration::from_micros(100);
    const BUSY: Outcome = Outcome::Busy { retry_in: Duration::ZERO };

    fn send_acquire(history: &mut AcquireHistory, time_us: u64, queue: bool) -> Operation {
        let action =
            Action::Acquire { queue, reserve_tokens: false, waiter_count: 1, proposed_token: 0 };
        history.record_send(MonotonicTime(time_us), EXPIRY);
        Operation { sent_at: MonotonicTime(time_us), ..Operation::unowned("key".into(), action) }
    }

    #[test]
    fn a_busy_reply_without_queueing_removes_the_queue_entry() {
        let mut history = AcquireHistory::default();
        for (time_us, queue) in [(1, true), (2, false)] {
            let acquire = send_acquire(&mut history, time_us, queue);
            history.record_outcome(&acquire, &BUSY, EXPIRY);
            assert_eq!(history.needs_release(), queue);
        }
    }

    #[test]
    fn an_acquire_in_doubt_counts_until_it_expires() {
        for (time_us, needs_release) in [(100, true), (101, false)] {
            let mut history = AcquireHistory::default();
            let first = send_acquire(&mut history, 1, true);
            let failure = Outcome::Failed(BackendError::unanswered("server", "no reply"));
            history.record_outcome(&first, &failure, EXPIRY);
            assert_eq!(history.get_settle_time(), MonotonicTime(101));
            let second = send_acquire(&mut history, time_us, false);
            history.record_outcome(&second, &BUSY, EXPIRY);
            assert_eq!(history.needs_release(), needs_release);
        }
    }
}
