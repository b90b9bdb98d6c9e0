//! Redis distributed locks, by annotation.
//!
//! ```no_run
//! use redislock_core::{LockError, redis_lock};
//!
//! #[redis_lock("order", blocked, timeout = "2s")]
//! async fn pay(#[lock_param] order: u64, cents: u64) -> Result<(), LockError> {
//!     // No other process runs this for the same order until it returns.
//!     Ok(())
//! }
//! ```
//!
//! Set `REDIS_LOCK_URL`, or give a [`LockClient`] to [`set_default`]. [`macro@redis_lock`] lists the
//! options, and [`LockClient::lock`] takes the same locks without the attribute.
//!
//! # Features
//!
//! | feature | adds |
//! |---|---|
//! | `cluster`, `sentinel` | nothing: Cluster and Sentinel are always available |
//! | `tls` | `rediss` URLs, on rustls |
//! | `axum`, `actix-web` | the layer for `#[lock_request]`, and [`LockError`] as a response |
//! | `tonic` | [`LockError`] as a `Status` |
//! | `metrics` | figures through the `metrics` facade |

#![warn(missing_docs)]

mod acquire;
mod backend;
mod background;
mod check;
mod client;
mod config;
mod connection;
mod driver;
mod error;
mod execution;
mod guard;
mod http_request;
mod inspect;
mod key;
mod lock_info;
mod multi_key;
mod once;
mod options;
mod protocol;
mod reentry;
mod request;
mod run;
mod scope;
#[cfg(test)]
mod simulation;
mod singleton;
mod state;
mod telemetry;
pub mod testing;
mod time;
#[cfg(any(feature = "axum", feature = "actix-web"))]
mod web;
mod when_busy;

#[doc(hidden)]
#[path = "macro_support/mod.rs"]
pub mod __private;

pub use redislock_macros::{RedisLockable, lock_request, redis_lock};

pub use crate::check::{CheckReport, Protection, ProtectionReport, ServerReport};
pub use crate::client::{LockClient, default_client, set_default};
pub use crate::config::{
    Config, Credentials, CredentialsProvider, Interop, Replicas, RestartGrace, Tls, parse_duration,
    parse_live_time,
};
pub use crate::error::LockError;
pub use crate::guard::LockGuard;
pub use crate::key::{Key, RedisLockable};
pub use crate::lock_info::{Holder, HolderKind, LockInfo, WaitingClient};
pub use crate::options::{OnLost, OnUnfinished, Release};
pub use crate::request::{LockRequest, RunAlways, RunOnce};
pub use crate::scope::{Held, current};
pub use crate::singleton::Singleton;
#[cfg(feature = "actix-web")]
pub use crate::web::actix_web;
#[cfg(feature = "axum")]
pub use crate::web::axum;
pub use crate::when_busy::{OrBusy, OrNone, WhenBusy};
