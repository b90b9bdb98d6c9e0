//! Misuse of `on_lost` and `on_error`.

use redislock_core::redis_lock;

use crate::Done;

struct Order;

#[redis_lock(on_lost = "cancel")]
//~ "cancel" => cannot be cancelled; make it an `async fn`
fn cancelled_synchronous_function(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(on_error = async |error| Err(error))]
//~ on_error => make it an `async fn`, or remove `async`
fn async_handler_of_synchronous_function(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(on_error = async || Ok(()))]
//~ | => write `|error| ...`
async fn handler_without_parameter(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock("k", global, on_error = async |_| Ok(drop(order)))]
async fn handler_uses_moved_argument(order: Order) -> Done {
    //~ order => `on_error` uses an argument => add `on_lost = "finish"`
    Ok(())
}
