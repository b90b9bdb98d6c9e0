//! A queue consumer that only one process runs at a time. The others are standbys.

use std::env;
use std::time::Duration;

use anyhow::{Context, Result};
use redis::{AsyncTypedCommands, Client};
use redislock_core::{LockError, current, default_client};
use tokio::signal::unix::{SignalKind, signal};

const QUEUE: &str = "demo-queue";

/// After an error or a lost lock, `singleton` competes for the lock and calls this again.
async fn consume_messages(redis: &Client) -> Result<()> {
    let held = current().context("no lock is held")?;
    let mut queue = redis.get_multiplexed_async_connection().await?;
    println!("active");
    while !held.is_stopping() {
        match queue.lpop::<Option<String>, _>(QUEUE, None).await? {
            Some(message) => println!("consumed {message}"),
            None => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let (client, redis) = (default_client()?, Client::open(env::var("REDIS_LOCK_URL")?)?);
    let mut terminate = signal(SignalKind::terminate())?;
    let address = redis.get_connection_info().addr();
    println!("Send a message: redis-cli -u redis://{address} RPUSH {QUEUE} hello");
    let consumer = client.singleton("consumer").run(|| consume_messages(&redis));
    tokio::spawn(async move {
        terminate.recv().await;
        client.shutdown(Duration::from_secs(20)).await
    });
    match consumer.await {
        // After a shutdown, the active process returns `Ok` and a standby `Unavailable`.
        Ok(()) | Err(LockError::Unavailable { .. }) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
