//! The state machine's data, its events and its effects. Each phase of an acquisition has its
//! transitions in a file of its own.

mod acquiring;
mod holding;
mod releasing;
#[cfg(test)]
mod tests;
mod waiting;

use std::borrow::Cow;
use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use foldhash::HashMap;
use slotmap::{Key, KeyData, SlotMap};

use super::acks::{AckStatus, Acks};
use super::handle::LockHandle;
use super::history::AcquireHistory;
use super::holders::LocalHolders;
use super::ids::{AckId, AcquisitionId, QueueId, TaskId, WaiterId};
use super::lease::LeaseState;
use super::queues::{AcquireError, AcquireOptions, WaitQueues};
use super::retry::RetryState;
use super::timers::Timers;
use crate::protocol::{
    Action, BackendError, Details, LockOptions, Operation, Outcome, Push, Timeouts,
};
use crate::time::MonotonicTime;

/// Bounds the time for which one `handle_timeout` keeps callers from the driver's mutex.
const MAX_TIMERS_PER_EVENT: usize = 512;

pub(crate) struct StateMachine {
    /// The time of the current event.
    now: MonotonicTime,
    timeouts: Timeouts,
    /// Another library locks the same keys, and sees neither queue entries nor local handoffs.
    has_interop: bool,
    rng: fastrand::Rng,
    queues: WaitQueues,
    acquisitions: SlotMap<AcquisitionId, Acquisition>,
    timers: Timers<AcquisitionId>,
    acks: Acks,
    holders: LocalHolders,
    /// Unconfirmed releases that no caller waits for. The key's next acquire must not overtake them.
    unawaited_releases: HashMap<Arc<str>, VecDeque<AcquisitionId>>,
    /// The acquisitions that `repeat_release` created, by their id in Redis.
    repeated_releases: HashMap<u64, AcquisitionId>,
    /// The number of releases with a `ReleaseState::flush_deadline`.
    unflushed_count: usize,
    is_shutting_down: bool,
    operations: Vec<Operation>,
    /// Counts the calls of `drain_operations`. Operations of one batch are sent in order.
    batch_number: u64,
    notices: Vec<Notice>,
}

/// One id in Redis, from its first acquire to its last release.
struct Acquisition {
    redis_id: u64,
    key: Arc<str>,
    options: LockOptions,
    details: Option<Arc<Details>>,
    phase: Phase,
    retry: RetryState,
    history: AcquireHistory,
    last_batch_number: u64,
    /// When the client last learned that the key's server restarted or was replaced.
    server_changed_at: MonotonicTime,
}

enum Phase {
    Acquiring(QueueId),
    Held(HeldState),
    /// The handle is still in use. A release now could admit a successor beside its body.
    Lost,
    Releasing(ReleaseState),
}

struct HeldState {
    queue: QueueId,
    lease: LeaseState,
    occupant: Occupant,
    pending_token: Option<Box<PendingToken>>,
}

enum Occupant {
    Vacant,
    Offered { waiter: WaiterId, deadline: MonotonicTime },
    Holder(Arc<LockHandle>),
}

/// A raised token that Redis has yet to record.
#[derive(Default)]
struct PendingToken {
    token: u64,
    acks: Vec<AckId>,
}

#[derive(Default)]
struct ReleaseState {
    is_used: bool,
    /// The released handle, until a reply shows whether Redis still had the lock.
    handle: Option<Arc<LockHandle>>,
    /// A release that is sent from then on may find nothing because the lease has expired.
    lease_deadline: MonotonicTime,
    ack: Option<AckId>,
    /// When `ack` completes at the latest. `None` once the release has a status.
    ack_deadline: Option<MonotonicTime>,
    /// Until then, shutdown and process exit wait for this release.
    flush_deadline: Option<MonotonicTime>,
    /// When anything that the release could remove has expired.
    retry_deadline: MonotonicTime,
    /// The releases that were sent and may have run.
    send_count: u32,
    /// The first release attempt that no acquire can follow.
    final_attempt: Option<u32>,
}

