//! Applies events to the state machine, and carries out their effects after unlocking the mutex.

use std::mem;
use std::sync::Arc;
use std::task::Waker;

use smallvec::SmallVec;

use super::direct::{DirectId, NewConnection};
use super::shared::{Driver, Origin, Shared};
use crate::background;
use crate::connection::Server;
use crate::protocol::{Operation, Outcome, script};
use crate::state::Notice;
use crate::telemetry::{self, IncidentKind};
use crate::time::{Clock, MonotonicTime};

/// While more callers wait, blocked threads are faster if they share the background thread's batches.
const MAX_WAITS_FOR_BLOCKING_CONNECTION: usize = 4;

/// Work that may block or run foreign code.
#[derive(Default)]
struct Effects {
    wakers: SmallVec<Waker, 2>,
    notices: Vec<Notice>,
    /// What the calling thread executes: on `blocking_server`, or else in memory.
    inline_operations: Vec<Operation>,
    blocking_server: Option<Arc<Server>>,
    new_connection: Option<NewConnection>,
    wakes_background: bool,
}

impl Driver {
    /// Applies an event that does not come from a caller's own poll.
    pub(super) fn apply_event<R>(&self, event: impl FnOnce(&mut Shared, MonotonicTime) -> R) -> R {
        self.apply_caller_event(Origin::Background, event)
    }

    /// Applies an event. Its operations take the fastest path that is open to `origin`.
    pub(super) fn apply_caller_event<R>(
        &self,
        origin: Origin,
        event: impl FnOnce(&mut Shared, MonotonicTime) -> R,
    ) -> R {
        let mut shared = self.shared.lock();
        let now = self.now();
        if matches!(self.clock, Clock::Tokio(_)) {
            // `advance` can return to the test before the main task has seen the new time.
            shared.machine.handle_timeout(now);
        }
        let result = event(&mut shared, now);
        let mut effects = Effects::default();
        self.collect_effects(&mut shared, now, origin, &mut effects);
        drop(shared);
        self.run_effects(&mut effects);
        result
    }

    /// All operations of one event take the same path, which keeps their order.
    fn route_operations(
        &self,
        shared: &mut Shared,
        now: MonotonicTime,
        origin: Origin,
        effects: &mut Effects,
    ) {
        let operations = shared.machine.drain_operations();
        if operations.len() == 0 {
            return;
        }
        if self.backend.is_in_memory() {
            return effects.inline_operations.extend(operations);
        }
        let may_use_direct = match origin {
            Origin::Task => true,
            Origin::BlockedThread => shared.wakers.len() <= MAX_WAITS_FOR_BLOCKING_CONNECTION,
            Origin::Background => false,
        };
        if may_use_direct
            && !shared.is_closed
            && let Some(server) = self.backend.find_direct_server(operations.as_slice())
            && let Some(timeouts) = server.get_direct_timeouts()
        {
            if origin == Origin::BlockedThread {
                effects.blocking_server = Some(server);
                return effects.inline_operations.extend(operations);
            }
            let connections = &mut shared.direct_connections;
            let selected;
            (selected, effects.new_connection) =
                connections.select_connection(now, server, timeouts, operations.as_slice());
            if let Some(id) = selected {
                return connections.enqueue(now, id, operations);
            }
        }
        shared.background_outbox.extend(operations);
    }

    fn collect_effects(
        &self,
        shared: &mut Shared,
        now: MonotonicTime,
        origin: Origin,
        effects: &mut Effects,
    ) {
        self.route_operations(shared, now, origin, effects);
        // These lists are usually empty, and `extend` costs more than a loop over none.
        for task in shared.machine.drain_woken_tasks() {
            if let Some(waker) = shared.wakers.get_mut(task).and_then(Option::take) {
                effects.wakers.push(waker);
            }
        }
        while let Some(waker) = shared.direct_connections.pop_waker() {
            effects.wakers.push(waker);
        }
        for notice in shared.machine.drain_notices() {
            effects.notices.push(notice);
        }
        let needs_wakeup_at = match shared.background_outbox.is_empty() && !shared.is_finished() {
            true => shared.get_next_timeout(),
            false => MonotonicTime::PAST,
        };
        effects.wakes_background = needs_wakeup_at < shared.scheduled_wakeup;
        shared.scheduled_wakeup = shared.scheduled_wakeup.min(needs_wakeup_at);
        if shared.machine.count_unflushed_releases() == 0 {
            self.releases_flushed.notify_all();
        }
    }

    /// Loops instead of recursing, since an inline reply can cause further inline operations.
    fn run_effects(&self, effects: &mut Effects) {
        loop {
            if effects.wakes_background {
                self.has_work.notify_waiters();
            }
            if let Some(connection) = effects.new_connection.take() {
                self.spawn_connection(connection);
            }
            if !effects.wakers.is_empty() {
                effects.wakers.drain(..).for_each(background::wake_task);
            }
            if !effects.notices.is_empty() {
                effects.notices.drain(..).for_each(report_notice);
            }
            if effects.inline_operations.is_empty() {
                return;
            }
            let mut operations = mem::take(&mut effects.inline_operations);
            script::sort_operations(&mut operations);
            let outcomes = match effects.blocking_server.take() {
                Some(server) => server.execute_blocking(&operations),
                None => self.backend.execute_in_memory(&operations),
            };
            let mut shared = self.shared.lock();
            let now = self.now();
            match outcomes {
                Some(outcomes) => shared.handle_outcomes(now, &operations, outcomes),
                None => shared.background_outbox.extend(operations),
            }
            self.collect_effects(&mut shared, now, Origin::Background, effects);
        }
    }
}

impl Shared {
    pub(super) fn handle_outcomes(
        &mut self,
        now: MonotonicTime,
        operations: &[Operation],
        outcomes: impl IntoIterator<Item = Outcome>,
    ) {
        for (operation, outcome) in operations.iter().zip(outcomes) {
            self.machine.handle_outcome(now, operation, outcome);
        }
    }

    /// Closes a direct connection, and hands its work to the background thread.
    pub(super) fn close_direct_connection(&mut self, now: MonotonicTime, id: DirectId) {
        let Some(closed) = self.direct_connections.close_connection(now, id) else { return };
        for batch in &closed.in_flight {
            let failure = Outcome::Failed(closed.error.clone());
            self.handle_outcomes(now, batch, std::iter::repeat(failure));
        }
        self.background_outbox.extend(closed.unsent);
    }
}

fn report_notice(notice: Notice) {
    match notice {
        Notice::Lost { handle, cause } => {
            let ended = handle.clone();
            background::run_callback(move || ended.notify_ended());
            telemetry::report_incident(IncidentKind::Lost, &handle.name, &handle.key, &cause);
        }
        Notice::RenewalFailed { handle, error } => {
            let kind = IncidentKind::RenewalFailed;
            telemetry::report_incident(kind, &handle.name, &handle.key, &error.reason);
        }
    }
}
