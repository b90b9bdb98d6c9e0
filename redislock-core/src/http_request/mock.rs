//! A request that a test builds without a web framework.

use std::borrow::Cow;

use super::context::{Form, RequestContext, RequestHead};
use crate::LockError;

/// A mock HTTP request, for calling a `#[lock_request]` function without a web framework.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), redislock_core::LockError> {
/// # let client = redislock_core::testing::client();
/// # async fn pay() -> Result<(), redislock_core::LockError> { Ok(()) }
/// let request = redislock_core::testing::Request::new().header("idempotency-key", "a1");
/// client.scope(request.scope(pay())).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Request {
    query: String,
    headers: Vec<(String, String)>,
    segments: Vec<(String, String)>,
}

impl Request {
    /// Creates a request with no parameter, header or route segment.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a query parameter.
    pub fn param(mut self, name: &str, value: &str) -> Self {
        form_urlencoded::Serializer::for_suffix(&mut self.query, 0).append_pair(name, value);
        self
    }

    /// Adds a header.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Adds a route segment.
    pub fn path(mut self, name: &str, value: &str) -> Self {
        self.segments.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Runs `handler` with this as the current request.
    ///
    /// # Cancel safety
    /// That of `handler`.
    pub fn scope<F: Future>(self, handler: F) -> impl Future<Output = F::Output> {
        self.into_context().scope(handler)
    }

    /// The equivalent of [`scope`](Self::scope) for synchronous functions.
    pub fn scope_blocking<T>(self, handler: impl FnOnce() -> T) -> T {
        self.into_context().scope_blocking(handler)
    }

    fn into_context(self) -> RequestContext {
        RequestContext { head: Box::new(self), form: Form::Absent }
    }
}

impl RequestHead for Request {
    fn get_query(&self) -> &str {
        &self.query
    }

    fn get_header_values(&self, name: &str) -> Vec<&[u8]> {
        let headers = self.headers.iter().filter(|(key, _)| key.eq_ignore_ascii_case(name));
        headers.map(|(_, value)| value.as_bytes()).collect()
    }

    fn get_segment_values(&self, name: &str) -> Result<Vec<Cow<'_, str>>, LockError> {
        let segments = self.segments.iter().filter(|(key, _)| key == name);
        Ok(segments.map(|(_, value)| value.into()).collect())
    }
}
