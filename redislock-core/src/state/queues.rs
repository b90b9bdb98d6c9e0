//! Waiters, and the wait queues through which they share queue entries in Redis.
//!
//! Exclusive callers of a key share one queue, and those with `once` share another, because a
//! record answers them whoever holds the key.
//!
//! A caller that waits for a permit gets a permit slot,
//! a queue of its own, until the client has as many slots as there are permits. More queue entries
//! in Redis could admit nobody sooner, so further callers wait in an overflow queue for a slot,
//! whose permit is often still held. Every other caller has a private queue.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use foldhash::HashMap;
use slotmap::SlotMap;

use super::ids::{AcquisitionId, QueueId, TaskId, WaiterId};
use super::timers::Timers;
use crate::protocol::{BackendError, Details, LockOptions, Mode, OnceRecord};
use crate::time::MonotonicTime;

/// What a caller requests, apart from the key.
#[derive(Clone)]
pub(crate) struct AcquireOptions {
    pub lock_options: LockOptions,
    pub details: Option<Arc<Details>>,
    /// When the wait for a busy lock ends. The caller always gets one attempt.
    pub deadline: MonotonicTime,
    /// The caller is a running body, whose calls a shutdown does not reject.
    pub is_nested: bool,
}

/// Why a waiter gets no handle.
#[derive(Clone, Debug)]
pub(crate) enum AcquireError {
    Busy,
    Failed(BackendError),
    /// No reply and no error arrived in time.
    Timeout,
    ShuttingDown,
    /// A `once` record answers the call.
    Recorded(OnceRecord),
}

#[derive(Clone)]
pub(super) enum WaiterStage {
    Queued(QueueId),
    Offered(AcquisitionId),
    /// It missed an offer or left an overflow queue, and joins a queue again at its next poll.
    Unqueued,
    Rejected(AcquireError),
}

struct Waiter {
    key: Arc<str>,
    options: AcquireOptions,
    task: TaskId,
    stage: WaiterStage,
    enqueued_at: MonotonicTime,
    /// Set once its deadline has passed, so that the next reply from Redis decides it.
    overdue_since: Option<MonotonicTime>,
    missed_offer_count: u32,
    previous: Option<WaiterId>,
    next: Option<WaiterId>,
}

#[derive(Clone, Copy)]
enum QueueKind {
    /// Listed in `WaitQueues::exclusive_queues`.
    Exclusive {
        has_once: bool,
    },
    Private,
    PermitSlot {
        overflow: QueueId,
    },
    /// Listed in `WaitQueues::overflow_queues`. It has no acquisition, and exists while it has slots.
    Overflow {
        permits: u32,
        slot_count: u32,
    },
}

/// What a queue retains from one acquisition to the next.
#[derive(Default)]
pub(super) struct QueueBackoff {
    /// No acquire is sent before this time.
    pub not_before: MonotonicTime,
    /// The acquires that a quorum has rejected since the last grant.
    pub rejection_count: u32,
    /// The error of the latest acquire, if it failed.
    pub last_error: Option<Box<BackendError>>,
}

struct WaitQueue {
    key: Arc<str>,
    kind: QueueKind,
    head: Option<WaiterId>,
    tail: Option<WaiterId>,
    waiter_count: usize,
    overdue_count: usize,
    /// Oldest first. An entry may be stale, except for the first.
    overdue_waiters: VecDeque<(MonotonicTime, WaiterId)>,
    acquisition: Option<AcquisitionId>,
    backoff: QueueBackoff,
    is_dirty: bool,
}

#[derive(Default)]
pub(super) struct WaitQueues {
    waiters: SlotMap<WaiterId, Waiter>,
    queues: SlotMap<QueueId, WaitQueue>,
    /// By key and whether the callers have `once`.
    exclusive_queues: HashMap<(Arc<str>, bool), QueueId>,
    /// By key and number of permits.
    overflow_queues: HashMap<(Arc<str>, u32), QueueId>,
    deadlines: Timers<WaiterId>,
    dirty_queues: VecDeque<QueueId>,
    woken_tasks: Vec<TaskId>,
}

impl WaitQueue {
    fn new(key: Arc<str>, kind: QueueKind) -> Self {
        Self {
            key,
            kind,
            head: None,
            tail: None,
            waiter_count: 0,
            overdue_count: 0,
            overdue_waiters: VecDeque::new(),
            acquisition: None,
            backoff: QueueBackoff::default(),
            is_dirty: false,
        }
    }
}

