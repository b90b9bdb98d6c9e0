//! The `Acquiring` phase: sending acquires, waiting in Redis's queue, and rejecting waiters.

use std::time::Duration;

use super::{Phase, StateMachine};
use crate::protocol::{
    Action, BackendError, BackendErrorKind, Grant, OnceRecord, Operation, Outcome, Push,
};
use crate::state::ids::{AcquisitionId, QueueId};
use crate::state::queues::{AcquireError, AcquireOptions};
use crate::time::{MonotonicTime, ms};

/// The attempts that a caller without a wait gets when a quorum's votes are split.
const MAX_SPLIT_VOTE_ATTEMPTS: u32 = 4;
/// A pushed grant is claimed again, for a new lease, if its acquire is older than this or than a
/// fifth of the lease.
const MAX_PUSHED_GRANT_AGE: Duration = ms(1000);
const MAX_ACQUIRE_BACKOFF: Duration = ms(200);

impl StateMachine {
    pub(super) fn start_acquisition(&mut self, queue: QueueId, options: AcquireOptions) {
        let (key, phase) = (self.queues.get_key(queue).clone(), Phase::Acquiring(queue));
        let id = self.insert_acquisition(key, options.lock_options, options.details, phase);
        self.acquisitions[id].retry.start_phase(self.queues.get_backoff(queue).not_before);
        self.queues.attach_acquisition(queue, id);
        self.drive_acquiring(id, queue);
    }

    /// Sends an acquire if one is due, and sets the timer.
    pub(super) fn drive_acquiring(&mut self, id: AcquisitionId, queue: QueueId) {
        let overdue_since = self.queues.get_oldest_overdue_time(queue);
        let retry = &self.acquisitions[id].retry;
        // A wait ends with one more attempt, which also distinguishes a busy lock from an outage.
        let needs_last_attempt = overdue_since.is_some_and(|it| it > retry.get_last_send_time())
            && !retry.is_in_flight()
            && !retry.is_failing()
            && self.queues.get_backoff(queue).not_before <= self.now;
        if needs_last_attempt || retry.get_next_send_time() <= self.now {
            let waiter_count = self.queues.count_candidates(queue);
            let action = Action::Acquire {
                queue: self.queues.has_time_to_wait(queue),
                reserve_tokens: waiter_count > 1 && self.allows_local_handoffs(id),
                waiter_count: waiter_count.try_into().unwrap_or(u32::MAX),
                proposed_token: 0,
            };
            self.resend_unawaited_releases(id);
            self.send_operation(id, action, self.timeouts.retry, self.timeouts.command);
        }
        let deadline = overdue_since.map_or(MonotonicTime::NEVER, |it| it + self.timeouts.reply);
        self.schedule_acquisition_timer(id, deadline);
    }

    pub(super) fn handle_acquiring_timer(&mut self, queue: QueueId) {
        if let Some(cutoff) = self.now.checked_sub(self.timeouts.reply) {
            let last_error = self.queues.get_backoff(queue).last_error.as_deref().cloned();
            let error = last_error.map_or(AcquireError::Timeout, AcquireError::Failed);
            self.queues.reject_overdue(queue, cutoff, &error);
        }
        self.queues.mark_dirty(queue);
    }

    pub(super) fn handle_acquire_outcome(
        &mut self,
        id: AcquisitionId,
        queue: QueueId,
        operation: &Operation,
        outcome: Outcome,
    ) {
        self.queues.mark_dirty(queue);
        self.queues.get_backoff(queue).last_error = None;
        match outcome {
            // The server may have lost this lock, and no recheck has covered it.
            Outcome::Granted(_) if operation.sent_at < self.acquisitions[id].server_changed_at => {
                let retry = &mut self.acquisitions[id].retry;
                if !retry.is_in_flight() {
                    retry.schedule_send(self.now);
                }
            }
            Outcome::Granted(grant) => {
                if !self.accept_grant(id, queue, grant, operation.sent_at) {
                    let error = describe_slow_grant(self.now - operation.sent_at, operation);
                    self.handle_acquire_error(id, queue, error);
                }
            }
            Outcome::Busy { retry_in } => self.handle_busy(id, queue, operation, retry_in),
            Outcome::Outvoted { split } => self.handle_outvoted(id, queue, operation, split),
            Outcome::Recorded(record) => self.handle_once_record(id, queue, operation, record),
            Outcome::Failed(error) => self.handle_acquire_error(id, queue, error),
            _ => {}
        }
    }

