//! axum: the layer for locked handlers, and [`LockError`] as a response.

use std::borrow::Cow;
use std::task::{Context, Poll};

use axum::body::Body;
use axum::extract::rejection::RawPathParamsRejection;
use axum::extract::{FromRequestParts, MatchedPath, RawPathParams, Request};
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use futures_util::future::BoxFuture;
use tokio::runtime::Handle;
use tower_layer::Layer;
use tower_service::Service;

use super::detach::{DetachOnDrop, DetachedHandler};
use super::form::{DEFAULT_FORM_LIMIT, buffer_form, is_compressed, is_form};
use crate::LockError;
use crate::http_request::{Form, RequestContext, RequestHead};

/// Lets `#[lock_request]` read the current request. The handler still receives the whole body.
///
/// # Cancel safety
/// Once a request has entered a locked body, a disconnect or an outer timeout does not cancel it:
/// the handler completes in a new task, without the task-locals of outer middleware. A request
/// that has not entered one is cancelled, and leaves the lock's queue.
///
/// # Examples
///
/// ```
/// use axum::{Router, routing::post};
/// use redislock_core::axum::LockRequestLayer;
///
/// let app: Router = Router::new().route("/orders", post(async || ())).layer(LockRequestLayer::new());
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct LockRequestLayer {
    form_limit: usize,
}

impl LockRequestLayer {
    /// Creates a layer that buffers urlencoded forms of up to 2 MiB, and no other body.
    pub fn new() -> Self {
        Self { form_limit: DEFAULT_FORM_LIMIT }
    }

    /// Sets the size in bytes above which a form is refused with 413.
    pub fn form_limit(self, bytes: usize) -> Self {
        Self { form_limit: bytes }
    }
}

impl Default for LockRequestLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl<S> Layer<S> for LockRequestLayer {
    type Service = LockRequestService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        LockRequestService { inner, form_limit: self.form_limit }
    }
}

/// The service that [`LockRequestLayer`] creates.
#[derive(Clone, Debug)]
pub struct LockRequestService<S> {
    inner: S,
    form_limit: usize,
}

impl<S> Service<Request> for LockRequestService<S>
where
    S: Service<Request, Response: IntoResponse, Future: Send> + Clone + Send + 'static,
{
    type Response = Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Response, S::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        // `poll_ready` applies to this instance and not to its clone, so this one takes the request.
        let replacement = self.inner.clone();
        let mut inner = std::mem::replace(&mut self.inner, replacement);
        let form_limit = self.form_limit;
        Box::pin(async move {
            let (mut parts, mut body) = request.into_parts();
            let head = Box::new(AxumHead {
                segments: RawPathParams::from_request_parts(&mut parts, &()).await,
                is_routed: parts.extensions.get::<MatchedPath>().is_some(),
                uri: parts.uri.clone(),
                headers: parts.headers.clone(),
            });
            let mut form = Form::Absent;
            if is_form(&*head) {
                let buffer = match buffer_form(&*head, body.into_data_stream(), form_limit).await {
                    Ok(buffer) => buffer,
                    Err(rejection) => {
                        return Ok(build_response(rejection.status, rejection.message));
                    }
                };
                body = Body::from(buffer.clone());
                // axum's `Form` ignores the charset of the content type.
                form = if is_compressed(&*head) { Form::Undecodable } else { Form::Utf8(buffer) };
            }
            let handler = RequestContext { head, form }.scope(async move {
                inner.call(Request::from_parts(parts, body)).await.map(IntoResponse::into_response)
            });
            DetachOnDrop::new(handler, spawn_handler).await
        })
    }
}

fn spawn_handler<F: Future + Send + 'static>(handler: DetachedHandler<F>) {
    if let Ok(runtime) = Handle::try_current() {
        runtime.spawn(handler.run_to_completion());
    }
}

struct AxumHead {
    uri: Uri,
    headers: HeaderMap,
    segments: Result<RawPathParams, RawPathParamsRejection>,
    /// False around a router, a nested service or a fallback, which can capture more segments.
    is_routed: bool,
}

impl RequestHead for AxumHead {
    fn get_query(&self) -> &str {
        self.uri.query().unwrap_or_default()
    }

    fn get_header_values(&self, name: &str) -> Vec<&[u8]> {
        self.headers.get_all(name).iter().map(HeaderValue::as_bytes).collect()
    }

    fn get_segment_values(&self, name: &str) -> Result<Vec<Cow<'_, str>>, LockError> {
        if let Err(RawPathParamsRejection::InvalidUtf8InPathParam(error)) = &self.segments {
            return Err(LockError::bad_input(error.body_text()));
        }
        let segments = self.segments.iter().flatten().filter(|(key, _)| *key == name);
        let values: Vec<_> = segments.map(|(_, value)| value.into()).collect();
        if values.is_empty() && !self.is_routed {
            return Err(LockError::bad_program(format!(
                "the route segment {name:?} is unknown before routing; add LockRequestLayer with \
                 Router::layer to the router that has the route"
            )));
        }
        Ok(values)
    }
}

/// The status of [`LockError::http_status`] with the text of [`LockError::public_message`].
impl IntoResponse for LockError {
    fn into_response(self) -> Response {
        build_response(self.http_status(), self.public_message().to_owned())
    }
}

fn build_response(status: u16, message: String) -> Response {
    (StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), message)
        .into_response()
}
