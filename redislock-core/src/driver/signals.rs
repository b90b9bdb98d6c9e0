//! The stages of a shutdown, for bodies that wait for them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use tokio::sync::Notify;

#[derive(Default)]
pub(crate) struct ShutdownSignals {
    pub shutdown_started: Signal,
    pub grace_expired: Signal,
    singleton_counter: Arc<()>,
}

/// An event that happens at most once.
#[derive(Default)]
pub(crate) struct Signal {
    is_raised: AtomicBool,
    waiters: Notify,
}

impl ShutdownSignals {
    /// Shutdown waits until the result is dropped, which `grace_expired` must cause.
    pub fn register_singleton(&self) -> impl Send + Sync + use<> {
        self.singleton_counter.clone()
    }

    pub(super) fn has_singleton(&self) -> bool {
        Arc::strong_count(&self.singleton_counter) > 1
    }
}

impl Signal {
    pub(super) fn raise_signal(&self) {
        self.is_raised.store(true, SeqCst);
        self.waiters.notify_waiters();
    }

    pub fn is_raised(&self) -> bool {
        self.is_raised.load(SeqCst)
    }

    pub async fn wait_until_raised(&self) {
        let raised = self.waiters.notified();
        if !self.is_raised() {
            raised.await;
        }
    }
}
