//! Detects whether the current tokio runtime has an I/O driver or a time driver.
//!
//! tokio reports a missing driver only by a panic. The probe catches that panic, and a wrapper
//! around the process's panic hook keeps it from being reported.

use std::cell::Cell;
use std::panic::{self, UnwindSafe};
use std::sync::Once;
use std::thread;
use std::time::Duration;

thread_local!(static IS_PROBING: Cell<bool> = const { Cell::new(false) });

pub(super) fn has_io_driver() -> bool {
    run_probe(|| {
        #[cfg(unix)]
        let socket = tokio::net::UnixDatagram::unbound();
        #[cfg(not(unix))]
        let socket = std::net::UdpSocket::bind("127.0.0.1:0").and_then(|socket| {
            socket.set_nonblocking(true)?;
            tokio::net::UdpSocket::from_std(socket)
        });
        socket.is_ok()
    })
}

pub(crate) fn has_time_driver() -> bool {
    run_probe(|| !tokio::time::sleep(Duration::MAX).is_elapsed())
}

/// Returns false if `probe` panics, or if its panic could not be caught.
fn run_probe(probe: impl FnOnce() -> bool + UnwindSafe) -> bool {
    static WRAP_HOOK: Once = Once::new();
    if cfg!(panic = "abort") || thread::panicking() {
        return false;
    }
    WRAP_HOOK.call_once(|| {
        let previous_hook = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_PROBING.get() {
                previous_hook(info);
            }
        }));
    });
    IS_PROBING.set(true);
    let result = panic::catch_unwind(probe);
    IS_PROBING.set(false);
    result.unwrap_or(false)
}
