//! The current HTTP request as `#[lock_request]` reads it, independent of any web framework.

mod context;
mod mock;

pub use self::context::Source;
pub(crate) use self::context::get_request_value;
#[cfg(any(feature = "axum", feature = "actix-web"))]
pub(crate) use self::context::{Form, RequestContext, RequestHead};
pub use self::mock::Request;
