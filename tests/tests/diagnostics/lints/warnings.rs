//! The attribute hides no warning.

use redislock_core::redis_lock;

use crate::Done;

#[redis_lock]
async fn unused_argument(#[lock_param] id: u64, cents: u64) -> Done {
    //~ cents => unused_variables
    Ok(())
}

#[redis_lock(key = format!("order:{id}"), on_busy = result)]
fn unused_binding(id: u64, result: Done, (cents, _): (u64, u64)) -> Done {
    //~ cents => unused_variables
    Ok(())
}

#[redis_lock]
async fn needless_mut(#[lock_param] mut id: u64) -> Done {
    //~ mut id => unused_mut
    Ok(())
}

#[redis_lock]
async fn unreachable_async_code(#[lock_param] id: u64) -> Done {
    return Ok(());
    Ok(())
    //~ Ok(()) => unreachable_code
}

#[redis_lock]
fn unreachable_synchronous_code(#[lock_param] id: u64) -> Done {
    return Ok(());
    Ok(())
    //~ Ok(()) => unreachable_code
}

#[redis_lock("k", global)]
async fn lint_levels_on_arguments(
    #[allow(unused_variables)] allowed: u64,
    #[expect(unused_variables)] expected: u64,
    #[cfg_attr(true, allow(unused_variables))] conditionally_allowed: u64,
    #[expect(unused_variables)] used: u64,
    //~ unused_variables => unfulfilled_lint_expectations
) -> Done {
    println!("{used}");
    Ok(())
}
