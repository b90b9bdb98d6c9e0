//! Misuse of `#[lock_request]`.

use redislock_core::redis_lock;

use crate::Done;

#[redis_lock]
#[lock_request(header = "Order Id")]
//~ "Order Id" => invalid header name; write it as in "Idempotency-Key"
async fn invalid_header_name(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock]
#[lock_request(cookie = "id")]
//~ cookie => `header = "..."`, `path = "..."` or `required`
async fn unknown_source(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock]
#[lock_request("")]
//~ "" => the name is empty
async fn empty_name(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock]
#[lock_request]
//~ #[lock_request] => write it as in `#[lock_request("order_id")]`
async fn no_value(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redislock_core::lock_request("id")]
//~ #[redislock_core::lock_request("id")] => add #[redis_lock] to this function
async fn request_without_lock() -> Done {
    Ok(())
}
