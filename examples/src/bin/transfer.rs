//! Transfers lock both accounts at once, so opposite directions cannot deadlock.

use std::env;

use anyhow::Result;
use redis::aio::MultiplexedConnection;
use redis::{AsyncTypedCommands, Client};
use redislock_core::redis_lock;
use tokio::task::JoinSet;

#[redis_lock("account", blocked, timeout = "10s")]
async fn transfer_cents(
    mut database: MultiplexedConnection,
    #[lock_param(each)] from: &str,
    #[lock_param(each)] to: &str,
    cents: isize,
) -> Result<()> {
    for (account, delta) in [(from, -cents), (to, cents)] {
        let balance = database.get_int(format!("balance:{account}")).await?.unwrap_or(0);
        database.set(format!("balance:{account}"), balance + delta).await?;
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let redis = Client::open(env::var("REDIS_LOCK_URL")?)?;
    let (mut database, mut transfers) =
        (redis.get_multiplexed_async_connection().await?, JoinSet::new());
    for _ in 0..100 {
        transfers.spawn(transfer_cents(database.clone(), "demo-a", "demo-b", 3));
        transfers.spawn(transfer_cents(database.clone(), "demo-b", "demo-a", 1));
    }
    transfers.join_all().await.into_iter().collect::<Result<()>>()?;
    for account in ["demo-a", "demo-b"] {
        println!(
            "{account}: {}",
            database.get_int(format!("balance:{account}")).await?.unwrap_or(0)
        );
    }
    Ok(())
}
