//! The items that generated code calls. None of them is public API.
//!
//! Every locked function instantiates its own copy of whatever depends on its body's type, so those
//! items are thin wrappers around non-generic code.

mod containers;
mod key_builder;
mod output;
mod part;
mod probe;

use std::time::Duration;

use futures_lite::future::block_on;
pub use redislock_macros::expand_outermost;

pub use self::key_builder::{KeyPath, create_request, create_verbatim_request};
pub use self::output::{OutputProbe, reject_future};
pub use self::part::RequestPart;
pub use self::probe::create_probe;
use crate::acquire::NoGuard;
use crate::driver::Origin;
use crate::execution::Execution;
pub use crate::execution::RecordingSlot;
pub use crate::http_request::Source;
pub use crate::key::{render_key, write_fields};
use crate::once::OnceOutput;
use crate::run::BlockingScope;
use crate::{LockError, LockRequest, OrBusy, RunOnce};

/// Prepares an async call. It acquires nothing until it is polled.
pub fn create_execution<R>(request: LockRequest<OrBusy, R>) -> Execution {
    request.into_execution()
}

/// Acquires the lock of a synchronous call.
pub fn enter_blocking(request: LockRequest) -> Result<BlockingScope, LockError> {
    BlockingScope::enter(request.acquire_blocking()?)
}

/// Acquires the lock of a synchronous `once` call, or finds its stored value.
pub fn enter_blocking_once(
    request: LockRequest<OrBusy, RunOnce>,
) -> Result<BlockingScope, NoGuard> {
    Ok(BlockingScope::enter(block_on(request.start_call(Origin::BlockedThread))?)?)
}

/// Returns the stored value of a `once` call as the function's result.
pub fn replay_output<R: OnceOutput>(reason: NoGuard) -> Result<R, LockError> {
    reason.into_stored_value().map(R::from_value)
}

/// Calls the `on_error` option, and fixes a closure's parameter type.
pub fn handle_error<R>(error: LockError, handler: impl FnOnce(LockError) -> R) -> R {
    handler(error)
}

/// Calls a synchronous body as `FnOnce`, so that it can return a borrow of what it captures.
pub fn call_body<R>(body: impl FnOnce() -> R) -> R {
    body()
}

/// Unwraps the result of a body that has started with `on_lost = "finish"`.
pub fn unwrap_finished<T>(result: Result<T, LockError>) -> T {
    result.expect("a started body with on_lost=finish always returns its output")
}

#[diagnostic::on_unimplemented(
    message = "a locked function that returns `{Self}` cannot report a `LockError`",
    label = "the lock may be busy or unavailable",
    note = "return `Result<T, E>` with `E: From<LockError>`, or add `on_error = |error| ...`"
)]
pub trait FromLockError {
    fn from_lock_error(error: LockError) -> Self;
}

#[diagnostic::do_not_recommend]
impl<T, E: From<LockError>> FromLockError for Result<T, E> {
    fn from_lock_error(error: LockError) -> Self {
        Err(error.into())
    }
}

#[diagnostic::on_unimplemented(
    message = "`on_error` uses an argument of type `{Self}`, which a cancelled body drops",
    label = "`on_error` also handles `LockError::Lost`, so the body needs a clone of this argument",
    note = "implement `Clone` for it, take it by reference, or add `on_lost = \"finish\"`"
)]
pub trait CloneArgument {
    fn clone_argument(&self) -> Self;
}

#[diagnostic::do_not_recommend]
impl<T: Clone> CloneArgument for T {
    fn clone_argument(&self) -> Self {
        self.clone()
    }
}

#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a duration",
    note = "write milliseconds as a `u64`, a string literal such as \"90s\", or a `Duration`"
)]
pub trait ToDuration {
    fn to_duration(&self) -> Duration;
}

impl ToDuration for Duration {
    fn to_duration(&self) -> Duration {
        *self
    }
}

impl ToDuration for u64 {
    fn to_duration(&self) -> Duration {
        Duration::from_millis(*self)
    }
}

impl<T: ToDuration> ToDuration for &T {
    fn to_duration(&self) -> Duration {
        T::to_duration(self)
    }
}
