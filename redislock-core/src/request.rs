//! The request: a lock's options, and the ways to acquire it.

use std::borrow::Cow;
use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::time::Duration;

use futures_lite::future::block_on;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::acquire::{NoGuard, Target, acquire_guard};
use crate::client::LockClient;
use crate::driver::Origin;
use crate::error::LockError;
use crate::execution::{Execution, RecordingSlot};
use crate::guard::LockGuard;
use crate::key::{Key, KeySet};
use crate::once::compute_fingerprint;
use crate::options::{CallOptions, OnLost, OnUnfinished, Release};
use crate::run::BlockingScope;
use crate::when_busy::{OrBusy, OrNone, WhenBusy, flatten_result};

/// Each call of a [`LockRequest`] runs its body.
#[derive(Debug)]
pub enum RunAlways {}

/// A [`LockRequest`] with [`once`](LockRequest::once).
#[derive(Debug)]
pub enum RunOnce {}

/// A lock that has not been requested yet. Await it for a guard, or [`run`](Self::run) a body.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), redislock_core::LockError> {
/// # let client = redislock_core::testing::client();
/// use std::time::Duration;
///
/// let request = client.lock("order_7").wait(Duration::from_secs(2)).label("request 91");
/// assert_eq!(request.run(async { "paid" }).await?, "paid");
/// # Ok(()) }
/// ```
///
/// # Cancel safety
/// Dropping any of its futures, at any point, releases the lock or leaves its queue.
#[must_use = "a request acquires no lock until it is awaited or run"]
pub struct LockRequest<B = OrBusy, R = RunAlways> {
    target: Target,
    options: CallOptions,
    markers: PhantomData<fn() -> (B, R)>,
}

impl LockClient {
    /// Starts a request for one key. Awaiting it returns a guard or [`LockError::Busy`].
    pub fn lock(&self, key: impl Into<Key>) -> LockRequest {
        self.request([key.into()], "the key")
    }

    /// Like [`lock`](Self::lock), but a busy lock returns `Ok(None)`.
    pub fn try_lock(&self, key: impl Into<Key>) -> LockRequest<OrNone> {
        self.lock(key).or_none()
    }

    /// Starts a request for several keys, acquired all or none and without deadlock.
    pub fn lock_all<K: Into<Key>>(&self, keys: impl IntoIterator<Item = K>) -> LockRequest {
        self.request(keys.into_iter().map(Into::into), "the list of keys")
    }

    /// `source` names the origin of the keys in errors.
    pub(crate) fn request(&self, keys: impl IntoIterator<Item = Key>, source: &str) -> LockRequest {
        let key_set = KeySet::resolve(keys, &self.config().prefix, source);
        LockRequest::new(key_set.map(|key_set| (self.clone(), key_set)))
    }
}

impl<R> LockRequest<OrBusy, R> {
    /// Makes a busy lock return `Ok(None)`, as [`LockClient::try_lock`] does.
    pub fn or_none(self) -> LockRequest<OrNone, R> {
        self.convert_markers()
    }
}

impl LockRequest {
    pub(crate) fn new(target: Target) -> Self {
        Self { target, options: CallOptions::default(), markers: PhantomData }
    }
}

/// Options.
impl<B: WhenBusy, R> LockRequest<B, R> {
    /// Waits for a busy lock, for [`Config::timeout`](crate::Config::timeout).
    pub fn blocked(self) -> Self {
        self.edit_options(|options| options.blocked = true)
    }

    /// Waits this long for a busy lock. Zero is one attempt, and `Duration::MAX` has no limit.
    pub fn wait(self, timeout: Duration) -> Self {
        self.edit_options(|options| options.timeout = Some(timeout))
    }