/// An event to report through telemetry.
pub(crate) enum Notice {
    /// The driver must also call [`LockHandle::notify_ended`].
    Lost {
        handle: Arc<LockHandle>,
        cause: &'static str,
    },
    RenewalFailed {
        handle: Arc<LockHandle>,
        error: BackendError,
    },
}

pub(crate) enum ReleaseStatus {
    /// The lock went to a local waiter, or its release proceeds without the caller.
    Done,
    Pending(AckId),
    Lost,
}

/// Events from callers.
impl StateMachine {
    /// Adds a waiter for `key`. `task` is woken whenever the waiter should be polled.
    pub fn add_waiter(
        &mut self,
        now: MonotonicTime,
        key: &Arc<str>,
        options: &AcquireOptions,
        task: TaskId,
    ) -> Result<WaiterId, AcquireError> {
        self.apply_event(now, |machine| machine.enqueue_waiter(key, options, task))
    }

    /// Returns the waiter's handle or error. After that, `waiter` is invalid.
    #[expect(clippy::ptr_arg, reason = "a borrowed name is cloned without a copy")]
    pub fn poll_waiter(
        &mut self,
        now: MonotonicTime,
        waiter: WaiterId,
        name: &Cow<'static, str>,
    ) -> Poll<Result<Arc<LockHandle>, AcquireError>> {
        self.apply_event(now, |machine| machine.collect_result(waiter, name))
    }

    pub fn cancel_waiter(&mut self, now: MonotonicTime, waiter: WaiterId) {
        self.apply_event(now, |machine| machine.discard_waiter(waiter));
    }

    /// Ends a handle whose last owner is gone. With `task`, the caller waits for the release.
    pub fn release_handle(
        &mut self,
        now: MonotonicTime,
        handle: &Arc<LockHandle>,
        task: Option<TaskId>,
    ) -> ReleaseStatus {
        self.apply_event(now, |machine| machine.hand_off_or_release(handle, task))
    }

    /// Has Redis record `token` as the holder's, so that later tokens of the key exceed it.
    pub fn raise_token(
        &mut self,
        now: MonotonicTime,
        handle: &LockHandle,
        token: u64,
        task: TaskId,
    ) -> AckId {
        self.apply_event(now, |machine| machine.request_token(handle.acquisition, token, task))
    }

    /// Returns an acknowledgement that completes at `deadline`.
    pub fn add_timer(&mut self, deadline: MonotonicTime, task: TaskId) -> AckId {
        let ack = self.acks.add_ack(task, None);
        self.acks.set_deadline(ack, deadline);
        ack
    }

    /// Returns the status of a completed acknowledgement. After that, `ack` is invalid.
    pub fn poll_ack(&mut self, ack: AckId) -> Option<AckStatus> {
        self.acks.take_status(ack)
    }

    pub fn cancel_ack(&mut self, ack: AckId) {
        if let Some(id) = self.acks.remove_ack(ack) {
            self.track_unawaited_release(id);
        }
    }

    pub fn begin_shutdown(&mut self, now: MonotonicTime) {
        self.is_shutting_down = true;
        self.apply_event(now, |machine| machine.queues.reject_for_shutdown());
    }
}

/// Events from the backend and the clock.
impl StateMachine {
    /// Must be called exactly once for each drained operation.
    pub fn handle_outcome(&mut self, now: MonotonicTime, operation: &Operation, outcome: Outcome) {
        let Some(id) = self.find_acquisition(operation.id) else { return };
        let acquisition = &mut self.acquisitions[id];
        acquisition.retry.record_reply(operation.attempt);
        if !operation.is_release() {
            acquisition.history.record_outcome(operation, &outcome, self.timeouts.acquire_expiry);
        }
        self.apply_event(now, |machine| {
            match (&machine.acquisitions[id].phase, operation.action) {
                (&Phase::Acquiring(queue), Action::Acquire { .. }) => {
                    machine.handle_acquire_outcome(id, queue, operation, outcome);
                }
                (Phase::Held(_), Action::Renew { .. }) => {
                    machine.handle_renewal_outcome(id, operation, outcome);
                }
                (Phase::Releasing(_), Action::Release { .. }) => {
                    machine.handle_release_outcome(id, operation, outcome);
                }
                (Phase::Releasing(_), _) => machine.handle_outcome_after_release(id, &outcome),
                _ => {}
            }
        });
    }

