//! For users' tests: each error, an outage, a loss and request parameters, without a server.
//!
//! ```
//! use redislock_core::{LockError, redis_lock, testing};
//!
//! #[redis_lock("order")]
//! async fn pay(#[lock_param] order: u64) -> Result<(), LockError> { Ok(()) }
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), LockError> {
//! let client = testing::client();
//! let _other_holder = client.lock("order_7").await?;
//! assert_eq!(client.scope(pay(7)).await.unwrap_err().http_status(), 409);
//!
//! let _outage = testing::outage(&client)?;
//! assert_eq!(client.scope(pay(8)).await.unwrap_err().http_status(), 503);
//! # Ok(()) }
//! ```

use crate::client::LockClient;
use crate::config::Config;
use crate::driver::has_time_driver;
use crate::error::LockError;
pub use crate::http_request::Request;
use crate::key::Key;
use crate::protocol::{Action, Operation, Outcome};
use crate::time::{Clock, TokioClock};

/// A client on a `memory://` store of its own, with the default configuration.
///
/// Created in a tokio runtime, it follows that runtime's clock, so `start_paused` and `advance`
/// move its waits, leases and periods. tokio cannot advance a paused clock during a blocking call,
/// so the client follows real time while one waits.
///
/// # Panics
/// If the system cannot start a thread or generate a random number.
#[must_use]
pub fn client() -> LockClient {
    let clock = match tokio::runtime::Handle::try_current() {
        Ok(runtime) if has_time_driver() => Clock::Tokio(TokioClock::new(runtime).into()),
        _ => Clock::System,
    };
    LockClient::with_clock(Config::new("memory://"), clock).expect("the defaults are valid")
}

/// Makes a `memory://` store unreachable until the result is dropped.
///
/// # Errors
/// [`LockError::Config`] if the client is not on `memory://`.
pub fn outage(client: &LockClient) -> Result<Outage, LockError> {
    let is_supported = client.get_driver().get_backend().simulate_outage(true);
    is_supported.then(|| Outage(client.clone())).ok_or_else(create_backend_error)
}

/// An outage in progress; see [`outage`].
#[derive(Debug)]
#[must_use = "the outage ends when this is dropped"]
pub struct Outage(LockClient);

impl Drop for Outage {
    fn drop(&mut self) {
        self.0.get_driver().get_backend().simulate_outage(false);
    }
}

/// Makes the holders of `key` on a `memory://` store lose it at once. Returns whether there were any.
///
/// # Errors
/// [`LockError::Config`] if the client is not on `memory://`, or [`LockError::InvalidKey`].
pub fn lose(client: &LockClient, key: impl Into<Key>) -> Result<bool, LockError> {
    let key = key.into().resolve(&client.config().prefix, "the key")?;
    let (driver, backend) = (client.get_driver(), client.get_driver().get_backend());
    let evict = Operation::unowned(key, Action::Evict { token: None });
    let evict = [Operation { sent_at: driver.now(), ..evict }];
    let outcomes = backend.execute_in_memory(&evict);
    Ok(!matches!(
        outcomes.ok_or_else(create_backend_error)?[..],
        [Outcome::Absent | Outcome::Failed(_)]
    ))
}

/// The number of entries in a client's local tables, which is zero when it holds and awaits
/// nothing. It finds leaked guards.
#[must_use]
pub fn footprint(client: &LockClient) -> usize {
    client.get_driver().count_entries()
}

fn create_backend_error() -> LockError {
    LockError::config("faults can be simulated only with url = \"memory://\"")
}

/// A [`LockError::Busy`] with the default text.
#[must_use]
pub fn busy(key: &str) -> LockError {
    LockError::Busy { key: key.to_owned(), message: Config::default().default_error }
}

/// A [`LockError::Unavailable`].
#[must_use]
pub fn unavailable(reason: &str) -> LockError {
    LockError::unavailable(reason)
}

/// A [`LockError::InvalidKey`] caused by input.
#[must_use]
pub fn invalid_key(reason: &str) -> LockError {
    LockError::bad_input(reason)
}

/// A [`LockError::Config`].
#[must_use]
pub fn config(reason: &str) -> LockError {
    LockError::config(reason)
}

/// A [`LockError::Lost`].
#[must_use]
pub fn lost(key: &str) -> LockError {
    LockError::Lost { key: key.to_owned() }
}

/// A [`LockError::Unfinished`].
#[must_use]
pub fn unfinished(key: &str, reason: &str) -> LockError {
    LockError::unfinished(key, reason)
}

/// A [`LockError::Mismatch`].
#[must_use]
pub fn mismatch(key: &str) -> LockError {
    LockError::Mismatch { key: key.to_owned() }
}