    /// [`wait`](Self::wait), under the attribute's name for it.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.wait(timeout)
    }

    /// Sets the whole text of [`LockError::Busy`].
    pub fn error(self, message: impl Into<Cow<'static, str>>) -> Self {
        self.edit_options(|options| options.error = Some(message.into()))
    }

    /// Sets the lease: how long the lock outlives a holder that has crashed.
    pub fn live_time(self, lease: Duration) -> Self {
        self.edit_options(|options| options.live_time = Some(lease))
    }

    /// Sets whether the lease is renewed while the lock is held. Default: true.
    pub fn watchdog(self, renew: bool) -> Self {
        self.edit_options(|options| options.disables_watchdog = !renew)
    }

    /// Sets what happens to a running async body when its lock is lost.
    pub fn on_lost(self, action: OnLost) -> Self {
        self.edit_options(|options| options.on_lost = action)
    }

    /// Sets whether a run waits for its release.
    pub fn release(self, release: Release) -> Self {
        self.edit_options(|options| options.release = release)
    }

    /// Sets whether this call may enter a lock that its caller holds. Default: true for async calls,
    /// and false in or under a blocking one, since a thread pool can run an unrelated job on its stack.
    pub fn reentrant(self, reenter: bool) -> Self {
        self.edit_options(|options| options.reentrant = Some(reenter))
    }

    /// Keeps strict arrival order over all processes.
    pub fn fair(self) -> Self {
        self.edit_options(|options| options.fair = true)
    }

    /// Makes it a read lock: shared holders run together and exclude all others.
    pub fn shared(self) -> Self {
        self.edit_options(|options| options.shared = true)
    }

    /// Allows this many holders at once. Where callers disagree, the smallest number applies. With
    /// zero, the lock is always busy.
    pub fn permits(self, permits: u32) -> Self {
        self.edit_options(|options| options.permits = Some(permits))
    }

    /// Keeps the key locked this long after the grant, however the body ends.
    pub fn hold_at_least(self, duration: Duration) -> Self {
        self.edit_options(|options| options.edit_uncommon().hold_at_least = duration)
    }

    /// Loses the lock and releases the key at this age, whatever the lease.
    pub fn hold_at_most(self, duration: Duration) -> Self {
        self.edit_options(|options| options.edit_uncommon().hold_at_most = Some(duration))
    }

    /// Grants the lock to one call in each period, over all processes. Periods are aligned to the
    /// Unix epoch on the server's clock. A call up to 5% of the period early, 30 s at most, counts
    /// for the coming period.
    pub fn every(self, period: Duration) -> Self {
        self.edit_options(|options| options.edit_uncommon().every = Some(period))
    }

    /// Stores `label`, such as a request id, with the holder. The limit is 256 bytes.
    pub fn label(self, label: impl Display) -> Self {
        self.edit_options(|options| options.edit_uncommon().label = Some(label.to_string()))
    }

    /// Marks the inner of two attributes on one function, which no user code follows.
    #[doc(hidden)]
    pub fn __stacked(self) -> Self {
        self.edit_options(|options| options.is_stacked = true)
    }

    pub(crate) fn mark_standby(self) -> Self {
        self.edit_options(|options| options.is_standby = true)
    }

    fn edit_options(mut self, edit: impl FnOnce(&mut CallOptions)) -> Self {
        edit(&mut self.options);
        self
    }

    fn convert_markers<B2, R2>(self) -> LockRequest<B2, R2> {
        LockRequest { target: self.target, options: self.options, markers: PhantomData }
    }

    pub(crate) fn into_execution(self) -> Execution {
        Execution::new(self.target, self.options)
    }

    /// Acquires the lock, or finds the stored value of a `once` call.
    pub(crate) fn start_call(
        self,
        origin: Origin,
    ) -> impl Future<Output = Result<LockGuard, NoGuard>> + use<B, R> {
        acquire_guard(self.target, self.options, origin)
    }
}

