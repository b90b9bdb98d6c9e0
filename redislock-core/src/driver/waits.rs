//! The one way in which a caller waits: a waker slot, and the waiters and acknowledgements that
//! wake it. Dropping it cancels whatever is still pending.

use std::borrow::Cow;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use smallvec::SmallVec;

use super::shared::{Driver, Origin};
use crate::state::{AckId, AckStatus, AcquireError, LockHandle, StateMachine, TaskId, WaiterId};
use crate::time::MonotonicTime;

/// Each entry has the index of the key that it concerns.
#[derive(Default)]
pub(super) struct PendingEntries {
    pub waiters: SmallVec<(usize, WaiterId), 1>,
    pub acks: SmallVec<(usize, AckId), 1>,
}

pub(super) struct PendingWait<'a> {
    driver: &'a Arc<Driver>,
    task: Option<TaskId>,
    entries: PendingEntries,
}

impl PendingEntries {
    #[expect(clippy::ptr_arg, reason = "a borrowed name is cloned without a copy")]
    pub fn poll_waiters(
        &mut self,
        machine: &mut StateMachine,
        now: MonotonicTime,
        name: &Cow<'static, str>,
        mut on_ready: impl FnMut(usize, Result<Arc<LockHandle>, AcquireError>),
    ) {
        self.waiters.retain(|(index, waiter)| {
            machine.poll_waiter(now, *waiter, name).map(|it| on_ready(*index, it)).is_pending()
        });
    }

    pub fn poll_acks(
        &mut self,
        machine: &mut StateMachine,
        mut on_ready: impl FnMut(usize, AckStatus),
    ) {
        self.acks.retain(|(index, ack)| {
            machine.poll_ack(*ack).map(|status| on_ready(*index, status)).is_none()
        });
    }

    fn is_empty(&self) -> bool {
        self.waiters.is_empty() && self.acks.is_empty()
    }
}

impl<'a> PendingWait<'a> {
    pub fn new(driver: &'a Arc<Driver>) -> Self {
        Self { driver, task: None, entries: PendingEntries::default() }
    }

    /// Runs `step` under the mutex, and is ready when it leaves no entry pending. In the first poll,
    /// `step` gets the task id with which to add entries.
    pub fn poll_step(
        &mut self,
        cx: &mut Context<'_>,
        origin: Origin,
        step: impl FnOnce(&mut StateMachine, MonotonicTime, Option<TaskId>, &mut PendingEntries),
    ) -> Poll<()> {
        if self.driver.is_inherited() {
            return Poll::Ready(());
        }
        let waker = cx.waker().clone();
        // A waker is dropped outside the mutex, since that can drop a task.
        let _unused_wakers = self.driver.apply_caller_event(origin, |shared, now| {
            let is_first_poll = self.task.is_none();
            let task = *self.task.get_or_insert_with(|| shared.wakers.insert(None));
            step(&mut shared.machine, now, is_first_poll.then_some(task), &mut self.entries);
            if self.entries.is_empty() {
                self.task = None;
                return (shared.wakers.remove(task).flatten(), Some(waker));
            }
            (shared.wakers[task].replace(waker), None)
        });
        if self.task.is_none() { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl Drop for PendingWait<'_> {
    fn drop(&mut self) {
        let Some(task) = self.task.filter(|_| !self.driver.is_inherited()) else { return };
        let _unused_waker = self.driver.apply_event(|shared, now| {
            let PendingEntries { waiters, acks } = &self.entries;
            waiters.iter().for_each(|(_, waiter)| shared.machine.cancel_waiter(now, *waiter));
            acks.iter().for_each(|(_, ack)| shared.machine.cancel_ack(*ack));
            shared.wakers.remove(task)
        });
    }
}

impl Driver {
    /// Sleeps on the driver's clock, on any executor.
    pub async fn sleep_until(self: &Arc<Self>, deadline: MonotonicTime) {
        let mut wait = PendingWait::new(self);
        poll_fn(|cx| {
            wait.poll_step(cx, Origin::Background, |machine, now, new_task, entries| {
                let task = new_task.filter(|_| now < deadline);
                entries.acks.extend(task.map(|task| (0, machine.add_timer(deadline, task))));
                entries.poll_acks(machine, |_, _| {});
            })
        })
        .await;
    }
}
