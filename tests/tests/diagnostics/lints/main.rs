//! Valid code, with the warnings that it would get without the attribute. The `diagnostics` test
//! checks the expectations in its comments.

#![allow(dead_code)]

mod accepted;
mod forbidden;
mod warnings;

type Done = Result<(), redislock_core::LockError>;
