//! The `Held` and `Lost` phases: offers to local waiters, renewal, and loss.

use std::borrow::Cow;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::{HeldState, Notice, Occupant, Phase, ReleaseState, ReleaseStatus, StateMachine};
use crate::protocol::{Action, Grant, Operation, Outcome};
use crate::state::acks::AckStatus;
use crate::state::handle::LockHandle;
use crate::state::ids::{AckId, AcquisitionId, QueueId, TaskId};
use crate::state::lease::LeaseState;
use crate::state::queues::QueueBackoff;
use crate::time::{MonotonicTime, ms};

const LEASE_EXPIRED: &str = "the lease expired";
/// How long a woken waiter has to collect an offer, with and without other waiters behind it.
const CONTENDED_OFFER_TIMEOUT: Duration = ms(100);
const OFFER_TIMEOUT: Duration = ms(1000);
const MAX_RENEWAL_BACKOFF: Duration = ms(250);

impl HeldState {
    fn is_alive(&self, now: MonotonicTime) -> bool {
        match &self.occupant {
            Occupant::Holder(handle) => handle.is_held(now),
            _ => now < self.lease.get_deadline(),
        }
    }
}

impl StateMachine {
    /// Enters `Held` with a grant made no earlier than `requested_at`, if enough of its lease remains.
    pub(super) fn accept_grant(
        &mut self,
        id: AcquisitionId,
        queue: QueueId,
        grant: Grant,
        requested_at: MonotonicTime,
    ) -> bool {
        let allows_handoffs = self.allows_local_handoffs(id);
        let acquisition = &mut self.acquisitions[id];
        let options = &acquisition.options;
        acquisition.history.record_grant();
        let Some(lease) =
            LeaseState::accept_grant(self.now, grant, requested_at, options, allows_handoffs)
        else {
            return false;
        };
        acquisition.retry.start_phase(lease.get_renewal_time(options));
        acquisition.phase = Phase::Held(HeldState {
            queue,
            lease,
            occupant: Occupant::Vacant,
            pending_token: None,
        });
        *self.queues.get_backoff(queue) = QueueBackoff::default();
        true
    }

    pub(super) fn allows_local_handoffs(&self, id: AcquisitionId) -> bool {
        let acquisition = &self.acquisitions[id];
        acquisition.options.is_open_ended()
            && acquisition.get_once_options().is_none()
            && !self.has_interop
    }

    pub(super) fn offer_lock(&mut self, id: AcquisitionId, queue: QueueId) {
        let Some(waiter) = self.queues.offer_to_head(queue, id) else { return };
        let missed_count = self.queues.count_missed_offers(waiter);
        let is_contended = self.queues.count_candidates(queue) > 0;
        let timeout = if is_contended { CONTENDED_OFFER_TIMEOUT } else { OFFER_TIMEOUT };
        // It doubles, so that a waiter on an overloaded executor eventually collects an offer.
        let deadline = self.now + timeout * (1 << missed_count.min(8));
        if let Some(held) = self.get_held_state(id) {
            held.occupant = Occupant::Offered { waiter, deadline };
        }
    }

    /// Converts an offer into a handle. The offer is revoked if too little of the lease remains, or
    /// if a body that has started since conflicts with it.
    #[expect(clippy::ptr_arg, reason = "a borrowed name is cloned without a copy")]
    pub(super) fn accept_offer(
        &mut self,
        id: AcquisitionId,
        name: &Cow<'static, str>,
    ) -> Option<Arc<LockHandle>> {
        let acquisition = &mut self.acquisitions[id];
        let (key, mode) = (&acquisition.key, acquisition.options.mode);
        let Phase::Held(held) = &mut acquisition.phase else { return None };
        if !held.lease.can_start_body(self.now) || self.holders.has_conflicting_body(key, mode) {
            self.vacate_lock(id);
            return None;
        }
        let (token, deadline) = (held.lease.take_token(), held.lease.get_deadline());
        let handle =
            Arc::new(LockHandle::new(key.clone(), name.clone(), mode, id, token, deadline));
        held.occupant = Occupant::Holder(handle.clone());
        self.holders.add_handle(&handle);
        Some(handle)
    }

    pub(super) fn hand_off_or_release(
        &mut self,
        handle: &Arc<LockHandle>,
        task: Option<TaskId>,
    ) -> ReleaseStatus {
        let (id, now) = (handle.acquisition, self.now);
        if self.get_held_state(id).is_some_and(|held| !held.is_alive(now)) {
            self.mark_lost(id, LEASE_EXPIRED);
        }
        handle.mark_ended();
        self.holders.remove_handle(handle);
        if let Some(result) = handle.get_once_result()
            && let Some(details) = &mut self.acquisitions[id].details
            && let Some(once) = &mut Arc::make_mut(details).once
        {
            once.result = result.clone();
        }
        let release = ReleaseState { is_used: handle.is_used(), ..ReleaseState::default() };
        let held = self.get_held_state(id).map(|held| (held.queue, held.lease.get_deadline()));
        let Some((queue, lease_deadline)) = held else {
            self.begin_release(id, release);
            return ReleaseStatus::Lost;
        };
        self.vacate_lock(id);
        self.queues.fill_permit_slot(now, queue);
        if !handle.has_raised_token() && self.can_offer_to_head(id) {
            return ReleaseStatus::Done;
        }
        let ack = task.map(|task| self.acks.add_ack(task, Some(id)));
        self.begin_release(
            id,
            ReleaseState { handle: Some(handle.clone()), lease_deadline, ack, ..release },
        );
        ack.map_or(ReleaseStatus::Done, ReleaseStatus::Pending)
    }

