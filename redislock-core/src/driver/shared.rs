//! The driver's data.

use std::sync::Weak;
use std::task::Waker;

use parking_lot::{Condvar, Mutex};
use slotmap::SlotMap;
use tokio::sync::Notify;

use super::direct::DirectConnections;
use super::signals::ShutdownSignals;
use crate::backend::Backend;
use crate::background::Process;
use crate::protocol::{Operation, Timeouts};
use crate::state::{StateMachine, TaskId};
use crate::time::{Clock, MonotonicTime};

/// Where an event comes from, which decides how its operations reach Redis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Task,
    BlockedThread,
    /// A destructor, a timer or a reply, which may neither block nor rely on a user's runtime.
    Background,
}

pub(crate) struct Driver {
    pub(super) this: Weak<Self>,
    pub(super) shared: Mutex<Shared>,
    pub(super) backend: Box<dyn Backend>,
    pub(super) clock: Clock,
    pub(super) timeouts: Timeouts,
    pub(super) process: Process,
    pub(super) signals: ShutdownSignals,
    /// Wakes the tasks that fire timers and send from `Shared::background_outbox`.
    pub(super) has_work: Notify,
    /// Signalled when no release is left unflushed.
    pub(super) releases_flushed: Condvar,
}

/// Everything behind the mutex. No foreign code runs while it is held, not even a waker's `clone`.
pub(super) struct Shared {
    pub machine: StateMachine,
    pub wakers: SlotMap<TaskId, Option<Waker>>,
    pub direct_connections: DirectConnections,
    pub background_outbox: Vec<Operation>,
    /// When the background task will wake without a notification.
    pub scheduled_wakeup: MonotonicTime,
    /// The last `LockClient` is gone, so the background task ends with the last acquisition.
    pub is_closed: bool,
}

impl Shared {
    pub fn get_next_timeout(&self) -> MonotonicTime {
        self.machine.get_next_timeout().min(self.direct_connections.get_next_timeout())
    }

    pub fn is_finished(&self) -> bool {
        self.is_closed && self.machine.count_entries() == 0
    }
}

impl Driver {
    pub fn get_backend(&self) -> &dyn Backend {
        &*self.backend
    }

    pub fn get_signals(&self) -> &ShutdownSignals {
        &self.signals
    }

    pub fn now(&self) -> MonotonicTime {
        self.clock.now()
    }

    pub fn get_clock(&self) -> &Clock {
        &self.clock
    }

    /// Whether this is a copy in a forked child. It has no background thread, its mutex may be
    /// locked for ever, and its locks belong to the parent.
    pub fn is_inherited(&self) -> bool {
        self.process.is_forked()
    }

    /// The number of entries in the driver's tables.
    pub fn count_entries(&self) -> usize {
        if self.is_inherited() {
            return 0;
        }
        let shared = self.shared.lock();
        shared.machine.count_entries() + shared.wakers.len()
    }
}
