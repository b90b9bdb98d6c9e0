//! The background thread and its runtime.

use std::cell::Cell;
use std::{io, thread};

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use super::process::ProcessLocal;
use crate::error::LockError;

/// The thread ends when the sender is dropped, which happens only if two threads start at once.
static RUNTIME: ProcessLocal<(Handle, oneshot::Sender<()>)> = ProcessLocal::new();

thread_local!(static IS_BACKGROUND_THREAD: Cell<bool> = const { Cell::new(false) });

/// Returns the background runtime, starting its thread on first use.
pub(crate) fn get_runtime() -> Result<Handle, LockError> {
    match RUNTIME.get_or_try_init(start_thread) {
        Ok((handle, _)) => Ok(handle.clone()),
        Err(error) => {
            Err(LockError::unavailable(format!("cannot start the background thread: {error}")))
        }
    }
}

pub(crate) fn is_current_thread() -> bool {
    IS_BACKGROUND_THREAD.get()
}

fn start_thread() -> io::Result<(Handle, oneshot::Sender<()>)> {
    // The runtime is built on its own thread, since one that is dropped inside another panics.
    let (handle_sender, handle_receiver) = std::sync::mpsc::channel();
    let (stop_sender, stop_receiver) = oneshot::channel();
    thread::Builder::new().name("redislock".into()).spawn(move || {
        IS_BACKGROUND_THREAD.set(true);
        let mut builder = Builder::new_current_thread();
        match builder.enable_all().thread_name("redislock-connect").build() {
            Ok(runtime) => {
                let _ = handle_sender.send(Ok(runtime.handle().clone()));
                let _ = runtime.block_on(stop_receiver);
            }
            Err(error) => drop(handle_sender.send(Err(error))),
        }
    })?;
    Ok((handle_receiver.recv().map_err(io::Error::other)??, stop_sender))
}
