//! When an acquisition sends its next operation.

use std::time::Duration;

use crate::time::{MonotonicTime, ms};

/// The backoff for each acquisition of the client, which bounds all retries to 10,000 a second.
const BACKOFF_PER_ACQUISITION: Duration = Duration::from_micros(100);
const MAX_BACKOFF: Duration = ms(1000);
/// Coalesces the rechecks of several connections that reconnect together.
const MIN_RECHECK_INTERVAL: Duration = ms(50);

#[derive(Default)]
pub(super) struct RetryState {
    attempt: u32,
    last_sent_at: MonotonicTime,
    next_send_at: MonotonicTime,
    /// Whether the latest attempt is unanswered.
    is_in_flight: bool,
    /// The next send must not be postponed by the reply to an earlier attempt.
    needs_recheck: bool,
    /// Attempts in a row that were resent without a reply.
    resend_count: u32,
    consecutive_failure_count: u32,
}

impl RetryState {
    pub fn starting_after(attempt: u32) -> Self {
        Self { attempt, ..Self::default() }
    }

    /// Returns the new attempt's number. Without a reply it is resent after `retry_timeout`, which
    /// doubles for each resend, up to `max_retry_timeout`.
    pub fn record_send(
        &mut self,
        now: MonotonicTime,
        retry_timeout: Duration,
        max_retry_timeout: Duration,
    ) -> u32 {
        self.resend_count = if self.is_in_flight { (self.resend_count + 1).min(8) } else { 0 };
        self.attempt = self.attempt.wrapping_add(1);
        (self.last_sent_at, self.is_in_flight, self.needs_recheck) = (now, true, false);
        self.next_send_at = now + (retry_timeout * (1 << self.resend_count)).min(max_retry_timeout);
        self.attempt
    }

    pub fn record_reply(&mut self, attempt: u32) {
        self.is_in_flight &= attempt != self.attempt;
    }

    pub fn reset_failures(&mut self) {
        self.consecutive_failure_count = 0;
    }

    /// Starts a phase whose first operation is due at `send_at`.
    pub fn start_phase(&mut self, send_at: MonotonicTime) {
        let (attempt, last_sent_at) = (self.attempt, self.last_sent_at);
        *self = Self { attempt, last_sent_at, next_send_at: send_at, ..Self::default() };
    }

    /// Schedules the retry of a failed operation. The first retry is immediate, because the usual
    /// cause is a connection that was closed while idle.
    pub fn back_off(&mut self, now: MonotonicTime, max_delay: Duration, acquisition_count: usize) {
        let count = u32::try_from(acquisition_count).unwrap_or(u32::MAX);
        let load_delay = (BACKOFF_PER_ACQUISITION * count).min(MAX_BACKOFF);
        let delay = match self.consecutive_failure_count {
            0 => Duration::ZERO,
            failure_count => ms(5 << failure_count.min(10)).min(max_delay).max(load_delay),
        };
        self.consecutive_failure_count = self.consecutive_failure_count.saturating_add(1);
        self.next_send_at = now + delay;
    }

    pub fn schedule_send(&mut self, send_at: MonotonicTime) {
        self.next_send_at = send_at;
    }

    /// Schedules a periodic send, unless a recheck is due earlier.
    pub fn schedule_periodic_send(&mut self, send_at: MonotonicTime) {
        if !self.needs_recheck {
            self.next_send_at = send_at;
        }
    }

    pub fn request_recheck(&mut self, now: MonotonicTime) {
        let send_at = now.max(self.last_sent_at + MIN_RECHECK_INTERVAL);
        (self.next_send_at, self.needs_recheck) = (self.next_send_at.min(send_at), true);
    }

    pub fn get_attempt(&self) -> u32 {
        self.attempt
    }

    pub fn get_last_send_time(&self) -> MonotonicTime {
        self.last_sent_at
    }

    pub fn get_next_send_time(&self) -> MonotonicTime {
        self.next_send_at
    }

    pub fn is_in_flight(&self) -> bool {
        self.is_in_flight
    }

    pub fn is_failing(&self) -> bool {
        self.consecutive_failure_count > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_backoff_grows_with_the_number_of_acquisitions() {
        for (acquisition_count, expected_ms) in [(1, 10), (3000, 300), (usize::MAX, 1000)] {
            let mut retry = RetryState::default();
            for expected in [Duration::ZERO, ms(expected_ms)] {
                retry.back_off(MonotonicTime::PAST, ms(200), acquisition_count);
                assert_eq!(retry.get_next_send_time() - MonotonicTime::PAST, expected);
            }
            assert!(retry.is_failing());
            retry.reset_failures();
            assert!(!retry.is_failing());
        }
    }

    #[test]
    fn only_a_reply_to_the_latest_attempt_resets_the_resend_interval() {
        let mut retry = RetryState::starting_after(4);
        for (attempt, expected_ms, answered_attempt) in [(5, 10, 4), (6, 20, 6), (7, 10, 7)] {
            assert_eq!(retry.record_send(MonotonicTime::PAST, ms(10), ms(100)), attempt);
            assert_eq!(retry.get_next_send_time() - MonotonicTime::PAST, ms(expected_ms));
            retry.record_reply(answered_attempt);
        }
    }
}
