//! The library's own threads.
//!
//! Renewals, timers and releases run on the background thread, because a user's runtime may be
//! blocked by a body, parked or dropped. That thread runs no foreign code: a panic or a blocking
//! call there would stop the renewal of every lock in the process.

mod callbacks;
mod process;
mod thread;

pub(crate) use self::callbacks::{run_callback, run_future, wake_task};
pub(crate) use self::process::{Process, ProcessLocal};
pub(crate) use self::thread::{get_runtime, is_current_thread};
