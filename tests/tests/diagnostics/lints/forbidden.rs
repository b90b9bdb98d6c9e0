//! The expansion neither triggers nor allows a lint.

#![forbid(
    dead_code,
    non_snake_case,
    unreachable_code,
    unreachable_patterns,
    unused_braces,
    unused_imports,
    unused_mut,
    unused_parens,
    unused_qualifications,
    unused_results,
    unused_variables
)]

use redislock_core::{LockClient, redis_lock};
use serde_json::Value;

use crate::Done;

#[redis_lock("a", client = locks, on_busy = { log.push(1); Ok(()) })]
#[redis_lock("b", on_error = |_| panic!("{attempt}"))]
#[lock_request("shop")]
async fn use_every_feature(
    #[lock_param("userId")] body: &Value,
    #[lock_param(each)] ids: &[u64],
    #[lock_param] (region, _shard): (u8, u8),
    locks: &LockClient,
    mut log: Vec<u8>,
    attempt: u8,
    [first, _]: [u8; 2],
) -> Done {
    println!("{first}");
    Ok(())
}

#[redis_lock("k", global, on_busy = unimplemented!())]
fn diverge_synchronously() -> Done {
    unimplemented!()
}

#[redis_lock("k", global, on_busy = return Ok(()), on_error = async |_| unimplemented!())]
async fn diverge() -> Done {
    unimplemented!()
}

#[redis_lock("k", global, on_error = |error| panic!("{error}"))]
fn never_return_synchronously() -> ! {
    unimplemented!()
}

#[redis_lock("k", global, on_error = |error| panic!("{error}"))]
async fn never_return() -> ! {
    unimplemented!()
}

#[test]
fn use_functions() {
    let _ = (use_every_feature, diverge, diverge_synchronously);
    let _ = (never_return, never_return_synchronously);
}
