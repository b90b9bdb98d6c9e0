//! Pending acknowledgements: a caller's wait for a release, a recorded token or a point in time.

use slotmap::SlotMap;

use super::ids::{AckId, AcquisitionId, TaskId};
use super::timers::Timers;
use crate::time::MonotonicTime;

/// Ordered by severity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum AckStatus {
    Done,
    /// Redis did not confirm before the deadline.
    Unknown,
    Lost,
}

struct PendingAck {
    task: TaskId,
    /// The acquisition whose release this waits for.
    release: Option<AcquisitionId>,
    status: Option<AckStatus>,
}

#[derive(Default)]
pub(super) struct Acks {
    entries: SlotMap<AckId, PendingAck>,
    deadlines: Timers<AckId>,
    woken_tasks: Vec<TaskId>,
}

impl Acks {
    /// Adds an acknowledgement whose owner completes it, or else sets a deadline.
    pub fn add_ack(&mut self, task: TaskId, release: Option<AcquisitionId>) -> AckId {
        self.entries.insert(PendingAck { task, release, status: None })
    }

    /// Completes `ack` with `Unknown` at `deadline`.
    pub fn set_deadline(&mut self, ack: AckId, deadline: MonotonicTime) {
        self.deadlines.schedule_timer(ack, deadline);
    }

    /// Does nothing if `ack` is already complete or removed.
    pub fn complete_ack(&mut self, ack: AckId, status: AckStatus) {
        if let Some(entry) = self.entries.get_mut(ack).filter(|entry| entry.status.is_none()) {
            entry.status = Some(status);
            self.woken_tasks.push(entry.task);
        }
    }

    /// Returns the status of a completed acknowledgement and removes it.
    pub fn take_status(&mut self, ack: AckId) -> Option<AckStatus> {
        let status = self.entries.get(ack)?.status?;
        self.remove_ack(ack);
        Some(status)
    }

    /// Returns the acquisition whose release `ack` was still waiting for.
    pub fn remove_ack(&mut self, ack: AckId) -> Option<AcquisitionId> {
        self.deadlines.cancel_timer(ack);
        self.entries.remove(ack).filter(|entry| entry.status.is_none())?.release
    }

    pub fn expire_deadlines(&mut self, now: MonotonicTime) {
        while let Some(ack) = self.deadlines.pop_expired(now) {
            self.complete_ack(ack, AckStatus::Unknown);
        }
    }

    pub fn get_next_timeout(&self) -> MonotonicTime {
        self.deadlines.get_next_timeout()
    }

    pub fn drain_woken_tasks(&mut self) -> impl Iterator<Item = TaskId> {
        self.woken_tasks.drain(..)
    }

    pub fn count_entries(&self) -> usize {
        self.entries.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_status_wins_and_wakes_the_task_once() {
        let mut acks = Acks::default();
        let ack = acks.add_ack(TaskId::default(), None);
        acks.set_deadline(ack, MonotonicTime(5));
        acks.expire_deadlines(MonotonicTime(4));
        assert_eq!(acks.take_status(ack), None);
        acks.complete_ack(ack, AckStatus::Lost);
        acks.expire_deadlines(MonotonicTime(5));
        assert_eq!(acks.drain_woken_tasks().count(), 1);
        assert_eq!(acks.take_status(ack), Some(AckStatus::Lost));
        assert_eq!(acks.count_entries(), 0);
    }

    #[test]
    fn removal_returns_only_a_release_that_is_still_pending() {
        let (mut acks, release) = (Acks::default(), Some(AcquisitionId::default()));
        let [pending, complete] = [(); 2].map(|()| acks.add_ack(TaskId::default(), release));
        acks.set_deadline(pending, MonotonicTime(5));
        acks.complete_ack(complete, AckStatus::Done);
        assert_eq!((acks.remove_ack(pending), acks.remove_ack(complete)), (release, None));
        assert_eq!(acks.get_next_timeout(), MonotonicTime::NEVER);
    }
}