    pub fn handle_push(&mut self, now: MonotonicTime, push: Push) {
        let (Push::Granted { id, .. } | Push::Reserved { id } | Push::Evicted { id }) = push;
        let Some(id) = self.find_acquisition(id) else { return };
        self.apply_event(now, |machine| match (&machine.acquisitions[id].phase, push) {
            (&Phase::Acquiring(queue), _) => machine.handle_push_while_acquiring(id, queue, push),
            (Phase::Held(_), Push::Evicted { .. }) => machine.mark_lost(id, "forced unlock"),
            _ => {}
        });
    }

    /// Rechecks every acquisition. For the keys that `is_affected` selects, it also distrusts the
    /// grants of the acquires that were sent so far.
    pub fn handle_server_change(&mut self, now: MonotonicTime, is_affected: impl Fn(&str) -> bool) {
        for acquisition in self.acquisitions.values_mut().filter(|it| is_affected(&it.key)) {
            acquisition.server_changed_at = now;
        }
        self.handle_reconnect(now);
    }

    /// Rechecks every acquisition, since pushes may be missing.
    pub fn handle_reconnect(&mut self, now: MonotonicTime) {
        for (id, Acquisition { phase, retry, .. }) in &mut self.acquisitions {
            // A renewal in flight may be answered by the server as it was before a restart.
            if matches!(phase, Phase::Held(_)) || !retry.is_in_flight() {
                retry.request_recheck(now);
                self.timers.schedule_timer(id, retry.get_next_send_time());
            }
        }
    }

    /// Retries a confirmed release that a failover may have undone or a server may have missed.
    pub fn repeat_release(&mut self, now: MonotonicTime, release: &Operation) {
        self.apply_event(now, |machine| machine.restart_release(release));
    }

    /// Fires expired timers. Some may remain, which `get_next_timeout` then shows.
    pub fn handle_timeout(&mut self, now: MonotonicTime) {
        self.acks.expire_deadlines(now);
        for _ in 0..MAX_TIMERS_PER_EVENT {
            let has_fired = self.apply_event(now, |machine| {
                let expired = machine.timers.pop_expired(now);
                expired.inspect(|id| machine.handle_acquisition_timer(*id));
                machine.queues.expire_next_deadline(now) || expired.is_some()
            });
            if !has_fired {
                break;
            }
        }
    }
}

/// Construction, effects and counters.
impl StateMachine {
    pub fn new(timeouts: Timeouts, has_interop: bool, seed: u64) -> Self {
        Self {
            now: MonotonicTime::PAST,
            timeouts,
            has_interop,
            rng: fastrand::Rng::with_seed(seed),
            queues: WaitQueues::default(),
            acquisitions: SlotMap::with_key(),
            timers: Timers::default(),
            acks: Acks::default(),
            holders: LocalHolders::default(),
            unawaited_releases: HashMap::default(),
            repeated_releases: HashMap::default(),
            unflushed_count: 0,
            is_shutting_down: false,
            operations: Vec::new(),
            batch_number: 1,
            notices: Vec::new(),
        }
    }

