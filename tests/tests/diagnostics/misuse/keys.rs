//! Keys that are missing, contradictory or not what the author meant.

use redislock_core::redis_lock;

use crate::Done;

#[redis_lock("order")]
async fn no_key_part(id: u64) -> Done {
    //~ no_key_part => no key part; mark an argument with #[lock_param]
    Ok(())
}

#[redis_lock("order")]
async fn disabled_key_part(#[cfg_attr(false, lock_param)] id: u64) -> Done {
    //~ disabled_key_part => no key part
    Ok(())
}

#[redis_lock("order", global, key = "x")]
//~ global => both set the key; remove one
async fn global_with_key() -> Done {
    Ok(())
}

#[redis_lock("order", global)]
//~ global => `global` excludes #[lock_param]
async fn global_with_part(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(global)]
//~ global => add `value = "..."`
async fn global_without_name() -> Done {
    Ok(())
}

#[redis_lock(key = id)]
//~ key => `key` excludes #[lock_param]
async fn key_with_part(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(key = id, suffix = "x")]
//~ suffix => move the suffix into `key`
async fn key_with_suffix(id: u64) -> Done {
    Ok(())
}

#[redis_lock("order", key = id)]
//~ key => name would be ignored; remove the name
async fn key_with_name(id: u64) -> Done {
    Ok(())
}

#[redis_lock(key = "order:{id}")]
//~ "order:{id}" => all calls would share one lock => write `key = format!(
async fn placeholder_in_key(id: u64) -> Done {
    Ok(())
}

#[redis_lock(key = "order:{order_id}")]
//~ "order:{order_id}" => all calls would share one lock => write `key = format!(
async fn misspelled_placeholder_in_key(id: u64) -> Done {
    Ok(())
}

#[redis_lock(key = "order:{}")]
//~ "order:{}" => all calls would share one lock => write `key = format!(
async fn positional_placeholder_in_key(id: u64) -> Done {
    Ok(())
}

#[redis_lock(key = "order:{id:08}".to_owned())]
//~ "order:{id:08}" => all calls would share one lock => write `key = format!(
async fn placeholder_in_converted_key(id: u64) -> Done {
    Ok(())
}

#[redis_lock(key = "'order:' + #id")]
//~ "'order:' + #id" => all calls would share one lock => write `key = format!(
async fn spring_expression_in_key(id: u64) -> Done {
    Ok(())
}

#[redis_lock(key = "id")]
//~ "id" => all calls would share one lock => write `key = format!(
async fn quoted_argument_in_key(id: u64) -> Done {
    Ok(())
}

#[redis_lock(key = "order.0")]
//~ "order.0" => all calls would share one lock => write `key = format!(
async fn quoted_field_in_key(order: (u64,)) -> Done {
    Ok(())
}

#[redis_lock("order:{id}", global)]
//~ "order:{id}" => not interpolated => mark the argument with #[lock_param]
async fn placeholder_in_global_name(id: u64) -> Done {
    Ok(())
}

#[redis_lock("order", global, suffix = "${id}")]
//~ "${id}" => `suffix` is a constant
async fn placeholder_in_suffix(id: u64) -> Done {
    Ok(())
}
