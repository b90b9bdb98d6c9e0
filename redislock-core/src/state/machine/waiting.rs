//! Waiters' transitions, and the reconciliation of each queue with its acquisition.

use std::borrow::Cow;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::{Acquisition, Occupant, Phase, StateMachine};
use crate::protocol::{BackendError, BackendErrorKind, Details, OnceOptions};
use crate::state::handle::LockHandle;
use crate::state::ids::{AcquisitionId, QueueId, TaskId, WaiterId};
use crate::state::queues::{AcquireError, AcquireOptions, WaiterStage};
use crate::time::{MonotonicTime, ms};

/// How often a waiter retries while a local body that has lost the lock still runs.
const LOST_BODY_POLL_INTERVAL: Duration = ms(50);
/// A waiter past its deadline is rejected once it has missed this many offers.
const MAX_MISSED_OFFERS: u32 = 8;

impl StateMachine {
    pub(super) fn enqueue_waiter(
        &mut self,
        key: &Arc<str>,
        options: &AcquireOptions,
        task: TaskId,
    ) -> Result<WaiterId, AcquireError> {
        if self.is_shutting_down && !options.is_nested {
            return Err(AcquireError::ShuttingDown);
        }
        let queue = self.queues.select_queue(self.now, key, options);
        if options.deadline <= self.now && self.is_occupied(queue) {
            return Err(AcquireError::Busy);
        }
        Ok(self.queues.add_waiter(self.now, queue, options.clone(), task))
    }

    #[expect(clippy::ptr_arg, reason = "a borrowed name is cloned without a copy")]
    pub(super) fn collect_result(
        &mut self,
        waiter: WaiterId,
        name: &Cow<'static, str>,
    ) -> Poll<Result<Arc<LockHandle>, AcquireError>> {
        let result = match self.queues.get_stage(waiter).clone() {
            WaiterStage::Queued(_) => return Poll::Pending,
            WaiterStage::Rejected(error) => Err(error),
            WaiterStage::Offered(id) if let Some(handle) = self.accept_offer(id, name) => {
                Ok(handle)
            }
            _ if self.is_shutting_down && !self.queues.get_options(waiter).is_nested => {
                Err(AcquireError::ShuttingDown)
            }
            _ if self.queues.count_missed_offers(waiter) >= MAX_MISSED_OFFERS
                && self.queues.get_options(waiter).deadline <= self.now =>
            {
                Err(AcquireError::Failed(describe_missed_offers()))
            }
            WaiterStage::Offered(_) | WaiterStage::Unqueued => {
                self.queues.requeue_waiter(self.now, waiter);
                return Poll::Pending;
            }
        };
        self.queues.remove_waiter(waiter);
        Poll::Ready(result)
    }

    pub(super) fn discard_waiter(&mut self, waiter: WaiterId) {
        if let WaiterStage::Offered(id) = *self.queues.get_stage(waiter) {
            self.vacate_lock(id);
        }
        self.queues.remove_waiter(waiter);
    }

    pub(super) fn reconcile_dirty_queues(&mut self) {
        while let Some(queue) = self.queues.pop_dirty_queue() {
            self.reconcile_queue(queue);
        }
    }

    /// Takes one step towards an acquisition that matches the first waiter. A step that changes the
    /// queue marks it dirty again.
    fn reconcile_queue(&mut self, queue: QueueId) {
        let is_occupied = self.is_occupied(queue);
        if !is_occupied {
            self.queues.fill_permit_slot(self.now, queue);
        }
        let head = self.queues.get_head_options(queue);
        let Some(id) = self.queues.get_acquisition(queue) else {
            return match head.cloned() {
                Some(options) => self.start_acquisition(queue, options),
                None => self.queues.remove_queue(queue),
            };
        };
        let acquisition = &self.acquisitions[id];
        match (&acquisition.phase, head) {
            (Phase::Acquiring(_), Some(head)) if acquisition.is_same_lock(head) => {
                // Another label alone does not cost the queue entry in Redis.
                if acquisition.details != head.details {
                    let acquisition = &mut self.acquisitions[id];
                    acquisition.details.clone_from(&head.details);
                    acquisition.retry.schedule_send(self.now);
                }
                self.drive_acquiring(id, queue);
            }
            (Phase::Held(_), _) if is_occupied => {
                self.queues.reject_overdue(queue, MonotonicTime::NEVER, &AcquireError::Busy);
                self.drive_held(id);
            }
            _ if self.can_offer_to_head(id) => self.offer_unless_conflicting(id, queue),
            _ => self.abandon_acquisition(id),
        }
    }

    pub(super) fn can_offer_to_head(&self, id: AcquisitionId) -> bool {
        let acquisition = &self.acquisitions[id];
        let Phase::Held(held) = &acquisition.phase else { return false };
        let is_match = |head: &AcquireOptions| {
            head.lock_options == acquisition.options && head.details == acquisition.details
        };
        held.lease.can_offer(self.now)
            && self.queues.get_head_options(held.queue).is_some_and(is_match)
    }

    fn offer_unless_conflicting(&mut self, id: AcquisitionId, queue: QueueId) {
        let acquisition = &self.acquisitions[id];
        if !self.holders.has_conflicting_body(&acquisition.key, acquisition.options.mode) {
            return self.offer_lock(id, queue);
        }
        self.queues.get_backoff(queue).not_before = self.now + LOST_BODY_POLL_INTERVAL;
        self.queues.reject_overdue(queue, MonotonicTime::NEVER, &AcquireError::Busy);
        self.abandon_acquisition(id);
    }

    /// Whether the queue's lock is offered to a waiter or held by a caller.
    fn is_occupied(&self, queue: QueueId) -> bool {
        self.queues.get_acquisition(queue).is_some_and(|id| match &self.acquisitions[id].phase {
            Phase::Held(held) => !matches!(held.occupant, Occupant::Vacant),
            _ => false,
        })
    }
}

impl Acquisition {
    /// Whether `options` request this acquisition's lock, whatever their label.
    fn is_same_lock(&self, options: &AcquireOptions) -> bool {
        self.options == options.lock_options
            && get_once_options(&self.details) == get_once_options(&options.details)
    }

    pub(super) fn get_once_options(&self) -> Option<&OnceOptions> {
        get_once_options(&self.details)
    }

    pub(super) fn has_same_once_options(&self, options: &AcquireOptions) -> bool {
        self.get_once_options() == get_once_options(&options.details)
    }
}

fn describe_missed_offers() -> BackendError {
    let cause = format!(
        "the lock was granted {MAX_MISSED_OFFERS} times, and each time the task was polled too late \
         to use it; unblock the executor or increase live_time"
    );
    BackendError::new(BackendErrorKind::Transient, "the caller", cause)
}

fn get_once_options(details: &Option<Arc<Details>>) -> Option<&OnceOptions> {
    details.as_ref()?.once.as_ref()
}