    pub fn drain_operations(&mut self) -> std::vec::Drain<'_, Operation> {
        self.batch_number += 1;
        self.operations.drain(..)
    }

    pub fn drain_woken_tasks(&mut self) -> impl Iterator<Item = TaskId> {
        self.queues.drain_woken_tasks().chain(self.acks.drain_woken_tasks())
    }

    pub fn drain_notices(&mut self) -> std::vec::Drain<'_, Notice> {
        self.notices.drain(..)
    }

    /// When `handle_timeout` must be called next.
    pub fn get_next_timeout(&self) -> MonotonicTime {
        let caller_timeout = self.queues.get_next_timeout().min(self.acks.get_next_timeout());
        caller_timeout.min(self.timers.get_next_timeout())
    }

    /// The number of locks that are held or being acquired.
    pub fn count_active_locks(&self) -> usize {
        self.queues.count_active_queues()
    }

    /// The number of releases that shutdown and process exit must wait for.
    pub fn count_unflushed_releases(&self) -> usize {
        self.unflushed_count
    }

    pub fn count_acquisitions(&self) -> usize {
        self.acquisitions.len()
    }

    #[cfg(test)]
    pub fn has_acquisition(&self, redis_id: u64) -> bool {
        self.find_acquisition(redis_id).is_some()
    }

    /// The number of entries in all tables.
    pub fn count_entries(&self) -> usize {
        self.queues.count_entries()
            + self.acquisitions.len()
            + self.acks.count_entries()
            + self.holders.count_handles()
            + self.unawaited_releases.len()
            + self.repeated_releases.len()
    }
}

/// What the phases have in common.
impl StateMachine {
    fn apply_event<R>(&mut self, now: MonotonicTime, event: impl FnOnce(&mut Self) -> R) -> R {
        self.now = now;
        let result = event(self);
        self.reconcile_dirty_queues();
        result
    }

    fn find_acquisition(&self, redis_id: u64) -> Option<AcquisitionId> {
        let id = KeyData::from_ffi(redis_id).into();
        if self.acquisitions.contains_key(id) {
            return Some(id);
        }
        self.repeated_releases.get(&redis_id).copied()
    }

    fn insert_acquisition(
        &mut self,
        key: Arc<str>,
        options: LockOptions,
        details: Option<Arc<Details>>,
        phase: Phase,
    ) -> AcquisitionId {
        self.acquisitions.insert_with_key(|id| Acquisition {
            redis_id: id.data().as_ffi(),
            key,
            options,
            details,
            phase,
            retry: RetryState::default(),
            history: AcquireHistory::default(),
            last_batch_number: 0,
            server_changed_at: MonotonicTime::PAST,
        })
    }

    fn handle_acquisition_timer(&mut self, id: AcquisitionId) {
        match self.acquisitions[id].phase {
            Phase::Acquiring(queue) => self.handle_acquiring_timer(queue),
            Phase::Held(_) => self.handle_held_timer(id),
            Phase::Lost => {}
            Phase::Releasing(_) => self.handle_releasing_timer(id),
        }
    }

    /// Emits an operation, which is due again after `retry_timeout` without a reply.
    fn send_operation(
        &mut self,
        id: AcquisitionId,
        action: Action,
        retry_timeout: Duration,
        max_retry_timeout: Duration,
    ) {
        let acquisition = &mut self.acquisitions[id];
        let operation = Operation {
            key: acquisition.key.clone(),
            id: acquisition.redis_id,
            attempt: acquisition.retry.record_send(self.now, retry_timeout, max_retry_timeout),
            sent_at: self.now,
            lock_options: acquisition.options,
            details: acquisition.details.clone(),
            action,
        };
        if !operation.is_release() {
            acquisition.history.record_send(self.now, self.timeouts.acquire_expiry);
        }
        acquisition.last_batch_number = self.batch_number;
        self.operations.push(operation);
    }

    /// Schedules the retry of a failed operation, unless a later attempt is in flight.
    fn back_off(&mut self, id: AcquisitionId, max_delay: Duration) {
        let acquisition_count = self.acquisitions.len();
        let retry = &mut self.acquisitions[id].retry;
        if !retry.is_in_flight() {
            retry.back_off(self.now, max_delay, acquisition_count);
        }
    }

    /// Sets the acquisition's timer for its next send, or for `deadline` if that is earlier.
    fn schedule_acquisition_timer(&mut self, id: AcquisitionId, deadline: MonotonicTime) {
        let send_at = self.acquisitions[id].retry.get_next_send_time();
        self.timers.schedule_timer(id, send_at.min(deadline));
    }
}
