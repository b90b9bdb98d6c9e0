//! The client, and the default one that the attribute uses.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::backend::{self, Environment};
use crate::background::{self, ProcessLocal};
use crate::config::{Config, Location};
use crate::driver::Driver;
use crate::error::LockError;
use crate::protocol::ClientIdentity;
use crate::time::Clock;

static DEFAULT: ProcessLocal<LockClient> = ProcessLocal::new();

tokio::task_local! {
    static SCOPED: LockClient;
}

/// Acquires locks on one Redis deployment.
///
/// Clones share their connections and their wait queues, so create one and clone it. It needs no
/// runtime and connects on first use. Dropping the last clone waits briefly for pending releases.
///
/// ```
/// use redislock_core::{LockClient, LockError};
///
/// let client = LockClient::open("memory://")?; // or redis://127.0.0.1:6379
/// let receipt = client.lock("order_7").run_blocking(|| "paid")?;
/// # Ok::<(), LockError>(())
/// ```
#[derive(Clone)]
pub struct LockClient(Arc<Inner>);

struct Inner {
    config: Config,
    driver: Arc<Driver>,
    is_quorum: bool,
}

impl LockClient {
    /// Validates the configuration without using the network.
    ///
    /// # Errors
    /// [`LockError::Config`] names the setting that is wrong.
    pub fn new(config: Config) -> Result<Self, LockError> {
        Self::with_clock(config, Clock::System)
    }

    /// A client for `url`, with the default for every other setting.
    ///
    /// # Errors
    /// [`LockError::Config`] if the URL is invalid.
    pub fn open(url: impl Into<String>) -> Result<Self, LockError> {
        Self::new(Config::new(url))
    }

    pub(crate) fn with_clock(config: Config, clock: Clock) -> Result<Self, LockError> {
        config.validate()?;
        let (location, connector) = config.parse_url()?;
        let is_quorum = matches!(location, Location::Quorum(_));
        let identity = ClientIdentity::new(&config.prefix).map_err(|error| {
            LockError::unavailable(format!("cannot generate a random client id: {error}"))
        })?;
        let runtime = background::get_runtime()?;
        let driver = Driver::start(&config, clock.clone(), |listener| {
            let environment =
                Environment::new(&config, identity, connector, listener, clock, runtime);
            backend::build(location, environment)
        })?;
        Ok(Self(Arc::new(Inner { config, driver, is_quorum })))
    }

    /// The configuration that it was created with.
    #[must_use]
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    /// Makes this the default client within `future`, so that parallel tests need not share one.
    /// Tasks that it spawns are outside it.
    ///
    /// # Cancel safety
    /// That of `future`.
    pub fn scope<F: Future>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        SCOPED.scope(self.clone(), future)
    }

    /// The form of [`scope`](Self::scope) for synchronous functions.
    pub fn scope_blocking<T>(&self, body: impl FnOnce() -> T) -> T {
        SCOPED.sync_scope(self.clone(), body)
    }

    /// Rejects new calls and waiters with [`LockError::Unavailable`], and waits up to `grace` for
    /// running bodies, whose locks it keeps renewing. A running body may still acquire further
    /// locks. Then it drops [`singleton`](Self::singleton) bodies and flushes pending releases.
    ///
    /// Returns the number of locks that are still held.
    ///
    /// # Cancel safety
    /// The shutdown begins at the first poll and is not undone. Dropping the future stops only the
    /// wait, and a later call waits again.
    pub async fn shutdown(&self, grace: Duration) -> usize {
        self.0.driver.shut_down(grace).await
    }

    /// The blocking form of [`shutdown`](Self::shutdown).
    #[expect(clippy::must_use_candidate, reason = "it is called for its effect")]
    pub fn shutdown_blocking(&self, grace: Duration) -> usize {
        let _blocked = self.0.driver.get_clock().register_blocked_thread();
        futures_lite::future::block_on(self.shutdown(grace))
    }

    pub(crate) fn get_driver(&self) -> &Arc<Driver> {
        &self.0.driver
    }

    pub(crate) fn is_quorum(&self) -> bool {
        self.0.is_quorum
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.driver.close_client();
    }
}

impl fmt::Debug for LockClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LockClient").field(&self.0.config).finish()
    }
}

/// Sets the client that `#[redis_lock]` uses. Call it before any locked function runs.
///
/// # Errors
/// [`LockError::Config`] if a default exists already: replacing it could split one lock over two
/// servers.
pub fn set_default(client: LockClient) -> Result<(), LockError> {
    let mut unused = Some(client.clone());
    DEFAULT.get_or_init(|| unused.take().unwrap_or(client));
    unused.map_or(Ok(()), |_| {
        Err(LockError::config(
            "a default client exists already; call set_default once, before any locked function",
        ))
    })
}

/// The client that `#[redis_lock]` would use here: that of [`LockClient::scope`], else that of
/// [`set_default`], else one made from [`Config::from_env`].
///
/// # Errors
/// [`LockError::Config`] if the environment variables are invalid or have no URL.
pub fn default_client() -> Result<LockClient, LockError> {
    with_default(LockClient::clone)
}

/// Returns the client of the enclosing [`LockClient::scope`].
#[cfg(any(feature = "axum", feature = "actix-web"))]
pub(crate) fn get_scoped_client() -> Option<LockClient> {
    SCOPED.try_with(LockClient::clone).ok()
}

pub(crate) fn with_default<T>(task: impl FnOnce(&LockClient) -> T) -> Result<T, LockError> {
    if let Ok(scoped) = SCOPED.try_with(LockClient::clone) {
        return Ok(task(&scoped));
    }
    // A forked child keeps its parent's configuration, so that both lock on the same server.
    let get_config =
        || DEFAULT.get_latest().map_or_else(Config::from_env, |it| Ok(it.config().clone()));
    DEFAULT.get_or_try_init(|| LockClient::new(get_config()?)).map(task)
}
