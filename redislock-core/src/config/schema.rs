//! The configuration types, their defaults and their limits.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use super::credentials::CredentialsProvider;
use super::redact::redact_url;
use crate::LockError;
use crate::key::RESERVED_MARKER;
use crate::time::ms;

const MAX_DURATION: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
const MAX_PREFIX_BYTES: usize = 256;
/// Redis's default `proto-max-bulk-len`.
const MAX_RESULT_BYTES: usize = 512 * 1024 * 1024;

/// The configuration of a [`LockClient`](crate::LockClient).
///
/// Start from [`Config::new`] or [`Config::from_env`], or deserialize it. Names may be in
/// snake, kebab or camel case, and a duration is milliseconds or text such as `"90s"`.
///
/// ```
/// let mut config = redislock_core::Config::new("redis://127.0.0.1:6379");
/// config.live_time = std::time::Duration::from_secs(30);
/// ```
#[derive(Clone, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The Redis URL. It has no default, since with `localhost` each host would use its own Redis.
    pub url: String,
    /// The prefix of every key. Default: `REDIS_LOCK_`.
    pub prefix: String,
    /// How long a `blocked` call waits. Default: 500 ms.
    pub timeout: Duration,
    /// The lease. Default: 90 s.
    pub live_time: Duration,
    /// The message of [`LockError::Busy`].
    pub default_error: String,
    /// The timeout for a reply from Redis. Default: 2 s.
    pub command_timeout: Duration,
    /// How many replicas confirm each grant and renewal.
    pub replicas: Replicas,
    /// Accepts a server that may evict a held lock. Default: off.
    pub allow_eviction: bool,
    /// Stores locks in another library's format, to share keys with it. Default: none.
    pub interop: Option<Interop>,
    /// How long acquires are delayed after a server restart. Default: `Auto`.
    pub restart_grace: RestartGrace,
    /// The largest serialized value that `once` stores, in bytes. Default: 64 KiB.
    pub max_result_size: usize,
    /// Overrides the URL's username.
    pub username: Option<String>,
    /// Overrides the URL's password.
    pub password: Option<String>,
    /// A file with the password, read for each new connection. Overrides `password`.
    pub password_file: Option<PathBuf>,
    /// Called for each new connection. Overrides every other password.
    pub credentials: Option<CredentialsProvider>,
    /// The username for Sentinels.
    pub sentinel_username: Option<String>,
    /// The password for Sentinels.
    pub sentinel_password: Option<String>,
    /// Certificates for `rediss` URLs.
    pub tls: Tls,
}

/// How many replicas must confirm a grant or a renewal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Replicas {
    /// One, whenever one is online. On Sentinel and Cluster, each that could be promoted.
    #[default]
    Auto,
    /// This many, even if fewer are online. Zero disables confirmation.
    Exactly(u32),
}

impl From<u32> for Replicas {
    fn from(count: u32) -> Self {
        Self::Exactly(count)
    }
}

/// Another library's stored format. It supports only exclusive locks, with no queue or handoff.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interop {
    /// A string with a TTL, as the Spring starter and Redlock clients store.
    Setnx,
    /// The hash and the unlock message of Redisson's `RLock`.
    Redisson,
}

/// How long acquires are delayed after a server restart, while holders restore their locks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RestartGrace {
    /// 2 s (4 s on a cluster), if this client saw the restart or the server has just loaded data
    /// from disk.
    #[default]
    Auto,
    /// No acquire succeeds until the server's uptime reaches this duration.
    MinUptime(Duration),
}

impl From<Duration> for RestartGrace {
    fn from(uptime: Duration) -> Self {
        Self::MinUptime(uptime)
    }
}

/// PEM files, read for each new connection.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tls {
    /// The certificate authorities to trust instead of the system's.
    pub ca_file: Option<PathBuf>,
    /// The client's certificate; needs `key_file`.
    pub cert_file: Option<PathBuf>,
    /// The client's private key; needs `cert_file`.
    pub key_file: Option<PathBuf>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            url: String::new(),
            prefix: "REDIS_LOCK_".into(),
            timeout: ms(500),
            live_time: Duration::from_secs(90),
            default_error: "The lock has been occupied.".into(),
            command_timeout: Duration::from_secs(2),
            replicas: Replicas::Auto,
            allow_eviction: false,
            interop: None,
            restart_grace: RestartGrace::Auto,
            max_result_size: 64 * 1024,
            username: None,
            password: None,
            password_file: None,
            credentials: None,
            sentinel_username: None,
            sentinel_password: None,
            tls: Tls::default(),
        }
    }
}

impl Config {
    /// Creates the default configuration for `url`. [`LockClient::new`](crate::LockClient::new)
    /// validates it.
    #[must_use]
    pub fn new(url: impl Into<String>) -> Self {
        Self { url: url.into(), ..Self::default() }
    }

    pub(crate) fn get_redacted_url(&self) -> String {
        redact_url(&self.url)
    }

    pub(crate) fn validate(&self) -> Result<(), LockError> {
        validate_duration("live_time", self.live_time)?;
        validate_duration("command_timeout", self.command_timeout)?;
        if let RestartGrace::MinUptime(uptime) = self.restart_grace
            && uptime > MAX_DURATION
        {
            return Err(LockError::config(format!(
                "restart_grace = {uptime:?}: use at most 10 years"
            )));
        }
        if !(1..=MAX_RESULT_BYTES).contains(&self.max_result_size) {
            return Err(LockError::config(format!(
                "max_result_size = {}: use 1 byte to 512 MiB",
                self.max_result_size
            )));
        }
        if self.prefix.len() > MAX_PREFIX_BYTES || self.prefix.contains(RESERVED_MARKER) {
            return Err(LockError::config(format!(
                "prefix = {:?}: use at most {MAX_PREFIX_BYTES} bytes, without {RESERVED_MARKER:?}",
                self.prefix
            )));
        }
        if self.tls.cert_file.is_some() != self.tls.key_file.is_some() {
            return Err(LockError::config("set both tls.cert_file and tls.key_file, or neither"));
        }
        Ok(())
    }
}

/// Refuses a `duration` that is too short for a round trip, or too long for Redis to store.
pub(crate) fn validate_duration(name: &str, duration: Duration) -> Result<(), LockError> {
    if (ms(10)..=MAX_DURATION).contains(&duration) {
        return Ok(());
    }
    Err(LockError::config(format!("{name} = {duration:?}: use 10 ms to 10 years")))
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mask_secret = |secret: &Option<String>| secret.as_ref().map(|_| "***");
        f.debug_struct("Config")
            .field("url", &self.get_redacted_url())
            .field("prefix", &self.prefix)
            .field("timeout", &self.timeout)
            .field("live_time", &self.live_time)
            .field("default_error", &self.default_error)
            .field("command_timeout", &self.command_timeout)
            .field("replicas", &self.replicas)
            .field("allow_eviction", &self.allow_eviction)
            .field("interop", &self.interop)
            .field("restart_grace", &self.restart_grace)
            .field("max_result_size", &self.max_result_size)
            .field("username", &self.username)
            .field("password", &mask_secret(&self.password))
            .field("password_file", &self.password_file)
            .field("credentials", &self.credentials)
            .field("sentinel_username", &self.sentinel_username)
            .field("sentinel_password", &mask_secret(&self.sentinel_password))
            .field("tls", &self.tls)
            .finish()
    }
}
