//! Keys from a `RedisLockable` type, and from paths through structs, maps and JSON.

use std::collections::HashMap;

use anyhow::{Context, Result};
use redislock_core::{RedisLockable, current, redis_lock};
use serde_json::{Value, json};

#[derive(RedisLockable)]
struct Account {
    bank: u16,
    number: u64,
}

struct Order {
    payer: Account,
    tags: HashMap<String, String>,
    details: Value,
}

#[redis_lock("account")]
async fn close_account(#[lock_param] account: &Account) -> Result<()> {
    print_key()
}

#[redis_lock("checkout")]
async fn submit_order(
    #[lock_param("payer", "tags['x-shop']", "details.items[0].sku")] order: &Order,
) -> Result<()> {
    print_key()
}

fn print_key() -> Result<()> {
    println!("{}", current().context("no lock is held")?.key());
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let order = Order {
        payer: Account { bank: 12, number: 3456 },
        tags: HashMap::from([("x-shop".into(), "north".into())]),
        details: json!({ "items": [{ "sku": "tea" }] }),
    };
    close_account(&order.payer).await?;
    submit_order(&order).await
}
