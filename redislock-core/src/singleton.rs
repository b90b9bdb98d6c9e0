//! One active process: a body that runs in only one process at a time, with standbys.

use std::fmt::Display;
use std::time::Duration;

use futures_lite::future::{self, block_on};
use futures_util::TryFutureExt;

use crate::client::LockClient;
use crate::driver::Origin;
use crate::error::LockError;
use crate::guard::LockGuard;
use crate::key::Key;
use crate::telemetry::{self, IncidentKind};
use crate::time::ms;

const DEFAULT_LEASE: Duration = Duration::from_secs(5);
/// A standby starts a new wait after this, so that an outage is logged while it lasts.
const STANDBY_TIMEOUT: Duration = Duration::from_secs(5);
const MIN_BACKOFF: Duration = ms(100);
const MAX_BACKOFF: Duration = Duration::from_secs(5);

/// A body that only one process runs at a time; see [`LockClient::singleton`].
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), redislock_core::LockError> {
/// # let client = redislock_core::testing::client();
/// # async fn consume() -> std::io::Result<()> { Ok(()) }
/// // If the active process crashes, a standby starts when its 10 s lease expires.
/// let singleton = client.singleton("consumer").live_time(std::time::Duration::from_secs(10));
/// singleton.run(consume).await?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "a singleton does nothing until it is run"]
pub struct Singleton {
    client: LockClient,
    key: Key,
    label: Option<String>,
    lease: Duration,
    backoff: Duration,
}

impl LockClient {
    /// Starts a request to be the one active process for `key`, such as the consumer of a queue.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), redislock_core::LockError> {
    /// # let client = redislock_core::testing::client();
    /// # async fn consume() -> std::io::Result<u32> { Ok(3) }
    /// let message_count = client.singleton("consumer").label("web-2:8080").run(consume).await?;
    /// # assert_eq!(message_count, 3);
    /// # Ok(()) }
    /// ```
    pub fn singleton(&self, key: impl Into<Key>) -> Singleton {
        let (client, key) = (self.clone(), key.into());
        Singleton { client, key, label: None, lease: DEFAULT_LEASE, backoff: MIN_BACKOFF }
    }
}

impl Singleton {
    /// Sets the text that `inspect` shows for the active process, such as its address.
    pub fn label(mut self, label: impl Display) -> Self {
        self.label = Some(label.to_string());
        self
    }

    /// Sets the lease: how long a standby waits after the active process has crashed. Default: 5 s.
    pub fn live_time(mut self, lease: Duration) -> Self {
        self.lease = lease;
        self
    }

    /// Waits without limit for the lock, also through outages, and runs `body`. After an `Err` or a
    /// lost lock it logs the cause, releases, backs off and competes again.
    ///
    /// On [`LockClient::shutdown`] the body may finish within the grace period, and is then dropped.
    /// [`Held::stopping`](crate::Held::stopping) tells it when to finish.
    ///
    /// # Errors
    /// [`LockError::Unavailable`] after a shutdown, [`LockError::Config`] or
    /// [`LockError::InvalidKey`].
    ///
    /// # Cancel safety
    /// Dropping the future drops a running body, and releases the lock or leaves its queue.
    pub async fn run<T, E: Display, F: Future<Output = Result<T, E>>>(
        mut self,
        mut body: impl FnMut() -> F,
    ) -> Result<T, LockError> {
        let driver = self.client.get_driver().clone();
        loop {
            let guard = self.wait_for_lock(Origin::Task).await?;
            let (started_at, key) = (driver.now(), guard.key().to_owned());
            let registration = driver.get_signals().register_singleton();
            let grace_expiry = async {
                driver.get_signals().grace_expired.wait_until_raised().await;
                Err("the grace period of the shutdown expired".to_owned())
            };
            let running = async { body().map_err(|error| error.to_string()).await };
            let cause = match guard.run(future::or(running, grace_expiry)).await {
                Ok(Ok(value)) => return Ok(value),
                Ok(Err(cause)) => cause,
                Err(error) => error.to_string(),
            };
            drop(registration);
            self.handle_failure(&key, &cause, driver.now() - started_at).await;
        }
    }

    /// The blocking form of [`run`](Self::run). The body cannot be cancelled, so it should check
    /// [`Held::is_held`](crate::Held::is_held) and [`Held::is_stopping`](crate::Held::is_stopping).
    ///
    /// # Errors
    /// As for [`run`](Self::run).
    pub fn run_blocking<T, E: Display>(
        mut self,
        mut body: impl FnMut() -> Result<T, E>,
    ) -> Result<T, LockError> {
        let driver = self.client.get_driver().clone();
        loop {
            let guard = block_on(self.wait_for_lock(Origin::BlockedThread))?;
            let (started_at, key) = (driver.now(), guard.key().to_owned());
            let cause = match guard.run_blocking(&mut body) {
                Ok(Ok(value)) => return Ok(value),
                Ok(Err(error)) => error.to_string(),
                Err(error) => error.to_string(),
            };
            let _blocked = driver.get_clock().register_blocked_thread();
            block_on(self.handle_failure(&key, &cause, driver.now() - started_at));
        }
    }

    async fn wait_for_lock(&self, origin: Origin) -> Result<LockGuard, LockError> {
        while !self.is_stopping() {
            let mut request =
                self.client.lock(&self.key).live_time(self.lease).wait(STANDBY_TIMEOUT);
            if let Some(label) = &self.label {
                request = request.label(label);
            }
            match request.mark_standby().acquire_guard(origin).await {
                Err(LockError::Busy { .. }) => self.sleep_unless_stopping(ms(1)).await,
                // The call has logged the error.
                Err(LockError::Unavailable { .. }) => self.sleep_unless_stopping(MIN_BACKOFF).await,
                result => return result,
            }
        }
        Err(LockError::unavailable("the client is shutting down"))
    }

    async fn handle_failure(&mut self, key: &str, cause: &str, run_time: Duration) {
        if self.is_stopping() {
            return;
        }
        telemetry::report_incident(IncidentKind::SingletonFailed, &self.key.name, key, &cause);
        if run_time > MAX_BACKOFF {
            self.backoff = MIN_BACKOFF;
        }
        self.sleep_unless_stopping(self.backoff).await;
        self.backoff = (self.backoff * 2).min(MAX_BACKOFF);
    }

    async fn sleep_unless_stopping(&self, duration: Duration) {
        let driver = self.client.get_driver();
        let stopping = driver.get_signals().shutdown_started.wait_until_raised();
        future::or(stopping, driver.sleep_until(driver.now() + duration)).await;
    }

    fn is_stopping(&self) -> bool {
        self.client.get_driver().get_signals().shutdown_started.is_raised()
    }
}
