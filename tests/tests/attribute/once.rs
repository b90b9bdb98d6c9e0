//! `once`, `every` and `label` through the attribute.

use std::cell::Cell;
use std::error::Error;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_lite::FutureExt;
use futures_lite::future::yield_now;
use redislock_core::{Key, LockError, default_client, redis_lock, testing};
use redislock_tests::assert_error;
use serde::{Deserialize, Serialize};

use super::{assert_send, run_async, run_blocking};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Receipt(u32);

struct Order {
    cents: u64,
    currency: String,
}

#[redis_lock("payment", once = "24h", fingerprint = (order.cents, &order.currency), blocked)]
async fn pay(
    #[lock_param] id: &str,
    order: Order,
    receipt: u32,
) -> Result<Receipt, Box<dyn Error>> {
    yield_now().await;
    if receipt == 0 {
        return Err("declined".into());
    }
    Ok(Receipt(receipt))
}

#[redis_lock("payment", once = "24h", fingerprint = (order.cents, &order.currency), blocked)]
fn pay_blocking(#[lock_param] id: &str, order: &Order, receipt: u32) -> anyhow::Result<Receipt> {
    anyhow::ensure!(receipt != 0, "declined");
    Ok(Receipt(receipt))
}

fn create_order(cents: u64) -> Order {
    Order { cents, currency: "EUR".into() }
}

#[test]
fn async_and_synchronous_functions_replay_each_others_ok_value() {
    run_async(async {
        assert_send(pay("a", create_order(5), 0)).await.unwrap_err();
        assert_eq!(pay("a", create_order(5), 1).await.unwrap(), Receipt(1));
        assert_eq!(pay("a", create_order(5), 2).await.unwrap(), Receipt(1));
        assert_eq!(pay_blocking("a", &create_order(5), 3).unwrap(), Receipt(1));

        pay_blocking("b", &create_order(5), 0).unwrap_err();
        assert_eq!(pay_blocking("b", &create_order(5), 4).unwrap(), Receipt(4));
        assert_eq!(pay("b", create_order(5), 5).await.unwrap(), Receipt(4));

        let mismatch = pay_blocking("b", &create_order(6), 6).unwrap_err();
        assert!(matches!(mismatch.downcast(), Ok(LockError::Mismatch { .. })));
    });
}

#[test]
fn on_unfinished_decides_what_follows_a_panic() {
    #[redis_lock("k", global, once = "1h", blocked, on_error = async |error| Err(format!("{name}: {}", error.http_status())))]
    async fn refuse(name: String) -> Result<u8, String> {
        panic!("{name}")
    }
    #[redis_lock("k", global, once = "1h", blocked, on_unfinished = "rerun")]
    async fn rerun() -> Result<u8, LockError> {
        Ok(7)
    }
    run_async(async {
        AssertUnwindSafe(refuse("first".into())).catch_unwind().await.unwrap_err();
        assert_eq!(refuse("second".into()).await.unwrap_err(), "second: 500");
        assert_eq!(rerun().await, Ok(7));
        assert_eq!(refuse("third".into()).await, Ok(7));
    });
}

#[test]
fn on_busy_is_not_stored_and_an_inner_once_lock_replays() {
    #[redis_lock("sku")]
    #[redis_lock(key = id, once = "1h", on_busy = Ok(0))]
    async fn call(id: &str, #[lock_param(each)] skus: &[u8], value: u8) -> Result<u8, LockError> {
        Ok(value)
    }
    run_async(async {
        let guard = default_client().unwrap().lock("a").await.unwrap();
        assert_eq!(call("a", &[1, 2], 1).await, Ok(0));
        guard.unlock().await.unwrap();
        assert_eq!(call("a", &[1, 2], 2).await, Ok(2));
        assert_eq!(call("a", &[1, 2], 3).await, Ok(2));
    });
}

#[test]
fn once_refuses_an_empty_part() {
    #[redis_lock("n", once = "1h")]
    #[lock_request(header = "Idempotency-Key")]
    fn with_header(#[lock_param] user: u8) -> Result<(), LockError> {
        Ok(())
    }
    #[redis_lock("n", once = "1h")]
    fn with_tuple(#[lock_param] id: (u8, &str)) -> Result<(), LockError> {
        Ok(())
    }
    const CAUSE: &str = "has an empty part";
    run_blocking(|| {
        assert_error(testing::Request::new().scope_blocking(|| with_header(1)), 400, CAUSE);
        assert_error(with_tuple((1, "")), 400, CAUSE);
        with_tuple((1, "a")).unwrap();
        let request = default_client().unwrap().lock(Key::new("n").part(1).part(""));
        let result = request.once(Duration::from_secs(1)).try_run_blocking(|| Ok(()));
        assert_error(result, 400, CAUSE);
    });
}

#[tokio::test(start_paused = true)]
async fn every_runs_one_call_per_period() {
    #[redis_lock("report", global, every = "1h", on_busy = Ok(()))]
    async fn report(run_count: &Cell<u8>) -> Result<(), LockError> {
        run_count.set(run_count.get() + 1);
        Ok(())
    }
    let (client, run_count) = (testing::client(), Cell::new(0));
    for _ in 0..12 {
        client.scope(report(&run_count)).await.unwrap();
        tokio::time::sleep(Duration::from_mins(15)).await;
    }
    assert_eq!(run_count.get(), 3);
}

#[test]
fn the_label_is_stored_with_the_holder() {
    #[redis_lock("k", global, label = request_id)]
    async fn get_labels(request_id: String) -> Result<[Option<String>; 2], LockError> {
        let locks = default_client()?.list("*").await?;
        Ok([locks[0].holders[0].label.clone(), Some(request_id)])
    }
    let [stored, expected] = run_async(get_labels("request 7".into())).unwrap();
    assert_eq!(stored, expected);
}