    pub(super) fn handle_push_while_acquiring(
        &mut self,
        id: AcquisitionId,
        queue: QueueId,
        push: Push,
    ) {
        self.queues.mark_dirty(queue);
        let acquisition = &self.acquisitions[id];
        let sent_at = acquisition.retry.get_last_send_time();
        let max_age = MAX_PUSHED_GRANT_AGE.min(acquisition.options.get_lease() / 5);
        let is_handled = match push {
            // Redis received `attempt` before it made the grant, so the lease began after
            // `sent_at`. A push for an earlier attempt may be arbitrarily stale.
            Push::Granted { attempt, token, .. }
                if attempt == acquisition.retry.get_attempt()
                    && self.now - sent_at <= max_age
                    && acquisition.server_changed_at <= sent_at =>
            {
                let grant = Grant { token, reserve_tokens: true };
                self.accept_grant(id, queue, grant, sent_at)
            }
            // The reply that granted the evicted lock may still arrive, so the id is unusable.
            Push::Evicted { .. } => {
                self.abandon_acquisition(id);
                true
            }
            _ => false,
        };
        if !is_handled {
            self.acquisitions[id].retry.schedule_send(self.now);
        }
    }

    fn handle_busy(
        &mut self,
        id: AcquisitionId,
        queue: QueueId,
        operation: &Operation,
        retry_in: Duration,
    ) {
        self.queues.reject_overdue(queue, operation.sent_at, &AcquireError::Busy);
        let retry = &mut self.acquisitions[id].retry;
        retry.reset_failures();
        if !retry.is_in_flight() {
            // The extra millisecond lets the holder's key expire first.
            let has_queue_entry = matches!(operation.action, Action::Acquire { queue: true, .. });
            retry.schedule_send(if has_queue_entry {
                self.now + retry_in + ms(1)
            } else {
                self.now
            });
        }
    }

    /// Releases the votes that were won, and retries under a new id after a random delay.
    fn handle_outvoted(
        &mut self,
        id: AcquisitionId,
        queue: QueueId,
        operation: &Operation,
        is_split: bool,
    ) {
        let backoff = self.queues.get_backoff(queue);
        backoff.rejection_count = backoff.rejection_count.saturating_add(1);
        // Clients that wait for a holder use the same delay, so that each has the same chance.
        let base_delay = if is_split { ms(1 << backoff.rejection_count.min(5)) } else { ms(20) };
        let max_delay = (base_delay + (self.now - operation.sent_at) * 2).min(ms(100));
        backoff.not_before = self.now + max_delay.mul_f32(self.rng.f32());
        if !is_split || backoff.rejection_count >= MAX_SPLIT_VOTE_ATTEMPTS {
            self.queues.reject_overdue(queue, operation.sent_at, &AcquireError::Busy);
        }
        self.abandon_acquisition(id);
    }

    /// Answers every duplicate that was already waiting when the acquire was sent.
    fn handle_once_record(
        &mut self,
        id: AcquisitionId,
        queue: QueueId,
        operation: &Operation,
        record: OnceRecord,
    ) {
        let acquisition = &self.acquisitions[id];
        self.queues.reject_matching(queue, &AcquireError::Recorded(record), |options, since| {
            since <= operation.sent_at && acquisition.has_same_once_options(options)
        });
        self.abandon_acquisition(id);
    }

    fn handle_acquire_error(&mut self, id: AcquisitionId, queue: QueueId, error: BackendError) {
        // While a later attempt is in flight, its outcome decides.
        if !self.acquisitions[id].retry.is_in_flight() {
            let rejection = AcquireError::Failed(error.clone());
            let acquisition = &self.acquisitions[id];
            if error.is_final() {
                self.queues.reject_matching(queue, &rejection, |options, _| {
                    acquisition.has_same_once_options(options)
                });
            } else if error.kind == BackendErrorKind::Unreachable {
                self.queues.reject_overdue(queue, MonotonicTime::NEVER, &rejection);
            }
        }
        self.queues.get_backoff(queue).last_error = Some(Box::new(error));
        self.back_off(id, MAX_ACQUIRE_BACKOFF);
    }
}

fn describe_slow_grant(latency: Duration, operation: &Operation) -> BackendError {
    let options = &operation.lock_options;
    let (name, limit) = match options.hold_at_most_ms {
        limit_ms @ 1.. if limit_ms < options.lease_ms => ("hold_at_most", ms(limit_ms)),
        _ => ("live_time", options.get_lease()),
    };
    let cause = format!(
        "acquire latency {latency:?} exceeds two thirds of {name}={limit:?}; increase {name}"
    );
    BackendError::new(BackendErrorKind::Transient, "Redis", cause)
}
