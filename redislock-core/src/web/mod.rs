//! Middleware for web frameworks. It sets the request context that `#[lock_request]` reads, and
//! runs a request to completion once it has entered a locked body.

#[cfg(feature = "actix-web")]
pub mod actix_web;
#[cfg(feature = "axum")]
pub mod axum;
mod detach;
mod form;
