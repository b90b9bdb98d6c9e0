//! Orders on PostgreSQL (`DATABASE_URL`): the lock outlasts the commit, and the database rejects
//! the write of a holder that has lost its lock.

use std::env;

use anyhow::{Context, Result, ensure};
use redislock_core::{Key, LockGuard, current, default_client, redis_lock};
use tokio::task::JoinSet;
use tokio_postgres::{Client, NoTls, Transaction};

const CONNECTION_COUNT: usize = 8;
const ORDERS_PER_CONNECTION: usize = 25;

struct Cart {
    lines: [Line; 2],
}

struct Line {
    sku: &'static str,
    quantity: i64,
}

/// The preferred form: the transaction begins and commits inside the lock.
#[redis_lock("stock", blocked, timeout = "30s")]
async fn place_order(
    database: &mut Client,
    #[lock_param(each = "lines[*].sku")] cart: &Cart,
) -> Result<()> {
    let token = current().context("no lock is held")?.token();
    let transaction = database.transaction().await?;
    subtract_stock(&transaction, cart, token).await?;
    Ok(transaction.commit().await?)
}

/// The caller owns the transaction, so it gets a guard to keep until it has committed.
#[redis_lock("stock", blocked, timeout = "30s")]
async fn reserve_stock(
    transaction: &Transaction<'_>,
    #[lock_param(each = "lines[*].sku")] cart: &Cart,
) -> Result<LockGuard> {
    let held = current().context("no lock is held")?;
    subtract_stock(transaction, cart, held.token()).await?;
    Ok(held.retain())
}

async fn place_order_with_retain(database: &mut Client, cart: &Cart) -> Result<()> {
    let transaction = database.transaction().await?;
    let guard = reserve_stock(&transaction, cart).await?;
    transaction.commit().await?;
    drop(guard);
    Ok(())
}

/// Reads each quantity and then writes it. The write fails if a later holder has written the row,
/// or if any holder has done so since the read.
async fn subtract_stock(transaction: &Transaction<'_>, cart: &Cart, token: u64) -> Result<()> {
    let token = i64::try_from(token)?;
    for Line { sku, quantity } in &cart.lines {
        let select = "SELECT quantity, token FROM demo_stock WHERE sku = $1";
        let row = transaction.query_one(select, &[sku]).await?;
        let (remaining, read_token) = (row.get::<_, i64>(0) - quantity, row.get::<_, i64>(1));
        let update = "UPDATE demo_stock SET quantity = $2, token = $3
                      WHERE sku = $1 AND token = $4 AND token <= $3";
        let row_count =
            transaction.execute(update, &[sku, &remaining, &token, &read_token]).await?;
        ensure!(row_count == 1, "another holder has written the stock of {sku}");
    }
    Ok(())
}

/// A process that pauses beyond its lease writes after its successor. An eviction simulates that.
async fn write_with_stale_token(database: &mut Client) -> Result<()> {
    let (client, key) = (default_client()?, Key::new("stock").part("tea"));
    let stale_guard = client.lock(&key).blocked().await?;
    client.force_unlock(&key).await?;
    place_order(database, &create_cart()).await?;
    let transaction = database.transaction().await?;
    subtract_stock(&transaction, &create_cart(), stale_guard.token()).await?;
    Ok(transaction.commit().await?)
}

fn create_cart() -> Cart {
    Cart { lines: [Line { sku: "tea", quantity: 1 }, Line { sku: "cup", quantity: 2 }] }
}

async fn connect_database() -> Result<Client> {
    let (database, connection) = tokio_postgres::connect(&env::var("DATABASE_URL")?, NoTls).await?;
    tokio::spawn(connection);
    Ok(database)
}

async fn place_orders(uses_retain: bool) -> Result<()> {
    let (mut database, cart) = (connect_database().await?, create_cart());
    for _ in 0..ORDERS_PER_CONNECTION {
        if uses_retain {
            place_order_with_retain(&mut database, &cart).await?;
        } else {
            place_order(&mut database, &cart).await?;
        }
    }
    Ok(())
}

async fn format_stock(database: &Client) -> Result<String> {
    let select = "SELECT string_agg(sku || ' ' || quantity, ', ' ORDER BY sku) FROM demo_stock";
    Ok(database.query_one(select, &[]).await?.get(0))
}

#[tokio::main]
async fn main() -> Result<()> {
    let mut database = connect_database().await?;
    let schema = "CREATE TABLE demo_stock (sku text PRIMARY KEY, quantity bigint, token bigint);
                  INSERT INTO demo_stock VALUES ('tea', 1000, 0), ('cup', 1000, 0)";
    database.batch_execute(schema).await?;
    println!("initial stock: {}", format_stock(&database).await?);

    let order_count = CONNECTION_COUNT * ORDERS_PER_CONNECTION;
    for (method, uses_retain) in [("the lock outside", false), ("a retained lock", true)] {
        let tasks: JoinSet<_> = (0..CONNECTION_COUNT).map(|_| place_orders(uses_retain)).collect();
        tasks.join_all().await.into_iter().collect::<Result<()>>()?;
        println!("{order_count} orders with {method}: {}", format_stock(&database).await?);
    }

    let error = write_with_stale_token(&mut database).await.err().context("the write succeeded")?;
    println!("1 order and a stale write ({error}): {}", format_stock(&database).await?);
    Ok(database.batch_execute("DROP TABLE demo_stock").await?)
}
