//! The queues of direct connections.
//!
//! A direct connection runs on a caller's own runtime, which saves two thread switches for each
//! request. At the first error or stall it is closed and the background thread takes over its
//! work, so no lock depends on a user's runtime.

use std::collections::VecDeque;
use std::iter;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Duration;

use slotmap::SlotMap;
use smallvec::SmallVec;
use tokio::runtime::{self, Handle, RuntimeFlavor};

use crate::connection::{Batch, DirectTimeouts, Server};
use crate::protocol::{BackendError, Operation, script};
use crate::time::{MonotonicTime, ms};

const MAX_CONNECTIONS: usize = 64;
/// `WAIT` blocks its connection, so the operations that need it have connections of their own.
const MAX_CONFIRMING_CONNECTIONS: usize = 4;
/// The `WAIT`s of one connection run one after another, so further operations share a later one.
const MAX_WAITS_IN_FLIGHT: usize = 2;
const RECONNECT_DELAY: Duration = ms(1000);
/// Small enough that Redis executes one batch while the next is being built.
const MAX_BATCH_SIZE: usize = 64;
const MIN_BATCH_SIZE: usize = 3;
/// Callers in lockstep would make this process and Redis alternate. So they are split into batches:
/// one at Redis, one with its callers, and one in transit in each direction.
const PIPELINE_DEPTH: usize = 4;

slotmap::new_key_type!(
    pub(super) struct DirectId;
);

pub(super) struct DirectConnections {
    connections: SlotMap<DirectId, DirectConnection>,
    /// No connection is opened before this time.
    reconnect_at: MonotonicTime,
    /// The redacted URL, for errors.
    address: String,
    connect_timeout: Duration,
    woken: Vec<Waker>,
}

struct DirectConnection {
    runtime: runtime::Id,
    server: Weak<Server>,
    /// It serves the operations that replicas must confirm.
    is_confirming: bool,
    is_connected: bool,
    /// On a multi-thread runtime a woken task runs next, ahead of other ready callers. There the
    /// connection's task yields for as long as the outbox grows beyond this length.
    yielded_at_length: Option<usize>,
    outbox: Vec<Operation>,
    in_flight: VecDeque<Batch>,
    in_flight_count: usize,
    stall_timeout: Duration,
    last_progress_at: MonotonicTime,
    /// When the background task next checks for a stall.
    check_at: MonotonicTime,
    waker: Option<Waker>,
}

pub(super) struct ClosedConnection {
    pub in_flight: VecDeque<Batch>,
    pub unsent: Vec<Operation>,
    pub error: BackendError,
}

/// What a connection's task does next.
pub(super) enum NextStep {
    /// Send the batches. `quota` is the number of outcomes to deliver before the next send.
    Send {
        quota: usize,
    },
    /// Let other ready tasks add their operations first.
    Yield,
    Stop,
}

/// A connection whose task the caller must spawn.
pub(super) struct NewConnection {
    pub id: DirectId,
    pub runtime: Handle,
    pub server: Arc<Server>,
}

impl DirectConnection {
    fn is_idle(&self) -> bool {
        self.outbox.is_empty() && self.in_flight.is_empty()
    }

    /// Returns the lengths of the outbox's batches.
    fn split_outbox(&mut self, batch_size: usize) -> SmallVec<usize, 4> {
        script::sort_operations(&mut self.outbox);
        if self.is_confirming {
            return SmallVec::from([self.outbox.len()]);
        }
        script::split_into_calls(&self.outbox).flat_map(|it| split_call(it, batch_size)).collect()
    }
}

impl DirectConnections {
    pub fn new(address: String, connect_timeout: Duration) -> Self {
        let (connections, reconnect_at) = (SlotMap::with_key(), MonotonicTime::PAST);
        Self { connections, reconnect_at, address, connect_timeout, woken: Vec::new() }
    }

    /// Selects the least busy connection for `operations` on the calling task's runtime. The
    /// second result is a further connection that it has created.
    pub fn select_connection(
        &mut self,
        now: MonotonicTime,
        server: Arc<Server>,
        timeouts: DirectTimeouts,
        operations: &[Operation],
    ) -> (Option<DirectId>, Option<NewConnection>) {
        let Ok(runtime) = Handle::try_current() else { return (None, None) };
        let needs_confirmation = |_: &_| operations.iter().any(Operation::needs_confirmation);
        let confirmation_timeout = timeouts.confirmation.filter(needs_confirmation);
        let (runtime_id, is_confirming) = (runtime.id(), confirmation_timeout.is_some());
        let stall_timeout = confirmation_timeout.unwrap_or(timeouts.stall);
        let (mut selected, mut count) = (None, 0);
        for (id, connection) in &mut self.connections {
            if connection.runtime == runtime_id
                && connection.server.as_ptr() == Arc::as_ptr(&server)
                && connection.is_confirming == is_confirming
            {
                connection.stall_timeout = stall_timeout;
                let load = (!connection.is_connected, connection.in_flight.len());
                selected = selected.filter(|(least, _)| *least <= load).or(Some((load, id)));
                count += 1;
            }
        }
        let needs_connection = selected.is_none_or(|((_, batch_count), _)| {
            is_confirming && batch_count > 0 && count < MAX_CONFIRMING_CONNECTIONS
        });
        let created = (needs_connection && self.reconnect_at <= now)
            .then(|| self.create_connection(now, runtime, server, is_confirming, stall_timeout));
        (
            selected.filter(|((is_connecting, _), _)| !is_connecting).map(|(_, id)| id),
            created.flatten(),
        )
    }

