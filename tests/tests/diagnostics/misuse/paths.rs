//! Arguments and paths that give no key part.

use redislock_core::redis_lock;

use crate::Done;

struct Order {
    user: User,
    lines: Vec<User>,
}

struct User {
    name: String,
}

#[redis_lock]
async fn type_without_key(#[lock_param] order: &Order) -> Done {
    //~ order => Order` cannot be part of a lock key => derive or implement `RedisLockable`
    Ok(())
}

#[redis_lock]
async fn collection_without_each(#[lock_param] ids: Vec<u64>) -> Done {
    //~ ids => `Vec<u64>` cannot be part => write `#[lock_param(each)]`
    Ok(())
}

#[redis_lock]
async fn generic_display(#[lock_param] id: impl std::fmt::Display) -> Done {
    //~ id => must be bounded by `RedisLockable`
    Ok(())
}

#[redis_lock]
async fn invalid_path(#[lock_param("user..id")] order: Order) -> Done {
    //~ "user..id" => the path is invalid at `..id`; write it as in "user.id"
    Ok(())
}

#[redis_lock]
async fn unquoted_path(#[lock_param(user)] order: Order) -> Done {
    //~ user => write `#[lock_param]`, `#[lock_param("field")]`
    Ok(())
}

#[redis_lock]
async fn misspelled_field(#[lock_param("user.nmae")] order: &Order) -> Done {
    //~ "user.nmae" => E0609
    Ok(())
}

#[redis_lock]
async fn index_into_struct(#[lock_param("['id']")] order: Order) -> Done {
    //~ "['id']" => Order` cannot be indexed => write a field as `.name`
    Ok(())
}

#[redis_lock]
async fn wildcard_without_each(#[lock_param("lines[*].name")] order: Order) -> Done {
    //~ "lines[*].name" => write `each = ` before this path
    Ok(())
}

#[redis_lock]
async fn wildcard_on_struct(#[lock_param(each = "user[*]")] order: Order) -> Done {
    //~ "user[*]" => `[*]` cannot iterate over => remove it
    Ok(())
}

#[redis_lock]
async fn each_without_wildcard(#[lock_param(each = "lines")] order: Order) -> Done {
    //~ "lines" => User>` cannot be part => each = "lines[*].sku"
    Ok(())
}
