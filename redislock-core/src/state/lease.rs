//! The local deadline of a granted lease, and the tokens that came with it.

use std::time::Duration;

use crate::protocol::{Grant, GrantRecord, LockOptions, MAX_LOCAL_HANDOFFS};
use crate::time::{MonotonicTime, ms};

/// How long after a grant the lock may still be offered to a local waiter.
const LOCAL_HANDOFF_WINDOW: Duration = ms(10);
/// Renewals aim to keep this much of a lease in reserve. It outlasts the 60 s for which a primary
/// cannot confirm writes after the host of its only replica has died.
const LEASE_RESERVE: Duration = Duration::from_secs(80);
/// The shortest renewal interval that `LEASE_RESERVE` can cause.
const MIN_RESERVE_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct LeaseState {
    next_token: u64,
    /// The last token that Redis reserved for local handoffs.
    last_token: u64,
    record: GrantRecord,
    accepted_at: MonotonicTime,
    /// When the lease may have expired in Redis.
    deadline: MonotonicTime,
    /// The limit that `hold_at_most` sets on `deadline`.
    max_deadline: MonotonicTime,
    /// A handle is issued only while more than this remains until `deadline`.
    min_remaining: Duration,
}

impl LeaseState {
    /// Accepts a grant that Redis made no earlier than `requested_at`, unless too little of its
    /// lease remains.
    pub fn accept_grant(
        now: MonotonicTime,
        grant: Grant,
        requested_at: MonotonicTime,
        options: &LockOptions,
        allows_handoffs: bool,
    ) -> Option<Self> {
        let max_deadline = match options.hold_at_most_ms {
            0 => MonotonicTime::NEVER,
            limit_ms => requested_at + subtract_drift(ms(limit_ms)),
        };
        let deadline = (requested_at + subtract_drift(options.get_lease())).min(max_deadline);
        let handoff_count =
            if grant.reserve_tokens && allows_handoffs { MAX_LOCAL_HANDOFFS } else { 0 };
        let last_token = grant.token.saturating_add(handoff_count);
        let lease = Self {
            next_token: grant.token,
            last_token,
            record: GrantRecord {
                token: last_token,
                granted_at: requested_at,
                confirmed_at: requested_at,
            },
            accepted_at: now,
            deadline,
            max_deadline,
            min_remaining: (deadline - requested_at) / 3,
        };
        lease.can_start_body(now).then_some(lease)
    }

    pub fn can_start_body(&self, now: MonotonicTime) -> bool {
        self.deadline - now > self.min_remaining
    }

    pub fn can_offer(&self, now: MonotonicTime) -> bool {
        self.next_token <= self.last_token
            && now < self.accepted_at + LOCAL_HANDOFF_WINDOW
            && self.can_start_body(now)
    }

    pub fn take_token(&mut self) -> u64 {
        let token = self.next_token;
        self.next_token = token.saturating_add(1);
        token
    }

    pub fn raise_token(&mut self, token: u64) {
        self.record.token = self.record.token.max(token);
    }

    /// Applies a successful renewal that was sent at `sent_at`.
    pub fn record_renewal(&mut self, sent_at: MonotonicTime, options: &LockOptions) {
        self.record.confirmed_at = self.record.confirmed_at.max(sent_at);
        if options.watchdog {
            let renewed = sent_at + subtract_drift(options.get_lease());
            self.deadline = self.deadline.max(renewed.min(self.max_deadline));
        }
    }

    pub fn get_renewal_time(&self, options: &LockOptions) -> MonotonicTime {
        if !options.watchdog {
            return MonotonicTime::NEVER;
        }
        let lease = options.get_lease();
        let reserve_interval = lease.saturating_sub(LEASE_RESERVE).max(MIN_RESERVE_INTERVAL);
        self.record.confirmed_at + reserve_interval.min(lease / 3)
    }

    pub fn get_deadline(&self) -> MonotonicTime {
        self.deadline
    }

    pub fn get_record(&self) -> GrantRecord {
        self.record
    }
}

/// Subtracts 2% for clock drift and 2 ms for Redis's rounding.
fn subtract_drift(lease: Duration) -> Duration {
    lease.saturating_sub(lease / 50 + ms(2))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Mode;

    fn to_time(time_ms: u64) -> MonotonicTime {
        MonotonicTime::PAST + ms(time_ms)
    }

    fn accept_lease(lease_ms: u64, hold_at_most_ms: u64) -> (LeaseState, LockOptions) {
        let options = LockOptions {
            mode: Mode::EXCLUSIVE,
            fair: false,
            watchdog: true,
            lease_ms,
            hold_at_least_ms: 0,
            hold_at_most_ms,
            period_ms: 0,
        };
        let grant = Grant { token: 7, reserve_tokens: false };
        (LeaseState::accept_grant(to_time(5), grant, to_time(0), &options, true).unwrap(), options)
    }

    #[test]
    fn renewals_keep_two_thirds_of_the_lease_or_the_reserve() {
        for (lease_ms, expected_ms) in
            [(3000, 1000), (60_000, 10_000), (100_000, 20_000), (300_000, 100_000)]
        {
            let (lease, options) = accept_lease(lease_ms, 0);
            assert_eq!(lease.get_renewal_time(&options), to_time(expected_ms));
        }
    }

    #[test]
    fn a_deadline_never_falls_and_stops_at_hold_at_most() {
        let (mut lease, options) = accept_lease(1000, 2000);
        for (sent_at_ms, expected_ms) in [(0, 978), (500, 1478), (400, 1478), (1400, 1958)] {
            lease.record_renewal(to_time(sent_at_ms), &options);
            assert_eq!(lease.get_deadline(), to_time(expected_ms));
        }
    }

    #[test]
    fn a_grant_without_reserved_tokens_is_offered_once_while_over_a_third_remains() {
        let (mut lease, _) = accept_lease(1000, 0);
        assert!(lease.can_start_body(to_time(651)) && !lease.can_start_body(to_time(652)));
        assert!(lease.can_offer(to_time(5)));
        assert_eq!(lease.take_token(), 7);
        assert!(!lease.can_offer(to_time(5)));
    }
}
