//! Credentials that the application supplies for each new connection.

use std::error::Error;
use std::fmt;
use std::sync::Arc;

use futures_util::future::BoxFuture;

type FetchResult = Result<Credentials, Box<dyn Error + Send + Sync>>;

/// A password, and optionally its user.
#[derive(Clone)]
pub struct Credentials {
    pub(crate) username: Option<String>,
    pub(crate) password: String,
}

impl Credentials {
    /// Creates the credentials of an ACL user.
    pub fn new(username: impl Into<String>, password: impl Into<String>) -> Self {
        Self { username: Some(username.into()), password: password.into() }
    }

    /// Creates a password for the user that [`Config::username`](crate::Config::username) or the URL names.
    pub fn password(password: impl Into<String>) -> Self {
        Self { username: None, password: password.into() }
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("username", &self.username).finish_non_exhaustive()
    }
}

/// Fetches [`Credentials`] for each new connection, such as a cloud's short-lived tokens.
///
/// It runs on a thread and tokio runtime of its own, at most twice a second. While it is slow or
/// failing, new connections use its last result.
///
/// ```
/// use redislock_core::{Config, Credentials, CredentialsProvider};
/// # async fn fetch_token() -> std::io::Result<String> { Ok(String::new()) }
///
/// let mut config = Config::default();
/// config.credentials = Some(CredentialsProvider::new(|| async {
///     Ok(Credentials::new("payments", fetch_token().await?))
/// }));
/// ```
#[derive(Clone)]
pub struct CredentialsProvider(Arc<dyn Fn() -> BoxFuture<'static, FetchResult> + Send + Sync>);

impl CredentialsProvider {
    /// Wraps an async function.
    pub fn new<F>(fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Credentials, Box<dyn Error + Send + Sync>>> + Send + 'static,
    {
        Self(Arc::new(move || Box::pin(fetch())))
    }

    pub(crate) async fn fetch(&self) -> FetchResult {
        self.0().await
    }
}

impl PartialEq for CredentialsProvider {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for CredentialsProvider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CredentialsProvider")
    }
}
