//! Items and return types that cannot be locked.

use std::future::{Ready, ready};
use std::pin::Pin;

use futures_util::future::BoxFuture;
use redislock_core::{LockError, redis_lock};

use crate::Done;

type Deferred = Pin<Box<dyn Future<Output = ()> + Send>>;

#[redis_lock("order", global)]
struct NotAFunction;
//~ struct => applies only to a function or a method; move it to one

trait Payments {
    #[redis_lock("order", global)]
    fn method_without_body(&self) -> Done;
    //~ method_without_body => put #[redis_lock] on its implementations
}

#[redis_lock]
const fn const_function(#[lock_param] id: u64) -> Done {
    //~ const => cannot be `const`; remove it
    Ok(())
}

#[redis_lock("k", global)]
async fn returns_unit() {
    //~ returns_unit => cannot report a `LockError` => add `on_error
    println!();
}

#[redis_lock("k", global)]
async fn returns_no_result() -> u64 {
    //~ u64 => returns `u64` cannot report a `LockError` => add `on_error
    7
}

#[redis_lock("k", global)]
async fn error_without_from() -> Result<(), std::io::Error> {
    //~ Result => cannot report a `LockError` => `E: From<LockError>`
    Ok(())
}

#[redis_lock("k", global)]
fn returns_future() -> impl Future<Output = Done> {
    //~ impl => would run after the lock is released => await the future inside an `async fn`
    //~ impl => cannot report a `LockError`
    ready(Ok(()))
}

#[redis_lock("k", global, on_error = |_| ready(()))]
fn returns_future_with_on_error() -> Ready<()> {
    //~ Ready => would run after the lock is released => await the future inside an `async fn`
    ready(())
}

#[redis_lock("k", global)]
fn returns_alias_of_future() -> Result<Deferred, LockError> {
    //~ Result => would run after the lock is released => await the future inside an `async fn`
    Ok(Box::pin(async {}))
}

#[redis_lock("k", global)]
async fn async_returns_alias_of_future() -> Result<Deferred, LockError> {
    //~ Result => would run after the lock is released => await the future inside an `async fn`
    Ok(Box::pin(async {}))
}

#[redis_lock("k", global)]
fn returns_into_future() -> Result<impl IntoFuture, LockError> {
    //~ Result => would run after the lock is released => await the future inside an `async fn`
    Ok(async {})
}

#[redis_lock("k", global)]
async fn async_returns_into_future() -> Result<impl IntoFuture, LockError> {
    //~ Result => would run after the lock is released => await the future inside an `async fn`
    return Ok(async {});
}

#[redis_lock("k", global)]
async fn returns_nested_futures() -> anyhow::Result<Option<(u8, Vec<Deferred>)>> {
    //~ anyhow => would run after the lock is released => await the future inside an `async fn`
    Ok(None)
}

#[redis_lock("k", global)]
async fn returns_generic_future<F: Future>(future: F) -> Result<F, LockError> {
    //~ Result => would run after the lock is released => await the future inside an `async fn`
    Ok(future)
}

#[redis_lock("k", global)]
fn future_returns_future() -> BoxFuture<'static, Result<Deferred, LockError>> {
    //~ BoxFuture => would run after the lock is released
    Box::pin(async { todo!() })
}
