//! The `Releasing` phase: releases are sent until nothing with the acquisition's id can be in Redis.

use std::time::Duration;

use super::{Notice, Phase, ReleaseState, StateMachine};
use crate::protocol::{Action, BackendErrorKind, Operation, Outcome};
use crate::state::acks::AckStatus;
use crate::state::ids::AcquisitionId;
use crate::state::retry::RetryState;
use crate::time::ms;

/// How often a release is repeated while an earlier acquire may still arrive.
const REPEAT_INTERVAL: Duration = ms(250);
const MAX_RELEASE_BACKOFF: Duration = ms(500);
/// The longest time for which storing a `once` result is retried.
const MAX_ONCE_RETRY_PERIOD: Duration = Duration::from_secs(3600);

impl StateMachine {
    /// Releases an acquisition that has no handle.
    pub(super) fn abandon_acquisition(&mut self, id: AcquisitionId) {
        self.begin_release(id, ReleaseState::default());
    }

    pub(super) fn begin_release(&mut self, id: AcquisitionId, mut release: ReleaseState) {
        let acquisition = &mut self.acquisitions[id];
        let once_ttl = acquisition.get_once_options().map_or(Duration::ZERO, |it| ms(it.ttl_ms));
        let retry_period =
            acquisition.options.get_release_retry_period().max(once_ttl.min(MAX_ONCE_RETRY_PERIOD));
        release.retry_deadline = self.now + self.timeouts.flush + retry_period;
        release.ack_deadline = Some(self.now + self.timeouts.reply);
        release.flush_deadline = Some(self.now + self.timeouts.flush);
        self.unflushed_count += 1;
        acquisition.retry.start_phase(self.now);
        let (needs_release, is_awaited) =
            (acquisition.history.needs_release(), release.ack.is_some());
        self.leave_queue(id, Phase::Releasing(release));
        if !needs_release {
            return self.finish_release(id);
        }
        if !is_awaited {
            self.track_unawaited_release(id);
        }
        self.drive_releasing(id);
    }

    pub(super) fn restart_release(&mut self, operation: &Operation) {
        let Action::Release { used, .. } = operation.action else { return };
        if let Some(id) = self.find_acquisition(operation.id) {
            // Only the reply to a release that is sent from now on may end the acquisition.
            if let Some(release) = self.get_release_state(id) {
                release.final_attempt = None;
                self.resend_release(id);
            }
            return;
        }
        let (key, details) = (operation.key.clone(), operation.details.clone());
        let id = self.insert_acquisition(key, operation.lock_options, details, Phase::Lost);
        let acquisition = &mut self.acquisitions[id];
        acquisition.redis_id = operation.id;
        acquisition.retry = RetryState::starting_after(operation.attempt);
        acquisition.history.record_grant();
        self.repeated_releases.insert(operation.id, id);
        self.begin_release(id, ReleaseState { is_used: used, ..ReleaseState::default() });
    }

    /// Sends a release if one is due, and sets the timer.
    fn drive_releasing(&mut self, id: AcquisitionId) {
        let acquisition = &mut self.acquisitions[id];
        let Phase::Releasing(release) = &mut acquisition.phase else { return };
        let deadline =
            release.ack_deadline.or(release.flush_deadline).unwrap_or(release.retry_deadline);
        if acquisition.retry.get_next_send_time() <= self.now {
            release.send_count = release.send_count.saturating_add(1);
            if !acquisition.history.may_store_later(self.now) {
                release
                    .final_attempt
                    .get_or_insert(acquisition.retry.get_attempt().wrapping_add(1));
            }
            let action = Action::Release { used: release.is_used };
            self.send_operation(id, action, self.timeouts.retry, self.timeouts.command);
        }
        self.schedule_acquisition_timer(id, deadline);
    }

    fn resend_release(&mut self, id: AcquisitionId) {
        self.acquisitions[id].retry.schedule_send(self.now);
        self.drive_releasing(id);
    }

    pub(super) fn handle_releasing_timer(&mut self, id: AcquisitionId) {
        let now = self.now;
        let Some(&mut ReleaseState { ack_deadline, flush_deadline, retry_deadline, .. }) =
            self.get_release_state(id)
        else {
            return;
        };
        if ack_deadline.is_some_and(|deadline| deadline <= now) {
            self.complete_release_ack(id, AckStatus::Unknown);
        }
        if flush_deadline.is_some_and(|deadline| deadline <= now) {
            self.mark_flushed(id);
        }
        if retry_deadline <= now { self.finish_release(id) } else { self.drive_releasing(id) }
    }