/// Waiters.
impl WaitQueues {
    /// Adds a waiter to `queue`, which comes from [`Self::select_queue`].
    pub fn add_waiter(
        &mut self,
        now: MonotonicTime,
        queue: QueueId,
        options: AcquireOptions,
        task: TaskId,
    ) -> WaiterId {
        let waiter = self.waiters.insert(Waiter {
            key: self.queues[queue].key.clone(),
            options,
            task,
            stage: WaiterStage::Unqueued,
            enqueued_at: now,
            overdue_since: None,
            missed_offer_count: 0,
            previous: None,
            next: None,
        });
        self.link_waiter(now, waiter, queue);
        waiter
    }

    /// Queues an `Unqueued` waiter again, for at least one more attempt.
    pub fn requeue_waiter(&mut self, now: MonotonicTime, waiter: WaiterId) {
        let entry = &self.waiters[waiter];
        let (key, options) = (entry.key.clone(), entry.options.clone());
        let queue = self.select_queue(now, &key, &options);
        self.link_waiter(now, waiter, queue);
    }

    pub fn remove_waiter(&mut self, waiter: WaiterId) {
        self.unlink_waiter(waiter, WaiterStage::Unqueued);
        self.waiters.remove(waiter);
    }

    pub fn get_stage(&self, waiter: WaiterId) -> &WaiterStage {
        &self.waiters[waiter].stage
    }

    pub fn get_options(&self, waiter: WaiterId) -> &AcquireOptions {
        &self.waiters[waiter].options
    }

    pub fn count_missed_offers(&self, waiter: WaiterId) -> u32 {
        self.waiters[waiter].missed_offer_count
    }

    /// Dequeues the first waiter for an offer.
    pub fn offer_to_head(
        &mut self,
        queue: QueueId,
        acquisition: AcquisitionId,
    ) -> Option<WaiterId> {
        let head = self.queues[queue].head?;
        self.wake_waiter(head, WaiterStage::Offered(acquisition));
        Some(head)
    }

    /// The waiter was woken by the offer, so it needs no second wake-up.
    pub fn record_missed_offer(&mut self, waiter: WaiterId) {
        let entry = &mut self.waiters[waiter];
        entry.stage = WaiterStage::Unqueued;
        entry.missed_offer_count = entry.missed_offer_count.saturating_add(1);
    }

    /// Handles one expired deadline, and returns false if there is none.
    pub fn expire_next_deadline(&mut self, now: MonotonicTime) -> bool {
        let Some(waiter) = self.deadlines.pop_expired(now) else { return false };
        if let WaiterStage::Queued(queue) = self.waiters[waiter].stage {
            match self.queues[queue].kind {
                // It makes its last attempt in a private queue.
                QueueKind::Overflow { .. } => self.wake_waiter(waiter, WaiterStage::Unqueued),
                _ => self.mark_overdue(waiter, queue),
            }
        }
        true
    }

    /// Rejects the waiters whose deadline was at or before `cutoff`.
    pub fn reject_overdue(&mut self, queue: QueueId, cutoff: MonotonicTime, error: &AcquireError) {
        while let Some(&(since, waiter)) = self.queues[queue].overdue_waiters.front()
            && since <= cutoff
        {
            self.wake_waiter(waiter, WaiterStage::Rejected(error.clone()));
        }
    }

    /// Rejects the waiters of `queue` and of its overflow queue that `is_affected` selects by their
    /// options and the time at which they were queued.
    pub fn reject_matching(
        &mut self,
        queue: QueueId,
        error: &AcquireError,
        is_affected: impl Fn(&AcquireOptions, MonotonicTime) -> bool,
    ) {
        for queue in [Some(queue), self.get_overflow_queue(queue)].into_iter().flatten() {
            let mut cursor = self.queues[queue].head;
            while let Some(waiter) = cursor {
                let entry = &self.waiters[waiter];
                cursor = entry.next;
                if is_affected(&entry.options, entry.enqueued_at) {
                    self.wake_waiter(waiter, WaiterStage::Rejected(error.clone()));
                }
            }
        }
    }

