//! The driver: runs the state machine behind a mutex, with a real clock, real wakers and a backend.
//!
//! Callers only wait for outcomes, so a dropped or parked future leaves no operation half done.

mod direct;
mod direct_task;
mod dispatch;
mod exit;
mod lock_set;
mod runtime_probe;
mod shared;
mod shutdown;
mod signals;
mod tasks;
mod waits;

pub(crate) use self::lock_set::{LockHandles, LockSet, Rejection};
pub(crate) use self::runtime_probe::has_time_driver;
pub(crate) use self::shared::{Driver, Origin};