    pub(super) fn handle_release_outcome(
        &mut self,
        id: AcquisitionId,
        operation: &Operation,
        outcome: Outcome,
    ) {
        if let Outcome::Failed(error) = outcome {
            if let Some(release) = self.get_release_state(id).filter(|_| !error.in_doubt) {
                release.send_count = release.send_count.saturating_sub(1);
            }
            self.back_off(id, MAX_RELEASE_BACKOFF);
            if error.is_final() || error.kind == BackendErrorKind::Unreachable {
                self.complete_release_ack(id, AckStatus::Unknown);
                self.mark_flushed(id);
            }
            return self.drive_releasing(id);
        }
        let acquisition = &mut self.acquisitions[id];
        let Phase::Releasing(release) = &mut acquisition.phase else { return };
        let is_final = release.final_attempt.is_some_and(|first| operation.attempt >= first);
        // A repeated release finds nothing because of the first, which shows no loss.
        let is_absent = matches!(outcome, Outcome::Absent)
            && release.send_count == 1
            && operation.sent_at < release.lease_deadline;
        let lost_handle = release.handle.take().filter(|_| is_absent);
        if !acquisition.retry.is_in_flight() {
            let settle_time = acquisition.history.get_settle_time();
            acquisition.retry.schedule_send(settle_time.min(self.now + REPEAT_INTERVAL));
        }
        let status = if lost_handle.is_some() { AckStatus::Lost } else { AckStatus::Done };
        let cause = "Redis no longer had the lock at its release";
        self.notices.extend(lost_handle.map(|handle| Notice::Lost { handle, cause }));
        self.complete_release_ack(id, status);
        if is_final { self.finish_release(id) } else { self.drive_releasing(id) }
    }

    /// Handles the outcome of an acquire or a renewal that was in flight when the release began.
    pub(super) fn handle_outcome_after_release(&mut self, id: AcquisitionId, outcome: &Outcome) {
        let acquisition = &self.acquisitions[id];
        if !acquisition.history.needs_release() {
            self.finish_release(id);
        } else if !matches!(outcome, Outcome::Failed(_)) {
            // It may have run after the release.
            self.resend_release(id);
        }
    }

    /// Resends the key's unawaited releases ahead of the acquire of `id`. They may be in flight on
    /// another connection, and the caller would then find its own earlier lock busy.
    pub(super) fn resend_unawaited_releases(&mut self, id: AcquisitionId) {
        if self.unawaited_releases.is_empty() {
            return;
        }
        let key = &self.acquisitions[id].key;
        for releasing in self.unawaited_releases.remove(key).unwrap_or_default() {
            let is_unconfirmed =
                self.get_release_state(releasing).is_some_and(|it| it.ack_deadline.is_some());
            if is_unconfirmed && self.acquisitions[releasing].last_batch_number != self.batch_number
            {
                self.resend_release(releasing);
            }
        }
    }

    pub(super) fn track_unawaited_release(&mut self, id: AcquisitionId) {
        if let Some(acquisition) = self.acquisitions.get(id) {
            self.unawaited_releases.entry(acquisition.key.clone()).or_default().push_back(id);
        }
    }

    /// Completes the pending release acknowledgement with `status`. The release may be repeated.
    fn complete_release_ack(&mut self, id: AcquisitionId, status: AckStatus) {
        let Some(release) = self.get_release_state(id) else { return };
        (release.ack_deadline, release.handle) = (None, None);
        if let Some(ack) = release.ack.take() {
            self.acks.complete_ack(ack, status);
        }
        if self.unawaited_releases.is_empty() {
            return;
        }
        // Releases complete roughly in order, so entries are pruned only from the front.
        let key = &self.acquisitions[id].key;
        let Some(unawaited) = self.unawaited_releases.get_mut(key) else { return };
        let is_complete = |id: &mut AcquisitionId| {
            self.acquisitions.get(*id).is_none_or(|acquisition| {
                matches!(
                    acquisition.phase,
                    Phase::Releasing(ReleaseState { ack_deadline: None, .. })
                )
            })
        };
        while unawaited.pop_front_if(is_complete).is_some() {}
        if unawaited.is_empty() {
            self.unawaited_releases.remove(key);
        }
    }

    fn mark_flushed(&mut self, id: AcquisitionId) {
        if self.get_release_state(id).and_then(|it| it.flush_deadline.take()).is_some() {
            self.unflushed_count -= 1;
        }
    }

    fn finish_release(&mut self, id: AcquisitionId) {
        self.complete_release_ack(id, AckStatus::Done);
        self.mark_flushed(id);
        self.timers.cancel_timer(id);
        if let Some(acquisition) = self.acquisitions.remove(id) {
            self.repeated_releases.remove(&acquisition.redis_id);
        }
    }

    fn get_release_state(&mut self, id: AcquisitionId) -> Option<&mut ReleaseState> {
        match &mut self.acquisitions.get_mut(id)?.phase {
            Phase::Releasing(release) => Some(release),
            _ => None,
        }
    }
}