    /// Rejects every queued waiter that is not nested in a running body.
    pub fn reject_for_shutdown(&mut self) {
        for queue in self.queues.keys().collect::<Vec<_>>() {
            self.reject_matching(queue, &AcquireError::ShuttingDown, |options, _| {
                !options.is_nested
            });
        }
    }

    fn mark_overdue(&mut self, waiter: WaiterId, queue: QueueId) {
        let (entry, wait_queue) = (&mut self.waiters[waiter], &mut self.queues[queue]);
        let latest = wait_queue.overdue_waiters.back().map_or(MonotonicTime::PAST, |(at, _)| *at);
        let since = entry.options.deadline.max(latest);
        entry.overdue_since = Some(since);
        wait_queue.overdue_waiters.push_back((since, waiter));
        wait_queue.overdue_count += 1;
        self.mark_dirty(queue);
    }

    fn link_waiter(&mut self, now: MonotonicTime, waiter: WaiterId, queue: QueueId) {
        let wait_queue = &mut self.queues[queue];
        let previous = wait_queue.tail.replace(waiter);
        match previous {
            Some(previous) => self.waiters[previous].next = Some(waiter),
            None => wait_queue.head = Some(waiter),
        }
        wait_queue.waiter_count += 1;
        let entry = &mut self.waiters[waiter];
        (entry.stage, entry.previous, entry.next) = (WaiterStage::Queued(queue), previous, None);
        if entry.options.deadline <= now {
            // Its one attempt gets the whole reply timeout, however old the deadline is.
            entry.options.deadline = now;
            self.mark_overdue(waiter, queue);
        } else {
            self.deadlines.schedule_timer(waiter, entry.options.deadline);
            self.mark_dirty(queue);
        }
    }

    fn wake_waiter(&mut self, waiter: WaiterId, stage: WaiterStage) {
        self.unlink_waiter(waiter, stage);
        self.woken_tasks.push(self.waiters[waiter].task);
    }

    fn unlink_waiter(&mut self, waiter: WaiterId, stage: WaiterStage) {
        let entry = &mut self.waiters[waiter];
        let WaiterStage::Queued(queue) = mem::replace(&mut entry.stage, stage) else { return };
        self.deadlines.cancel_timer(waiter);
        let wait_queue = &mut self.queues[queue];
        wait_queue.waiter_count -= 1;
        wait_queue.overdue_count -= usize::from(entry.overdue_since.take().is_some());
        let (previous, next) = (entry.previous, entry.next);
        match previous {
            Some(previous) => self.waiters[previous].next = next,
            None => wait_queue.head = next,
        }
        match next {
            Some(next) => self.waiters[next].previous = previous,
            None => wait_queue.tail = previous,
        }
        let is_stale = |(since, waiter): &mut (MonotonicTime, WaiterId)| {
            self.waiters.get(*waiter).is_none_or(|entry| {
                entry.overdue_since != Some(*since)
                    || !matches!(entry.stage, WaiterStage::Queued(current) if current == queue)
            })
        };
        while wait_queue.overdue_waiters.pop_front_if(is_stale).is_some() {}
        self.mark_dirty(queue);
    }
}

/// Queues.
impl WaitQueues {
    /// Finds or creates the queue for a new waiter.
    pub fn select_queue(
        &mut self,
        now: MonotonicTime,
        key: &Arc<str>,
        options: &AcquireOptions,
    ) -> QueueId {
        let mut create = |kind| self.queues.insert(WaitQueue::new(key.clone(), kind));
        match options.lock_options.mode {
            _ if options.lock_options.fair => create(QueueKind::Private),
            Mode::EXCLUSIVE => {
                let has_once = options.details.as_ref().is_some_and(|it| it.once.is_some());
                let entry = self.exclusive_queues.entry((key.clone(), has_once));
                *entry.or_insert_with(|| create(QueueKind::Exclusive { has_once }))
            }
            Mode::Permits(permits) if now < options.deadline => {
                let entry = self.overflow_queues.entry((key.clone(), permits));
                let overflow = *entry
                    .or_insert_with(|| create(QueueKind::Overflow { permits, slot_count: 0 }));
                match &mut self.queues[overflow].kind {
                    QueueKind::Overflow { slot_count, .. } if *slot_count < permits => {
                        *slot_count += 1;
                    }
                    _ => return overflow,
                }
                self.queues.insert(WaitQueue::new(key.clone(), QueueKind::PermitSlot { overflow }))
            }
            _ => create(QueueKind::Private),
        }
    }

