//! Assertions and measurements that many tests share.

use std::fmt::Debug;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use redislock_core::{LockClient, LockError, LockGuard, testing};

use crate::wait_until;

/// Longer than any successful acquire, and shorter than a leaked default lease.
pub const SHORT_TIMEOUT: Duration = Duration::from_secs(10);

/// Counts the bodies that run concurrently.
#[derive(Default)]
pub struct ConcurrencyTracker {
    active_count: AtomicUsize,
    peak_count: AtomicUsize,
    entry_count: AtomicUsize,
}

pub struct TrackedBody<'a>(&'a ConcurrencyTracker);

impl ConcurrencyTracker {
    pub fn enter(&self) -> TrackedBody<'_> {
        self.peak_count.fetch_max(self.active_count.fetch_add(1, SeqCst) + 1, SeqCst);
        self.entry_count.fetch_add(1, SeqCst);
        TrackedBody(self)
    }

    pub async fn track_sleep(&self, duration: Duration) {
        let _body = self.enter();
        tokio::time::sleep(duration).await;
    }

    pub fn get_active_count(&self) -> usize {
        self.active_count.load(SeqCst)
    }

    pub fn get_peak_count(&self) -> usize {
        self.peak_count.load(SeqCst)
    }

    pub fn get_entry_count(&self) -> usize {
        self.entry_count.load(SeqCst)
    }
}

impl Drop for TrackedBody<'_> {
    fn drop(&mut self) {
        self.0.active_count.fetch_sub(1, SeqCst);
    }
}

#[track_caller]
pub fn assert_busy<T: Debug>(result: Result<T, LockError>) {
    assert!(matches!(result, Err(LockError::Busy { .. })), "not busy: {result:?}");
}

/// Asserts an error with HTTP `status` whose message contains `cause`.
#[track_caller]
pub fn assert_error<T: Debug>(result: Result<T, LockError>, status: u16, cause: &str) {
    let error = result.expect_err(cause);
    assert!(error.to_string().contains(cause), "{cause:?} is not in {error:?}");
    assert_eq!(error.http_status(), status, "{error:?}");
}

pub async fn measure_duration<T>(future: impl IntoFuture<Output = T>) -> (T, Duration) {
    let started = Instant::now();
    (future.await, started.elapsed())
}

/// Acquires `key`, and panics if that takes longer than [`SHORT_TIMEOUT`].
pub async fn acquire_with_wait(client: &LockClient, key: &str) -> LockGuard {
    client.lock(key).wait(SHORT_TIMEOUT).await.expect("the lock is released")
}

pub async fn wait_for_waiters(client: &LockClient, key: &str, waiter_count: usize) {
    let queued =
        async || client.inspect(key).await.unwrap().is_some_and(|it| it.waiters == waiter_count);
    wait_until("the waiters are queued", queued).await;
}

/// Waits until `client_count` clients have subscribed, which each does after its first call.
pub async fn wait_for_subscribers(server: &crate::Server, client_count: usize) {
    let subscribed =
        async || server.query::<Vec<String>>("PUBSUB CHANNELS REDIS_LOCK_*").len() == client_count;
    wait_until("the clients are subscribed", subscribed).await;
}

pub async fn wait_until_idle(client: &LockClient) {
    wait_until("the client's tables are empty", async || testing::footprint(client) == 0).await;
}