    fn create_connection(
        &mut self,
        now: MonotonicTime,
        runtime: Handle,
        server: Arc<Server>,
        is_confirming: bool,
        stall_timeout: Duration,
    ) -> Option<NewConnection> {
        self.remove_obsolete_connections();
        if self.connections.len() >= MAX_CONNECTIONS {
            return None;
        }
        let is_multi_thread = runtime.runtime_flavor() != RuntimeFlavor::CurrentThread;
        let id = self.connections.insert(DirectConnection {
            runtime: runtime.id(),
            server: Arc::downgrade(&server),
            is_confirming,
            is_connected: false,
            yielded_at_length: is_multi_thread.then_some(0),
            outbox: Vec::new(),
            in_flight: VecDeque::new(),
            in_flight_count: 0,
            stall_timeout,
            last_progress_at: now,
            check_at: now + self.connect_timeout,
            waker: None,
        });
        Some(NewConnection { id, runtime, server })
    }

    /// Removes the idle connections to servers that are no longer primaries.
    fn remove_obsolete_connections(&mut self) {
        self.connections.retain(|_, connection| {
            let is_obsolete = connection.is_idle() && connection.server.strong_count() == 0;
            self.woken.extend(connection.waker.take_if(|_| is_obsolete));
            !is_obsolete
        });
    }

    pub fn enqueue(
        &mut self,
        now: MonotonicTime,
        id: DirectId,
        operations: impl Iterator<Item = Operation>,
    ) {
        let connection = &mut self.connections[id];
        if connection.is_idle() {
            connection.last_progress_at = now;
            connection.check_at = connection.check_at.min(now + connection.stall_timeout);
        }
        connection.outbox.extend(operations);
        self.woken.extend(connection.waker.take());
    }

    /// Moves the outbox into `batches`. With `may_yield`, it first lets more operations arrive.
    pub fn take_batches(
        &mut self,
        id: DirectId,
        waker: &Waker,
        may_yield: bool,
        batches: &mut Vec<Batch>,
    ) -> NextStep {
        let Some(connection) = self.connections.get_mut(id) else { return NextStep::Stop };
        connection.is_connected = true;
        let is_full = connection.is_confirming && connection.in_flight.len() >= MAX_WAITS_IN_FLIGHT;
        let ready_count = if is_full { 0 } else { connection.outbox.len() };
        let batch_size = (connection.in_flight_count + ready_count).div_ceil(PIPELINE_DEPTH);
        let batch_size = batch_size.clamp(MIN_BATCH_SIZE, MAX_BATCH_SIZE);
        if let Some(length) = &mut connection.yielded_at_length {
            let yields = may_yield && *length < ready_count && ready_count < batch_size;
            *length = if yields { ready_count } else { 0 };
            if yields {
                return NextStep::Yield;
            }
        }
        // This is the waker of the library's own tokio task, so it may be cloned under the mutex.
        connection.waker.get_or_insert_with(|| waker.clone());
        if ready_count > 0 {
            connection.in_flight_count += ready_count;
            let lengths = connection.split_outbox(batch_size);
            let mut operations = connection.outbox.drain(..);
            batches.extend(lengths.into_iter().map(|it| operations.by_ref().take(it).collect()));
            connection.in_flight.extend(batches.iter().cloned());
        }
        NextStep::Send { quota: batch_size }
    }

    /// Removes an answered batch. Returns false if its operations were already failed by a close.
    pub fn complete_batch(&mut self, now: MonotonicTime, id: DirectId, batch: &Batch) -> bool {
        let Some(connection) = self.connections.get_mut(id) else { return false };
        connection.in_flight.retain(|other| !Arc::ptr_eq(other, batch));
        connection.in_flight_count -= batch.len();
        connection.last_progress_at = now;
        true
    }

    /// Returns a connection that has not connected in time or has stopped making progress.
    pub fn find_stalled_connection(&mut self, now: MonotonicTime) -> Option<DirectId> {
        for (id, connection) in self.connections.iter_mut().filter(|(_, it)| it.check_at <= now) {
            connection.check_at = match connection.is_idle() {
                true => MonotonicTime::NEVER,
                false => connection.last_progress_at + connection.stall_timeout,
            };
            if !connection.is_connected || connection.check_at <= now {
                return Some(id);
            }
        }
        None
    }

    pub fn close_connection(
        &mut self,
        now: MonotonicTime,
        id: DirectId,
    ) -> Option<ClosedConnection> {
        let connection = self.connections.remove(id)?;
        self.reconnect_at = now + RECONNECT_DELAY;
        self.woken.extend(connection.waker);
        let error = BackendError::unanswered(&self.address, "a connection stalled or failed");
        Some(ClosedConnection { in_flight: connection.in_flight, unsent: connection.outbox, error })
    }

    /// The ids of all connections.
    pub fn list_connections(&self) -> Vec<DirectId> {
        self.connections.keys().collect()
    }

    pub fn get_next_timeout(&self) -> MonotonicTime {
        self.connections.values().map(|it| it.check_at).min().unwrap_or(MonotonicTime::NEVER)
    }

    pub fn pop_waker(&mut self) -> Option<Waker> {
        self.woken.pop()
    }
}

/// Returns the lengths of a call's batches, each near `batch_size`. The keys of one caller stay
/// together, since it needs every outcome.
fn split_call(mut operations: &[Operation], batch_size: usize) -> impl Iterator<Item = usize> {
    iter::from_fn(move || {
        let batch_count = (operations.len() + batch_size / 2) / batch_size;
        let share = operations.len().checked_div(batch_count).unwrap_or(operations.len());
        let pairs = operations.windows(2).skip(share.checked_sub(1)?);
        let length = share + pairs.take_while(|pair| pair[0].sent_at == pair[1].sent_at).count();
        operations.split_off(..length).map(<[Operation]>::len)
    })
}
