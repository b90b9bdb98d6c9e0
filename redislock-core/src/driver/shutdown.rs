//! Graceful shutdown.

use std::sync::Arc;
use std::time::Duration;

use super::shared::Driver;
use crate::time::ms;

const POLL_INTERVAL: Duration = ms(2);

impl Driver {
    /// Returns the number of locks that are still held after `grace`.
    pub async fn shut_down(self: &Arc<Self>, grace: Duration) -> usize {
        if self.is_inherited() {
            return 0;
        }
        let grace_deadline = self.now() + grace;
        let flush_deadline = grace_deadline + self.timeouts.flush;
        self.apply_event(|shared, now| shared.machine.begin_shutdown(now));
        self.signals.shutdown_started.raise_signal();
        loop {
            let (lock_count, release_count) = {
                let machine = &self.shared.lock().machine;
                (machine.count_active_locks(), machine.count_unflushed_releases())
            };
            let now = self.now();
            if grace_deadline <= now {
                self.signals.grace_expired.raise_signal();
            }
            let is_drained =
                lock_count == 0 || grace_deadline <= now && !self.signals.has_singleton();
            if is_drained && release_count == 0 || flush_deadline <= now {
                return lock_count;
            }
            self.sleep_until(now + POLL_INTERVAL).await;
        }
    }
}
