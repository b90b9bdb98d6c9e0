//! Misuse of `once`, `every` and `label`.

use redislock_core::{LockError, redis_lock};

use crate::Done;

struct Receipt;

#[redis_lock(once)]
//~ once => as in `once = "24h"`
async fn once_without_duration(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(once = 1)]
//~ once => at least 10 ms => "30s"
async fn once_too_short(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(once = "24h", shared)]
//~ shared => `once` needs an exclusive lock => remove this option
async fn once_with_shared(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(once = "24h", permits = 2)]
//~ permits => `once` needs an exclusive lock => remove this option
async fn once_with_permits(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(once = "24h", every = "1h")]
//~ every => remove one
async fn once_with_every(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(once = "24h")]
//~ once => remove `each`
async fn once_with_each(#[lock_param(each)] ids: &[u64]) -> Done {
    Ok(())
}

#[redis_lock("outer", once = "24h")]
//~ once => move this attribute below
#[redis_lock("inner")]
async fn once_on_outer_lock(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(fingerprint = id)]
//~ fingerprint => add `once = "24h"`
async fn fingerprint_without_once(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(on_unfinished = "rerun")]
//~ on_unfinished => add `once = "24h"`
async fn on_unfinished_without_once(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(once = "24h", on_unfinished = "retry")]
//~ "retry" => write "refuse" or "rerun"
async fn unknown_on_unfinished(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(once = "24h", fingerprint = "id")]
//~ "id" => remove the quotes
async fn quoted_fingerprint(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(once = "24h", fingerprint = Receipt)]
//~ #[redis_lock(once = "24h", fingerprint = Receipt)] => E0277 => Serialize
async fn fingerprint_without_serialize(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(once = "24h")]
async fn value_without_serde(#[lock_param] id: u64) -> Result<Receipt, LockError> {
    //~ Result => `once` cannot store => `T: Serialize + DeserializeOwned`
    Ok(Receipt)
}

#[redis_lock(once = "24h")]
fn synchronous_value_without_serde(#[lock_param] id: u64) -> Result<Receipt, LockError> {
    //~ Result => `once` cannot store => `T: Serialize + DeserializeOwned`
    Ok(Receipt)
}

#[redis_lock(once = "24h", on_error = |_| 0)]
async fn once_without_result(#[lock_param] id: u64) -> u64 {
    //~ u64 => `once` cannot store => `T: Serialize + DeserializeOwned`
    id
}

#[redis_lock(every)]
//~ every => as in `every = "1h"`
async fn every_without_period(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(every = "1h", shared)]
//~ shared => `every` needs an exclusive lock => remove this option
async fn every_with_shared(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(label = Receipt)]
//~ Receipt => E0277 => Display
async fn label_without_display(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(label = "order {id}")]
//~ "order {id}" => write `label = format!(...)`
async fn placeholder_in_label(#[lock_param] id: u64) -> Done {
    Ok(())
}

#[redis_lock(
    label =
    //~ label => limited to 256 bytes; shorten it
    "xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx\
    xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx\
    xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx\
    xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx")]
async fn label_too_long(#[lock_param] id: u64) -> Done {
    Ok(())
}
