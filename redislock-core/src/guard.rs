//! The guard: a granted lock that is released when it is dropped.

use std::borrow::Cow;
use std::fmt;
use std::sync::{Arc, Weak};

use crate::client::LockClient;
use crate::driver::{LockSet, Origin};
use crate::error::LockError;
use crate::once::{self, OnceOutput};
use crate::options::{CallOptions, OnLost, Release};
use crate::scope::{Frame, Held, ReentryGuard};
use crate::telemetry::HoldMetrics;

/// A granted lock, renewed by the watchdog. Dropping it releases the lock in the background.
///
/// By itself a guard opens no scope for nesting and cancels nothing when the lock is lost. Use
/// [`run`](Self::run) for both, or watch [`lost`](Self::lost).
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), redislock_core::LockError> {
/// # let client = redislock_core::testing::client();
/// let guard = client.lock("report").await?;
/// assert!(client.try_lock("report").await?.is_none());
/// guard.unlock().await?;
/// # Ok(()) }
/// ```
#[must_use = "the lock is released when the guard is dropped"]
pub struct LockGuard {
    pub(crate) held: Held,
    pub(crate) on_lost: OnLost,
    pub(crate) release: Release,
    pub(crate) metrics: HoldMetrics,
    lock_set: LockSet,
    reentry: Option<Arc<ReentryGuard>>,
    /// Dropped last, so that as the last handle it waits for the releases above.
    client: Option<LockClient>,
}

impl LockGuard {
    pub(crate) fn new(
        client: LockClient,
        frame: Frame,
        (lock_set, reentry): (LockSet, Option<Arc<ReentryGuard>>),
        name: Cow<'static, str>,
        options: &CallOptions,
    ) -> Self {
        // A `once` lock counts as used only from the start of its body.
        if options.uncommon.as_ref().is_none_or(|uncommon| uncommon.once.is_none()) {
            frame.handles.iter().for_each(|handle| handle.mark_used());
        }
        Self {
            held: Held(Arc::new(frame)),
            on_lost: options.on_lost,
            release: options.release,
            metrics: HoldMetrics::begin_hold(name),
            lock_set,
            reentry,
            client: Some(client),
        }
    }

    /// The full Redis key; of several, the lowest.
    #[must_use]
    pub fn key(&self) -> &str {
        self.held.key()
    }

    /// All the full Redis keys, sorted.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.held.keys()
    }

    /// The fencing token: under 2^53, and greater than every earlier exclusive token of the key.
    #[must_use]
    pub fn token(&self) -> u64 {
        self.held.token()
    }

    /// Whether the lock is still held, as far as this process can know. Once false, it stays false.
    #[must_use]
    pub fn is_held(&self) -> bool {
        self.held.is_held()
    }

    /// Resolves when the lock is lost.
    ///
    /// # Cancel safety
    /// Dropping the future has no effect.
    pub async fn lost(&self) {
        self.held.lost().await;
    }

    /// Releases the lock and waits for Redis to confirm it. If Redis is unreachable, the release is
    /// retried in the background.
    ///
    /// # Errors
    /// [`LockError::Lost`] if the lock was lost before the release.
    ///
    /// # Cancel safety
    /// If the future is dropped, the release continues in the background.
    pub async fn unlock(mut self) -> Result<(), LockError> {
        self.release_confirmed(Origin::Task).await
    }

    /// The blocking form of [`unlock`](Self::unlock).
    ///
    /// # Errors
    /// [`LockError::Lost`] if the lock was lost before the release.
    pub fn unlock_blocking(mut self) -> Result<(), LockError> {
        futures_lite::future::block_on(self.release_confirmed(Origin::BlockedThread))
    }

    pub(crate) async fn release_confirmed(&mut self, origin: Origin) -> Result<(), LockError> {
        self.metrics.end_hold();
        self.reentry = None;
        if self.lock_set.get_handles().is_empty() {
            // It was retained after its call had ended.
            return Err(LockError::Lost { key: self.key().to_owned() });
        }
        let lost_key = self.lock_set.release_confirmed(origin).await;
        lost_key.map_or(Ok(()), |key| Err(LockError::Lost { key: (*key).to_owned() }))
    }

    pub(crate) fn release_in_background(&mut self, origin: Origin) {
        self.reentry = None;
        self.lock_set.release_in_background(origin);
    }

    /// Sets what the release of a `once` lock stores.
    pub(crate) fn record_result(&self, result: &impl OnceOutput) {
        let max_size = self.client.as_ref().map_or(0, |client| client.config().max_result_size);
        let json = result.get_value().map(serde_json::to_string);
        self.held.0.handles[0].set_once_result(once::create_result(json, max_size));
    }
}

impl Held {
    /// Returns a guard that keeps this lock after its function has returned, such as until the
    /// caller's transaction commits. If the lock has already ended, the guard is not held.
    ///
    /// ```
    /// use redislock_core::{LockError, LockGuard, current, redis_lock, testing};
    ///
    /// #[redis_lock("stock")]
    /// fn reserve(#[lock_param] sku: u64) -> Result<LockGuard, LockError> {
    ///     Ok(current().expect("the body runs under its lock").retain())
    /// }
    ///
    /// let guard = testing::client().scope_blocking(|| reserve(7))?;
    /// assert!(guard.is_held()); // Commit here, and then drop the guard.
    /// # Ok::<(), LockError>(())
    /// ```
    pub fn retain(&self) -> LockGuard {
        let mut lock_set = LockSet::new(self.0.driver.clone());
        let reentry = self.0.get_reentry_guard().map(Weak::upgrade);
        // A re-entering call that has ended does not own the keys that its caller still holds.
        if !matches!(reentry, Some(None)) {
            for handle in self.0.handles.iter() {
                lock_set.share_handle(handle);
            }
        }
        LockGuard {
            held: self.clone(),
            on_lost: OnLost::default(),
            release: Release::default(),
            metrics: HoldMetrics::begin_hold(self.0.handles[0].name.clone()),
            lock_set,
            reentry: reentry.flatten(),
            client: None,
        }
    }
}

impl fmt::Debug for LockGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockGuard").field("key", &self.key()).field("token", &self.token()).finish()
    }
}
