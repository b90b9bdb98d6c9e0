//! Code that must not compile. The `diagnostics` test checks the expectations in its comments.

#![allow(unused)]

mod derive;
mod handlers;
mod keys;
mod once;
mod options;
mod paths;
mod requests;
mod signatures;

type Done = Result<(), redislock_core::LockError>;
