//! Invalid and contradictory options.

use redislock_core::redis_lock;

use crate::Done;

#[redis_lock(on_lost = "ignore")]
//~ "ignore" => write "cancel" or "finish"
async fn unknown_variant(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(live_time = "30 parsecs")]
//~ "30 parsecs" => invalid duration => "1s 500ms"
async fn unknown_time_unit(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(blocked, timeout = -1)]
//~ -1 => invalid duration => "1s 500ms"
async fn negative_duration(#[lock_param] id: u64) -> Done {
    Ok(())
}

const LEASE: f32 = 1.5;

#[redis_lock(live_time = LEASE)]
//~ LEASE => `f32` is not a duration => or a `Duration`
async fn duration_of_wrong_type(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(live_time = 5)]
//~ live_time => at least 10 ms => "30s"
async fn lease_too_short(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(hold_at_least = "10m", hold_at_most = "5m")]
//~ hold_at_least => longer than `hold_at_most`; shorten it
async fn minimum_hold_over_maximum(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(blocked, "order")]
//~ "order" => write `value = ...`
async fn name_not_first(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(value = 7)]
//~ 7 => write it in double quotes
async fn name_not_a_string(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(live_time)]
//~ live_time => as in `live_time = "30s"`
async fn option_without_value(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock("order", value = "payment")]
//~ value => `value` is given twice; remove one
async fn repeated_option(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(shared, permits = 5)]
//~ permits => `shared` admits any number => remove one
async fn shared_with_permits(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(permits = 0)]
//~ 0 => at least 1, as in `permits = 5`
async fn zero_permits(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(blocked = "yes")]
//~ "yes" => write `blocked`, `blocked = true` or `blocked = false`
async fn flag_with_string(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(timeout = 1000)]
//~ timeout => add `blocked`, or remove `timeout`
async fn timeout_without_blocked(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(blocked, timout = 1000)]
//~ timout => did you mean `timeout`?
async fn misspelled_option(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(quorum = 3)]
//~ quorum => the options are value, suffix,
async fn unrelated_option(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(ttl = "30s")]
//~ ttl => the lease is `live_time = "30s"`
async fn foreign_name_for_lease(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(leaseTime = 30_000)]
//~ leaseTime => the lease is `live_time = "30s"`
async fn foreign_name_in_camel_case(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(wait_ms = 500)]
//~ wait_ms => write `blocked, timeout = "1s"`
async fn foreign_name_with_unit(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(client = id)]
//~ id => E0308 => LockClient
async fn client_of_wrong_type(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(error = "Order {id} is busy.")]
//~ "Order {id} is busy." => write `error = format!(...)`
async fn placeholder_in_message(#[lock_param] id: u64) -> Done {
    Ok(())
}