    /// Removes a queue that has neither waiters nor an acquisition.
    pub fn remove_queue(&mut self, queue: QueueId) {
        let Some(WaitQueue { key, kind, .. }) = self.queues.remove(queue) else { return };
        match kind {
            QueueKind::Exclusive { has_once } => {
                self.exclusive_queues.remove(&(key, has_once));
            }
            QueueKind::Private => {}
            QueueKind::PermitSlot { overflow } => match &mut self.queues[overflow].kind {
                QueueKind::Overflow { slot_count: count @ 2.., .. } => *count -= 1,
                _ => self.remove_queue(overflow),
            },
            QueueKind::Overflow { permits, .. } => {
                self.overflow_queues.remove(&(key, permits));
            }
        }
    }

    /// If `queue` is an empty permit slot, moves the first waiter of its overflow queue into it.
    pub fn fill_permit_slot(&mut self, now: MonotonicTime, queue: QueueId) {
        if self.queues[queue].head.is_none()
            && let Some(overflow) = self.get_overflow_queue(queue)
            && let Some(waiter) = self.queues[overflow].head
        {
            self.unlink_waiter(waiter, WaiterStage::Unqueued);
            self.link_waiter(now, waiter, queue);
        }
    }

    pub fn mark_dirty(&mut self, queue: QueueId) {
        let wait_queue = &mut self.queues[queue];
        if !matches!(wait_queue.kind, QueueKind::Overflow { .. })
            && !mem::replace(&mut wait_queue.is_dirty, true)
        {
            self.dirty_queues.push_back(queue);
        }
    }

    pub fn pop_dirty_queue(&mut self) -> Option<QueueId> {
        loop {
            let queue = self.dirty_queues.pop_front()?;
            if let Some(wait_queue) = self.queues.get_mut(queue) {
                wait_queue.is_dirty = false;
                return Some(queue);
            }
        }
    }

    pub fn get_key(&self, queue: QueueId) -> &Arc<str> {
        &self.queues[queue].key
    }

    pub fn get_head_options(&self, queue: QueueId) -> Option<&AcquireOptions> {
        self.queues[queue].head.map(|head| &self.waiters[head].options)
    }

    pub fn get_acquisition(&self, queue: QueueId) -> Option<AcquisitionId> {
        self.queues[queue].acquisition
    }

    pub fn attach_acquisition(&mut self, queue: QueueId, acquisition: AcquisitionId) {
        self.queues[queue].acquisition = Some(acquisition);
    }

    pub fn detach_acquisition(&mut self, queue: QueueId) {
        self.queues[queue].acquisition = None;
        self.mark_dirty(queue);
    }

    pub fn get_backoff(&mut self, queue: QueueId) -> &mut QueueBackoff {
        &mut self.queues[queue].backoff
    }

    /// The number of waiters that could get the lock through this queue's acquisition.
    pub fn count_candidates(&self, queue: QueueId) -> usize {
        let overflow = self.get_overflow_queue(queue);
        self.queues[queue].waiter_count + overflow.map_or(0, |it| self.queues[it].waiter_count)
    }

    /// Whether any waiter's deadline has not passed.
    pub fn has_time_to_wait(&self, queue: QueueId) -> bool {
        self.queues[queue].waiter_count > self.queues[queue].overdue_count
    }

    pub fn get_oldest_overdue_time(&self, queue: QueueId) -> Option<MonotonicTime> {
        self.queues[queue].overdue_waiters.front().map(|(since, _)| *since)
    }

    pub fn get_next_timeout(&self) -> MonotonicTime {
        self.deadlines.get_next_timeout()
    }

    pub fn drain_woken_tasks(&mut self) -> impl Iterator<Item = TaskId> {
        self.woken_tasks.drain(..)
    }

    /// The number of queues that hold or are acquiring a lock.
    pub fn count_active_queues(&self) -> usize {
        self.queues.len() - self.overflow_queues.len()
    }

    pub fn count_entries(&self) -> usize {
        let index_count = self.exclusive_queues.len() + self.overflow_queues.len();
        self.waiters.len() + self.queues.len() + index_count
    }

    fn get_overflow_queue(&self, queue: QueueId) -> Option<QueueId> {
        let QueueKind::PermitSlot { overflow } = self.queues[queue].kind else { return None };
        Some(overflow)
    }
}