impl<B: WhenBusy> LockRequest<B> {
    /// Stores the body's `Ok` value for `ttl`. During that time, a call with the same key returns
    /// the value and runs nothing.
    ///
    /// ```
    /// # use redislock_core::LockError;
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), LockError> {
    /// # let client = redislock_core::testing::client();
    /// let day = std::time::Duration::from_secs(86_400);
    /// let pay = |receipt: u32| {
    ///     let request = client.lock("payment_a1").once(day).fingerprint(&(1999, "EUR"));
    ///     request.try_run(async move { Ok::<_, LockError>(receipt) })
    /// };
    /// assert_eq!((pay(1).await?, pay(2).await?), (1, 1));
    /// # Ok(()) }
    /// ```
    pub fn once(self, ttl: Duration) -> LockRequest<B, RunOnce> {
        self.edit_options(|options| options.edit_uncommon().once = Some(ttl)).convert_markers()
    }

    /// Acquires the lock. Awaiting the request does the same, with one more allocation.
    ///
    /// # Errors
    /// Any [`LockError`] but `Lost`.
    ///
    /// # Cancel safety
    /// Dropping the future leaves the queue, or releases a lock that was just granted.
    pub fn acquire(self) -> impl Future<Output = Result<B::Output<LockGuard>, LockError>> {
        self.acquire_guard(Origin::Task).map(B::convert_result)
    }

    /// Acquires the lock, blocking the thread.
    ///
    /// # Errors
    /// Any [`LockError`] but `Lost`.
    pub fn acquire_blocking(self) -> Result<B::Output<LockGuard>, LockError> {
        B::convert_result(block_on(self.acquire_guard(Origin::BlockedThread)))
    }

    /// Runs `body` under the lock. A body that ran to its end keeps its result.
    ///
    /// # Errors
    /// Any [`LockError`].
    ///
    /// # Cancel safety
    /// Dropping the future drops a running body, and then releases the lock in the background.
    pub fn run<F: IntoFuture>(
        self,
        body: F,
    ) -> impl Future<Output = Result<B::Output<F::Output>, LockError>> {
        self.into_execution().run_owned(body.into_future()).map(B::convert_result)
    }

    /// [`run`](Self::run) for a body that can fail, with both errors in one type.
    ///
    /// # Errors
    /// The body's error, or a [`LockError`] converted to it.
    ///
    /// # Cancel safety
    /// As for [`run`](Self::run).
    pub fn try_run<T, E: From<LockError>>(
        self,
        body: impl IntoFuture<Output = Result<T, E>>,
    ) -> impl Future<Output = Result<B::Output<T>, E>> {
        self.convert_markers::<OrBusy, RunAlways>().run(body).map(flatten_result::<B, T, E>)
    }

    /// Runs `body` under the lock, blocking the thread. If the lock is lost, the body continues.
    ///
    /// # Errors
    /// Any [`LockError`] but `Lost`.
    pub fn run_blocking<T>(self, body: impl FnOnce() -> T) -> Result<B::Output<T>, LockError> {
        let guard = block_on(self.acquire_guard(Origin::BlockedThread));
        B::convert_result(guard.and_then(|guard| guard.run_blocking(body)))
    }

    /// The blocking form of [`try_run`](Self::try_run).
    ///
    /// # Errors
    /// The body's error, or a [`LockError`] converted to it.
    pub fn try_run_blocking<T, E: From<LockError>>(
        self,
        body: impl FnOnce() -> Result<T, E>,
    ) -> Result<B::Output<T>, E> {
        flatten_result::<B, T, E>(self.convert_markers::<OrBusy, RunAlways>().run_blocking(body))
    }

    pub(crate) fn acquire_guard(
        self,
        origin: Origin,
    ) -> impl Future<Output = Result<LockGuard, LockError>> {
        self.start_call(origin).map_err(NoGuard::into_error)
    }
}

impl<B: WhenBusy> LockRequest<B, RunOnce> {
    /// Sets what identifies the call's input. A call with the same key and another fingerprint
    /// returns [`LockError::Mismatch`]. The order of a map does not matter, but that of a sequence
    /// does, so use a `BTreeSet` and not a `HashSet`.
    pub fn fingerprint(self, value: &(impl Serialize + ?Sized)) -> Self {
        let fingerprint = compute_fingerprint(value);
        self.edit_options(|options| options.edit_uncommon().fingerprint = Some(fingerprint))
    }

    /// Sets what happens if an earlier body started and never returned.
    pub fn on_unfinished(self, action: OnUnfinished) -> Self {
        self.edit_options(|options| options.edit_uncommon().on_unfinished = action)
    }

    /// Returns the stored value, or else runs `body` under the lock and stores its `Ok` value.
    ///
    /// # Errors
    /// The body's error, or a [`LockError`] converted to it.
    ///
    /// # Cancel safety
    /// Dropping the future while the body runs leaves the call unfinished; see
    /// [`on_unfinished`](Self::on_unfinished). At any other time it only leaves the queue.
    pub fn try_run<T: Serialize + DeserializeOwned, E: From<LockError>>(
        self,
        body: impl IntoFuture<Output = Result<T, E>>,
    ) -> impl Future<Output = Result<B::Output<T>, E>> {
        let body = Box::pin(body.into_future());
        async move {
            flatten_result::<B, T, E>(match self.into_execution().start_once().await {
                Ok(execution) => {
                    let slot = RecordingSlot::new(&body, None);
                    execution.run_boxed(body, slot).await
                }
                Err(reason) => reason.into_stored_value().map(Ok),
            })
        }
    }

    /// The blocking form of [`try_run`](Self::try_run).
    ///
    /// # Errors
    /// The body's error, or a [`LockError`] converted to it.
    pub fn try_run_blocking<T: Serialize + DeserializeOwned, E: From<LockError>>(
        self,
        body: impl FnOnce() -> Result<T, E>,
    ) -> Result<B::Output<T>, E> {
        flatten_result::<B, T, E>(match block_on(self.start_call(Origin::BlockedThread)) {
            Ok(guard) => BlockingScope::enter(guard).map(|scope| {
                let result = body();
                scope.record_result(&result);
                result
            }),
            Err(reason) => reason.into_stored_value().map(Ok),
        })
    }
}

impl<B: WhenBusy> IntoFuture for LockRequest<B> {
    type Output = Result<B::Output<LockGuard>, LockError>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.acquire())
    }
}

impl<B, R> fmt::Debug for LockRequest<B, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let keys = self.target.as_ref().map(|(_, key_set)| &key_set.keys);
        f.debug_struct("LockRequest").field("keys", &keys).field("options", &self.options).finish()
    }
}
