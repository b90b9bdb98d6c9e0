//! The axum and actix-web layers: cancelled requests, and keys that a sender could vary.

mod cancellation;
mod request_keys;
