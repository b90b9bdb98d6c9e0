//! Several processes sell from one stock in Redis: first without the attribute, then with it.

use std::env;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use redis::aio::MultiplexedConnection;
use redis::{AsyncTypedCommands, Client};
use redislock_core::redis_lock;

const INITIAL_STOCK: isize = 100;
const SELLER_COUNT: usize = 4;

/// Reads the stock and then writes it, which is safe only for one seller at a time.
async fn sell_item(item: &str, database: &mut MultiplexedConnection) -> Result<bool> {
    let remaining = database.get_int(format!("stock:{item}")).await?.unwrap_or(0);
    if remaining > 0 {
        tokio::time::sleep(Duration::from_millis(5)).await; // Stands for the payment.
        database.set(format!("stock:{item}"), remaining - 1).await?;
        database.incr(format!("sold:{item}"), 1).await?;
    }
    Ok(remaining > 0)
}

#[redis_lock("stock", blocked, timeout = "30s")]
async fn sell_item_locked(
    #[lock_param] item: &str,
    database: &mut MultiplexedConnection,
) -> Result<bool> {
    sell_item(item, database).await
}

#[tokio::main]
async fn main() -> Result<()> {
    let redis = Client::open(env::var("REDIS_LOCK_URL")?)?;
    let mut database = redis.get_multiplexed_async_connection().await?;
    match env::args().nth(1).as_deref() {
        Some("without") => while sell_item("demo-ticket", &mut database).await? {},
        Some("with") => while sell_item_locked("demo-ticket", &mut database).await? {},
        _ => {
            println!("{SELLER_COUNT} processes sell {INITIAL_STOCK} tickets.");
            for mode in ["without", "with"] {
                let sold_count = run_sale(mode, &mut database).await?;
                println!(
                    "{mode:>7} #[redis_lock]: sold {sold_count}, oversold {}",
                    sold_count - INITIAL_STOCK
                );
            }
        }
    }
    Ok(())
}

async fn run_sale(mode: &str, database: &mut MultiplexedConnection) -> Result<isize> {
    database.mset(&[("stock:demo-ticket", INITIAL_STOCK), ("sold:demo-ticket", 0)]).await?;
    let start_seller = |_| Command::new(env::current_exe()?).arg(mode).spawn();
    for mut seller in (0..SELLER_COUNT).map(start_seller).collect::<Result<Vec<_>, _>>()? {
        ensure!(seller.wait()?.success(), "a seller failed");
    }
    Ok(database.get_int("sold:demo-ticket").await?.unwrap_or(0))
}
