//! The attribute at run time: its keys, its options, and the signatures that it accepts. The
//! `diagnostics` test covers its compile errors and lints.

#![warn(clippy::pedantic)]

mod composite_keys;
mod handlers;
mod keys;
mod once;
mod options;
mod scope;
mod signatures;

use redislock_core::{LockError, current, testing};

type KeyResult = Result<String, LockError>;

/// Returns the keys of the innermost lock, without the prefix.
fn get_current_key() -> String {
    let held = current().expect("the body runs under its lock");
    held.keys().map(|key| &key["REDIS_LOCK_".len()..]).collect::<Vec<_>>().join(" ")
}

fn run_blocking<T>(body: impl FnOnce() -> T) -> T {
    testing::client().scope_blocking(body)
}

fn run_async<F: Future>(body: F) -> F::Output {
    futures_lite::future::block_on(testing::client().scope(body))
}

fn assert_send<F: Future + Send>(future: F) -> F {
    future
}
