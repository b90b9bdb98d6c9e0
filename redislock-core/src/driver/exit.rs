//! Flushes pending releases when a client is dropped and when the process exits.
//!
//! The default client is never dropped, and the background thread dies with the process. Without a
//! flush, a key whose release was still queued would stay locked for the rest of its lease.

use std::panic::catch_unwind;
use std::sync::{Arc, Once, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::shared::{Driver, Shared};
use crate::background::{self, ProcessLocal};
use crate::time::ms;

/// Dropping a client waits only briefly, since the background thread continues afterwards.
const DROP_FLUSH_TIMEOUT: Duration = ms(500);

static DRIVERS: ProcessLocal<Mutex<Vec<Weak<Driver>>>> = ProcessLocal::new();

pub(super) fn register_driver(driver: &Arc<Driver>) {
    static ADD_HOOK: Once = Once::new();
    // A `memory://` store has nothing to flush. Its clock may be tokio's, which panics at exit,
    // after the thread's local variables are destroyed.
    if driver.backend.is_in_memory() {
        return;
    }
    ADD_HOOK.call_once(|| {
        shutdown_hooks::add_shutdown_hook(flush_all_drivers);
    });
    let mut drivers = DRIVERS.get_or_init(Mutex::default).lock();
    if drivers.len() == drivers.capacity() {
        drivers.retain(|driver| driver.strong_count() > 0);
    }
    drivers.push(Arc::downgrade(driver));
}

extern "C" fn flush_all_drivers() {
    let _ = catch_unwind(|| {
        let Some(drivers) = DRIVERS.get() else { return };
        let drivers: Vec<_> = drivers.lock().iter().filter_map(Weak::upgrade).collect();
        let started_at = Instant::now();
        drivers.iter().for_each(|driver| driver.close_direct_connections());
        drivers.iter().for_each(|it| it.wait_until_flushed(started_at + it.timeouts.flush));
    });
}

impl Driver {
    /// Called when the last `LockClient` is dropped.
    pub fn close_client(&self) {
        if !self.is_inherited() {
            self.close_direct_connections();
            self.shared.lock().is_closed = true;
            self.has_work.notify_waiters();
            self.wait_until_flushed(Instant::now() + DROP_FLUSH_TIMEOUT);
        }
    }

    /// Their runtimes may never run again.
    fn close_direct_connections(&self) {
        self.apply_event(|shared, now| {
            for id in shared.direct_connections.list_connections() {
                shared.close_direct_connection(now, id);
            }
        });
    }

    fn wait_until_flushed(&self, deadline: Instant) {
        // A `memory://` store has nothing to flush, and the background thread cannot wait for itself.
        if !self.backend.is_in_memory() && !background::is_current_thread() {
            let is_pending = |shared: &mut Shared| shared.machine.count_unflushed_releases() > 0;
            self.releases_flushed.wait_while_until(&mut self.shared.lock(), is_pending, deadline);
        }
    }
}
