//! The state machine: queueing, acquiring, renewal, loss and release, for every backend and every
//! kind of lock.
//!
//! [`StateMachine`] does no I/O and reads no clock. Each method applies one event at a given time,
//! and the effects (operations to send, tasks to wake, notices to report) are drained afterwards.
//!
//! # Algorithm
//!
//! A caller is a *waiter* in a *wait queue*. Exclusive callers of one key share a queue, so they
//! need only one queue entry in Redis. A queue has at most one *acquisition*, which is one id in
//! Redis and passes through these phases:
//!
//! 1. `Acquiring`: it sends acquires until a reply or a push grants the lock.
//! 2. `Held`: it offers the lock to the first waiter, which collects a [`LockHandle`] at its next
//!    poll. It renews the lease. When the handle is released, it may offer the lock to the next
//!    waiter without a round trip.
//! 3. `Lost`: the lease expired or Redis no longer has the id, and the handle is still in use.
//! 4. `Releasing`: it sends releases until nothing with its id can be in Redis or arrive there.
//!
//! An event marks the queues that it changes as dirty. Before the method returns, each dirty queue
//! is reconciled: its acquisition is started, offered or abandoned to match its first waiter.
//!
//! # Invariants
//!
//! - A handle's deadline precedes the key's expiry in Redis, because a lease is counted from the
//!   time at which its request was sent, less a margin for clock drift.
//! - A handle that was observed as ended never becomes valid again.
//! - A handle is issued only while Redis stores a whole lease, of which over a third remains.
//! - A grant counts only if its acquire was sent after the latest known change of its key's server,
//!   so every lock is either rechecked after that change or granted after it.
//! - An id whose release was sent never gets a handle, so operations may be repeated and reordered.
//! - A lost lock is released only after its handle, and admits no conflicting local caller while
//!   its body runs.
//! - Every waiter is granted or rejected within `Timeouts::reply` of its deadline. One that is
//!   polled too late for its offer gets another attempt, a bounded number of times.

mod acks;
mod handle;
mod history;
mod holders;
mod ids;
mod lease;
mod machine;
mod queues;
mod retry;
mod timers;

pub(crate) use self::acks::AckStatus;
pub(crate) use self::handle::LockHandle;
pub(crate) use self::ids::{AckId, TaskId, WaiterId};
pub(crate) use self::machine::{Notice, ReleaseStatus, StateMachine};
pub(crate) use self::queues::{AcquireError, AcquireOptions};
