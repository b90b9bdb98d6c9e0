//! Code that is close to a misuse or to a limit of the compiler, and compiles without a warning.

use redislock_core::redis_lock;

use crate::Done;

#[cfg_attr(true, redis_lock("order"))]
async fn enabled_lock(#[cfg_attr(true, lock_param)] id: u64) -> Done {
    Ok(())
}

#[cfg_attr(false, redis_lock("order"))]
async fn disabled_lock(#[cfg_attr(false, lock_param)] _id: u64) -> Done {
    Ok(())
}

#[redis_lock("{orders}:all", global, error = "Order #id is busy.")]
async fn hash_tag_in_name(id: u64) -> Done {
    println!("{id}");
    Ok(())
}

#[redis_lock(key = "order:all")]
async fn constant_key(order: u64) -> Done {
    println!("{order}");
    Ok(())
}

#[redis_lock(key = "order:{id}".replace("{id}", id))]
async fn filled_template(id: &str) -> Done {
    Ok(())
}

type Response = futures_util::future::BoxFuture<'static, Result<String, redislock_core::LockError>>;

#[redis_lock("k", global)]
fn output_inferred_from_alias() -> Response {
    Box::pin(async { Ok("text".into()) })
}

macro_rules! define_chain {
    ($last:ident) => {
        #[redis_lock("k", global)]
        async fn $last() -> Done { Ok(()) }
    };
    ($name:ident $next:ident $($rest:ident)*) => {
        #[redis_lock("k", global)]
        async fn $name() -> Done { $next().await }
        define_chain!($next $($rest)*);
    };
}

define_chain!(f0 f1 f2 f3 f4 f5 f6 f7 f8 f9 f10 f11 f12 f13 f14 f15 );

fn spawn_nested_functions() {
    tokio::spawn(f0());
}
