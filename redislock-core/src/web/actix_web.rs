//! actix-web: the middleware for locked handlers, and [`LockError`] as a response.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::HashMap;
use std::future::{Ready, ready};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use actix_web::body::EitherBody;
use actix_web::dev::{
    Path, ResourceDef, Service, ServiceRequest, ServiceResponse, Transform, Url, forward_ready,
};
use actix_web::http::header::{ContentType, HeaderMap, HeaderValue};
use actix_web::http::{StatusCode, Uri};
use actix_web::{Error, HttpMessage, HttpResponse, ResponseError};
use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use percent_encoding::percent_decode_str;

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
/// let app = actix_web::App::new().wrap(redislock_core::actix_web::LockRequestLayer::new());
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct LockRequestLayer {
    form_limit: usize,
}

impl LockRequestLayer {
    /// Creates a middleware that buffers urlencoded forms of up to 2 MiB, and no other body.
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

impl<S, B> Transform<S, ServiceRequest> for LockRequestLayer
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
{
    type Response = ServiceResponse<EitherBody<B>>;
    type Error = Error;
    type Transform = LockRequestService<S>;
    type InitError = ();
    type Future = Ready<Result<Self::Transform, ()>>;

    fn new_transform(&self, inner: S) -> Self::Future {
        ready(Ok(LockRequestService { inner: Rc::new(inner), form_limit: self.form_limit }))
    }
}

/// The service that [`LockRequestLayer`] creates.
#[derive(Debug)]
pub struct LockRequestService<S> {
    inner: Rc<S>,
    form_limit: usize,
}

impl<S, B> Service<ServiceRequest> for LockRequestService<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
{
    type Response = ServiceResponse<EitherBody<B>>;
    type Error = Error;
    type Future = LocalBoxFuture<'static, Result<Self::Response, Error>>;

    forward_ready!(inner);

    fn call(&self, mut request: ServiceRequest) -> Self::Future {
        let (inner, form_limit) = (self.inner.clone(), self.form_limit);
        Box::pin(async move {
            let head = Box::new(ActixHead::new(&request));
            let mut form = Form::Absent;
            if is_form(&*head) {
                let buffer = match buffer_form(&*head, request.take_payload(), form_limit).await {
                    Ok(buffer) => buffer,
                    Err(rejection) => {
                        let response = build_response(rejection.status, rejection.message);
                        return Ok(request.into_response(response).map_into_right_body());
                    }
                };
                request.set_payload(buffer.clone().into());
                form = classify_form(&request, &head, buffer);
            }
            let handler =
                RequestContext { head, form }.scope(async move { inner.call(request).await });
            DetachOnDrop::new(handler, spawn_handler).await.map(ServiceResponse::map_into_left_body)
        })
    }
}

/// actix-web's `Form` decodes the body in the charset of the content type.
fn classify_form(request: &ServiceRequest, head: &ActixHead, buffer: Bytes) -> Form {
    match request.encoding() {
        _ if is_compressed(head) => Form::Undecodable,
        Ok(encoding) if encoding.name() == "UTF-8" => Form::Utf8(buffer),
        Ok(encoding) if encoding.is_single_byte() => Form::AsciiCompatible(buffer),
        Ok(encoding) if encoding.is_ascii_compatible() && buffer.is_ascii() => {
            Form::AsciiCompatible(buffer)
        }
        _ => Form::Undecodable,
    }
}

fn spawn_handler<F: Future + 'static>(handler: DetachedHandler<F>) {
    // Outside an actix runtime `spawn` panics, and it has no fallible form. This runs in a
    // destructor, so the handler is cancelled instead.
    let _ = catch_unwind(AssertUnwindSafe(|| actix_web::rt::spawn(handler.run_to_completion())));
}

struct ActixHead {
    uri: Uri,
    headers: HeaderMap,
    /// The segments that the router captured before it called this middleware.
    match_info: Path<Url>,
    routing: Routing,
}

enum Routing {
    /// The middleware wraps a resource, so `match_info` has every segment.
    Complete,
    /// The middleware wraps an app or a scope. It cannot observe the rest of the routing, since the
    /// router requires the only reference to the request.
    Pending {
        /// The first route pattern that matches the decoded path. actix-web ignores guards here.
        pattern: Option<String>,
    },
}

impl ActixHead {
    fn new(request: &ServiceRequest) -> Self {
        let match_info = request.match_info().clone();
        let routing = match match_info.unprocessed() {
            "" => Routing::Complete,
            _ => Routing::Pending {
                pattern: request.resource_map().match_pattern(match_info.as_str()),
            },
        };
        Self { uri: request.uri().clone(), headers: request.headers().clone(), match_info, routing }
    }
}

impl RequestHead for ActixHead {
    fn get_query(&self) -> &str {
        self.uri.query().unwrap_or_default()
    }

    fn get_header_values(&self, name: &str) -> Vec<&[u8]> {
        self.headers.get_all(name).map(HeaderValue::as_bytes).collect()
    }

    fn get_segment_values(&self, name: &str) -> Result<Vec<Cow<'_, str>>, LockError> {
        let Routing::Pending { pattern } = &self.routing else {
            return Ok(decode_segments(&self.match_info, name));
        };
        let mut match_info = Path::new(self.match_info.get_ref().clone());
        if let Some(pattern) = pattern {
            capture_segments(pattern, &mut match_info);
        }
        let mut values = decode_segments(&self.match_info, name);
        values.extend(decode_segments(&match_info, name));
        // A guard or a path rewrite may have selected another route, which has the segment.
        if values.is_empty() {
            return Err(LockError::bad_program(format!(
                "the route segment {name:?} is unknown before routing (the first matching pattern \
                 is {:?}); add LockRequestLayer to the handler's resource with Resource::wrap",
                pattern.as_deref().unwrap_or_default()
            )));
        }
        Ok(values)
    }
}

/// Adds the segments of `pattern` to `match_info`, if it matches.
fn capture_segments(pattern: &str, match_info: &mut Path<Url>) {
    thread_local! {
        static COMPILED_PATTERNS: RefCell<HashMap<String, Option<ResourceDef>>> = RefCell::default();
    }
    // `new` panics on a pattern in which a scope and its resource repeat a segment name.
    let compile_pattern = || catch_unwind(|| ResourceDef::new(pattern)).ok();
    COMPILED_PATTERNS.with_borrow_mut(|patterns| {
        if let Some(resource) = patterns.entry(pattern.to_owned()).or_insert_with(compile_pattern) {
            resource.capture_match_info(match_info);
        }
    });
}

/// Decodes the segments called `name` as actix-web's `Path` extractor does.
fn decode_segments(match_info: &Path<Url>, name: &str) -> Vec<Cow<'static, str>> {
    let segments = match_info.iter().filter(|(key, _)| *key == name);
    segments
        .map(|(_, value)| percent_decode_str(value).decode_utf8_lossy().into_owned().into())
        .collect()
}

/// The status of [`LockError::http_status`] with the text of [`LockError::public_message`].
impl ResponseError for LockError {
    fn status_code(&self) -> StatusCode {
        to_status_code(self.http_status())
    }

    fn error_response(&self) -> HttpResponse {
        build_response(self.http_status(), self.public_message().to_owned())
    }
}

fn to_status_code(status: u16) -> StatusCode {
    StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
}

fn build_response(status: u16, message: String) -> HttpResponse {
    HttpResponse::build(to_status_code(status)).content_type(ContentType::plaintext()).body(message)
}
