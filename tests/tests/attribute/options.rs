//! Options that the expansion implements.

use std::time::Duration;

use redislock_core::{self as renamed, LockClient, LockError, default_client, redis_lock, testing};
use redislock_tests::{assert_busy, assert_error, measure_duration, ms};

use super::{KeyResult, get_current_key, run_async, run_blocking};

struct Service {
    locks: std::sync::Arc<LockClient>,
}

impl Service {
    #[redis_lock("k", global, client = self.locks, crate = renamed, on_busy = Ok(async { text }.await))]
    async fn skip_if_busy(&self, text: String) -> KeyResult {
        Ok(format!("ran {text}"))
    }

    #[redis_lock("k", global, client = &self.locks, on_error = |error| error.http_status())]
    fn get_status(&self) -> u16 {
        200
    }
}

#[tokio::test]
async fn on_busy_handles_only_a_busy_lock_and_on_error_any_error() {
    let service = Service { locks: testing::client().into() };
    assert_eq!(
        (service.skip_if_busy("a".into()).await.unwrap(), service.get_status()),
        ("ran a".into(), 200)
    );
    let guard = service.locks.lock("k").await.unwrap();
    assert_eq!(
        (service.skip_if_busy("a".into()).await.unwrap(), service.get_status()),
        ("a".into(), 409)
    );
    guard.unlock().await.unwrap();
    let _outage = testing::outage(&service.locks).unwrap();
    assert_error(service.skip_if_busy("a".into()).await, 503, "outage");
    assert_eq!(service.get_status(), 503);
}

#[test]
fn a_busy_error_of_the_body_is_not_on_busy() {
    #[redis_lock("k", global, on_busy = Ok(()))]
    async fn call() -> Result<(), LockError> {
        Err(testing::busy("another"))
    }
    assert_busy(run_async(call()));
}

#[test]
fn a_duration_is_milliseconds_text_or_an_expression() {
    #[redis_lock("a", global, live_time = 20_000)]
    #[redis_lock("b", global, live_time = " 19S 1000 ms")]
    #[redis_lock("c", global, live_time = Duration::from_secs(seconds), release = "Background")]
    async fn get_lease_seconds(seconds: u64) -> Result<Vec<u128>, LockError> {
        assert_eq!(get_current_key(), "c", "the upper attribute is outside");
        let locks = default_client()?.list("*").await?;
        Ok(locks.iter().map(|lock| lock.holders[0].remaining.as_millis().div_ceil(1000)).collect())
    }
    assert_eq!(run_async(get_lease_seconds(20)).unwrap(), [20; 3]);
}

#[tokio::test]
async fn only_a_blocked_call_waits() {
    #[redis_lock("k", global, blocked = false)]
    async fn non_blocking() -> KeyResult {
        Ok(get_current_key())
    }
    #[redis_lock("k", global, blocked, timeout = 0)]
    async fn zero() -> KeyResult {
        Ok(get_current_key())
    }
    #[redis_lock("k", global, blocked)]
    async fn waiting() -> KeyResult {
        Ok(get_current_key())
    }
    let client = testing::client();
    let _guard = client.lock("k").await.unwrap();
    assert!(
        measure_duration(
            client.scope(async { (assert_busy(non_blocking().await), assert_busy(zero().await)) })
        )
        .await
        .1 < ms(400)
    );
    assert!(
        measure_duration(client.scope(async { assert_busy(waiting().await) })).await.1 >= ms(500)
    );
}

#[test]
fn a_synchronous_function_reenters_only_with_reentrant() {
    #[redis_lock("k", global)]
    fn non_reentrant(depth: u8) -> KeyResult {
        if depth == 0 { Ok(get_current_key()) } else { non_reentrant(depth - 1) }
    }
    #[redis_lock("k", global, reentrant)]
    fn recursive(depth: u8) -> KeyResult {
        if depth == 0 { Ok(get_current_key()) } else { recursive(depth - 1) }
    }
    assert_busy(run_blocking(|| non_reentrant(1)));
    assert_eq!(run_blocking(|| recursive(5)).unwrap(), "k");
}
