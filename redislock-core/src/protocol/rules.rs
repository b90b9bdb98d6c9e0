//! The constants and timing rules of the stored format. The memory store uses them directly, and
//! `script` substitutes the constants into the Lua source.

use super::{LockOptions, Mode, Operation, Waiting};
use crate::config::Interop;

/// How long the lock is reserved for a waiter that must claim it with an acquire.
pub(crate) const RESERVATION_MS: u64 = 3000;
/// The greatest age of a waiter's recorded acquire at which a push can carry the grant.
pub(crate) const PUSH_WINDOW_MS: u64 = 500;
/// The push window is also at most the lease divided by this.
pub(crate) const PUSH_WINDOW_DIVISOR: u64 = 10;
/// The poll interval at the head of the queue.
pub(crate) const POLL_INTERVAL_MS: u64 = 1000;
pub(crate) const MAX_POLL_INTERVAL_MS: u64 = 5000;
/// The poll interval at the head of the queue without a subscription, and for a foreign value.
pub(crate) const UNSUBSCRIBED_POLL_INTERVAL_MS: u64 = 50;
/// The poll interval while admission has run out of steps, so that polls continue it.
pub(crate) const BACKLOG_POLL_INTERVAL_MS: u64 = 5;
/// The poll interval grows by its initial value after this many queue positions.
pub(crate) const POSITIONS_PER_INTERVAL: u64 = 16;
/// A queue entry lasts this many poll intervals, plus the margin.
pub(crate) const INTERVALS_PER_ENTRY: u64 = 3;
/// How late a poll may be without losing its queue entry.
pub(crate) const POLL_MARGIN_MS: u64 = 3000;
/// The lifetime of a waiting writer's intent on a quorum.
pub(crate) const INTENT_TTL_MS: u64 = 300;
/// The most waiters that one call admits or discards for one key.
pub(crate) const MAX_ADMISSION_STEPS: u64 = 256;
/// The most holders and waiters of one key.
pub(crate) const MAX_ENTRIES: u64 = 100_000;
/// An `every` call counts for the next period if it is early by at most the period divided by
/// this, and at most [`MAX_EARLY_MS`].
pub(crate) const EARLY_WINDOW_DIVISOR: u64 = 20;
pub(crate) const MAX_EARLY_MS: u64 = 30_000;
/// No tokens are reserved while the counter leads the clock by this much: after data loss only
/// the clock keeps tokens rising.
pub(crate) const MAX_COUNTER_LEAD_US: u64 = 2000;
/// A lead above this means that the clock was set back, so tokens are reserved again.
pub(crate) const CLOCK_STEP_US: u64 = 1_000_000;

/// How a waiter is notified that it is admitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Notification {
    /// By a pushed grant within the push window, and by a reservation after it.
    Grant,
    Reservation,
    /// By a reservation, or by a wake-up when the `once` record is final.
    Once,
    /// By its own poll.
    Poll,
    /// Never: the entry is a writer's intent on a quorum.
    Intent,
}

impl Notification {
    pub fn select(waiting: Waiting, is_open_ended: bool, has_once: bool) -> Self {
        match waiting {
            Waiting::Unqueued => Self::Intent,
            Waiting::Poll => Self::Poll,
            _ if has_once => Self::Once,
            Waiting::Handoff if is_open_ended => Self::Grant,
            Waiting::Handoff | Waiting::Reservation => Self::Reservation,
        }
    }

    pub fn needs_subscription(self) -> bool {
        !matches!(self, Self::Poll | Self::Intent)
    }
}

impl LockOptions {
    /// The server time until which a used grant made at `granted_ms` keeps the key.
    pub fn get_minimum_expiry(&self, granted_ms: u64) -> u64 {
        let early_ms = (self.period_ms / EARLY_WINDOW_DIVISOR).min(MAX_EARLY_MS);
        let period_end = (granted_ms + early_ms)
            .checked_div(self.period_ms)
            .map_or(0, |index| (index + 1) * self.period_ms - early_ms);
        period_end.max(granted_ms + self.hold_at_least_ms)
    }

    /// The expiry of a grant made at `granted_ms`, before any renewal.
    pub fn get_initial_expiry(&self, granted_ms: u64) -> u64 {
        self.get_minimum_expiry(granted_ms).max(granted_ms + self.get_stored_lease_ms())
    }

    /// The expiry that a renewal at `now_ms` asks for; zero without the watchdog.
    pub fn get_renewed_expiry(&self, granted_ms: u64, now_ms: u64) -> u64 {
        match self.hold_at_most_ms {
            _ if !self.watchdog => 0,
            0 => now_ms + self.lease_ms,
            limit_ms => (now_ms + self.lease_ms).min(granted_ms + limit_ms),
        }
    }
}

/// Returns the reason why the configuration cannot serve `operation`, if it is an acquire.
pub(crate) fn find_unsupported_option(
    operation: &Operation,
    waiting: Waiting,
    interop: Option<Interop>,
) -> Option<&'static str> {
    let LockOptions { mode, fair, .. } = operation.lock_options;
    let has_once = operation.get_once().is_some();
    if !operation.is_acquire() {
        None
    } else if interop.is_some() && (mode != Mode::EXCLUSIVE || fair || has_once) {
        Some(
            "`interop` supports only exclusive locks; use a client without `interop` for \
             `shared`, `permits`, `fair` and `once`",
        )
    } else if waiting == Waiting::Unqueued && has_once {
        Some("a quorum cannot store `once` records; use a single primary, Sentinel or Cluster")
    } else {
        None
    }
}

/// The reason for refusing an acquire when the key has [`MAX_ENTRIES`] entries.
pub(crate) fn describe_entry_limit() -> String {
    format!("the lock has {MAX_ENTRIES} holders and waiters, which is the limit")
}

pub(crate) const DEADLINE_PASSED: &str = "the request reached the server after its deadline";

/// The reason for refusing an acquire during the restart grace period.
pub(crate) fn describe_restart_grace(remaining_ms: u64) -> String {
    format!(
        "the server restarted, and acquires wait {remaining_ms} ms more while holders restore \
         their locks (restart_grace)"
    )
}
