//! When a cached value is missing, one caller computes it and all others get it at the same time.

use std::time::Duration;

use redislock_core::{LockError, redis_lock};
use tokio::task::JoinSet;

/// The stored value is the cache entry. Rendering has no side effect, so it may be rerun after a
/// crash.
#[redis_lock("page", once = "1m", on_unfinished = "rerun", blocked, timeout = "10s")]
async fn render_page(#[lock_param] name: &str) -> Result<String, LockError> {
    println!("rendering {name}");
    tokio::time::sleep(Duration::from_millis(500)).await; // Stands for a slow query.
    Ok(format!("<h1>{name}</h1>"))
}

#[tokio::main]
async fn main() -> Result<(), LockError> {
    let callers: JoinSet<_> = (0..400).map(|_| render_page("home")).collect();
    let pages = callers.join_all().await.into_iter().collect::<Result<Vec<_>, _>>()?;
    println!("served {} to {} callers", pages[0], pages.len());
    Ok(())
}