    pub(super) fn request_token(&mut self, id: AcquisitionId, token: u64, task: TaskId) -> AckId {
        let ack = self.acks.add_ack(task, None);
        let Some(held) = self.get_held_state(id) else {
            self.acks.complete_ack(ack, AckStatus::Lost);
            return ack;
        };
        held.lease.raise_token(token);
        let pending = held.pending_token.get_or_insert_default();
        pending.token = pending.token.max(token);
        pending.acks.push(ack);
        self.acks.set_deadline(ack, self.now + self.timeouts.reply);
        self.acquisitions[id].retry.schedule_send(self.now);
        self.drive_held(id);
        ack
    }

    /// Sends a renewal if one is due, and sets the timer.
    pub(super) fn drive_held(&mut self, id: AcquisitionId) {
        let acquisition = &self.acquisitions[id];
        let Phase::Held(held) = &acquisition.phase else { return };
        // Another event may precede the timer, and a backend could restore an expired lock.
        if !held.is_alive(self.now) {
            return self.mark_lost(id, LEASE_EXPIRED);
        }
        let HeldState { lease, occupant, pending_token, .. } = held;
        let deadline = match occupant {
            Occupant::Offered { deadline, .. } => lease.get_deadline().min(*deadline),
            _ => lease.get_deadline(),
        };
        if acquisition.retry.get_next_send_time() <= self.now {
            let action = Action::Renew {
                token: pending_token.as_ref().map_or(0, |pending| pending.token),
                grant: Some(lease.get_record()),
            };
            // Several resends must fit into the rest of the lease.
            let retry_timeout = ((lease.get_deadline() - self.now) / 4)
                .clamp(self.timeouts.retry, self.timeouts.command)
                .min(acquisition.options.get_lease() / 6);
            self.send_operation(id, action, retry_timeout, retry_timeout);
        }
        self.schedule_acquisition_timer(id, deadline);
    }

    pub(super) fn handle_held_timer(&mut self, id: AcquisitionId) {
        let now = self.now;
        let Some(held) = self.get_held_state(id) else { return };
        match held.occupant {
            Occupant::Offered { deadline, .. } if deadline <= now => drop(self.vacate_lock(id)),
            _ => self.drive_held(id),
        }
    }

    pub(super) fn handle_renewal_outcome(
        &mut self,
        id: AcquisitionId,
        operation: &Operation,
        outcome: Outcome,
    ) {
        let acquisition = &mut self.acquisitions[id];
        let Phase::Held(held) = &mut acquisition.phase else { return };
        match outcome {
            _ if !held.is_alive(self.now) => return self.mark_lost(id, LEASE_EXPIRED),
            Outcome::Absent => return self.mark_lost(id, "Redis no longer has the lock"),
            Outcome::Done => {
                held.lease.record_renewal(operation.sent_at, &acquisition.options);
                if let Occupant::Holder(handle) = &held.occupant {
                    handle.extend_deadline(held.lease.get_deadline());
                }
                let recorded =
                    held.pending_token.take_if(|it| it.token == operation.get_raised_token());
                for ack in recorded.into_iter().flat_map(|pending| pending.acks) {
                    self.acks.complete_ack(ack, AckStatus::Done);
                }
                // An earlier attempt may predate a reconnect or a raised token.
                if operation.attempt == acquisition.retry.get_attempt() {
                    acquisition.retry.reset_failures();
                    acquisition
                        .retry
                        .schedule_periodic_send(held.lease.get_renewal_time(&acquisition.options));
                }
            }
            Outcome::Failed(error) => {
                if let Occupant::Holder(handle) = &held.occupant {
                    self.notices.push(Notice::RenewalFailed { handle: handle.clone(), error });
                }
                let max_delay = MAX_RENEWAL_BACKOFF.min(acquisition.options.get_lease() / 12);
                self.back_off(id, max_delay);
            }
            _ => {}
        }
        self.drive_held(id);
    }

    pub(super) fn mark_lost(&mut self, id: AcquisitionId, cause: &'static str) {
        let Some(handle) = self.vacate_lock(id) else { return self.abandon_acquisition(id) };
        handle.mark_ended();
        self.leave_queue(id, Phase::Lost);
        self.notices.push(Notice::Lost { handle, cause });
    }

    /// Removes the occupant: revokes an offer, or returns the holder's handle.
    pub(super) fn vacate_lock(&mut self, id: AcquisitionId) -> Option<Arc<LockHandle>> {
        let Phase::Held(held) = &mut self.acquisitions[id].phase else { return None };
        self.queues.mark_dirty(held.queue);
        for ack in held.pending_token.take().into_iter().flat_map(|pending| pending.acks) {
            self.acks.complete_ack(ack, AckStatus::Lost);
        }
        match mem::replace(&mut held.occupant, Occupant::Vacant) {
            Occupant::Vacant => None,
            Occupant::Offered { waiter, .. } => {
                self.queues.record_missed_offer(waiter);
                None
            }
            Occupant::Holder(handle) => Some(handle),
        }
    }

    /// Enters `phase`, and frees the acquisition's queue for a successor.
    pub(super) fn leave_queue(&mut self, id: AcquisitionId, phase: Phase) {
        if let Phase::Acquiring(queue) | Phase::Held(HeldState { queue, .. }) =
            mem::replace(&mut self.acquisitions[id].phase, phase)
        {
            self.queues.detach_acquisition(queue);
        }
    }

    fn get_held_state(&mut self, id: AcquisitionId) -> Option<&mut HeldState> {
        match &mut self.acquisitions.get_mut(id)?.phase {
            Phase::Held(held) => Some(held),
            _ => None,
        }
    }
}
