//! `guard.run`, `retain` and `label`.

use std::future::pending;

use redislock_core::{LockError, LockGuard, OnLost, current, testing};
use redislock_tests::*;

use crate::run_on_both_backends;

async fn retain_current() -> LockGuard {
    current().unwrap().retain()
}

#[tokio::test]
async fn a_guard_runs_a_body_with_a_scope_and_then_releases() {
    run_on_both_backends(async |first, second| {
        let guard = first.lock("k").await.unwrap();
        let token = guard.token();
        let nested = first.lock("k").run(async { current().unwrap().token() });
        assert_eq!(tokio::spawn(guard.run(nested)).await.unwrap(), Ok(Ok(token)));
        let guard = second.lock("k").await.unwrap();
        let key = guard.run_blocking(|| current().unwrap().key().to_owned());
        assert_eq!(key.unwrap(), "REDIS_LOCK_k");
        assert_eq!(first.inspect("k").await, Ok(None));
    })
    .await;
}

#[tokio::test]
async fn a_guard_applies_on_lost_and_starts_no_body_after_a_loss() {
    let client = testing::client();
    let lose_lock = || assert_eq!(testing::lose(&client, "k"), Ok(true));
    let guard = client.lock("k").await.unwrap();
    let cancelled = guard.run(async {
        lose_lock();
        pending::<()>().await;
    });
    assert_eq!(cancelled.await, Err(testing::lost("REDIS_LOCK_k")));

    let guard = client.lock("k").on_lost(OnLost::Finish).await.unwrap();
    let finished = guard.run(async {
        lose_lock();
        tokio::task::yield_now().await;
    });
    assert_eq!(finished.await, Ok(()));

    let guard = client.lock("k").await.unwrap();
    lose_lock();
    assert_error(guard.run(async { unreachable!() }).await, 503, "before its body started");
}

#[tokio::test]
async fn a_retained_lock_is_renewed_and_excludes_local_waiters_until_its_last_guard_drops() {
    run_on_both_backends(async |first, second| {
        let request = first.lock_all(["a", "b"]).live_time(ms(900));
        let retain_twice = async { (retain_current().await, retain_current().await) };
        let (guard, last_guard) = request.run(retain_twice).await.unwrap();
        guard.unlock().await.unwrap();
        let waits = tokio::join!(first.lock("a").wait(ms(1200)), second.lock("b").wait(ms(1200)));
        assert_busy(waits.0);
        assert_busy(waits.1);
        assert!(last_guard.is_held());
        last_guard.unlock().await.unwrap();
        assert_eq!(second.list("*").await, Ok(vec![]));
        wait_until_idle(first).await;
    })
    .await;
}

#[tokio::test]
async fn a_guard_retained_in_a_nested_call_outlives_both_calls() {
    let client = testing::client();
    let guard = client.lock("k").try_run(client.lock("k").run(retain_current())).await.unwrap();
    assert_busy(client.lock("k").await);
    let token = guard.token();
    let nested = client.lock("k").run(async { current().unwrap().token() });
    assert_eq!(guard.run(nested).await, Ok(Ok(token)));
    assert_eq!(testing::footprint(&client), 0);
}

#[tokio::test]
async fn a_retained_guard_outlives_its_client() {
    let server = Server::start();
    let request = server.client().lock("k").live_time(ms(900));
    let guard = request.run(retain_current()).await.unwrap();
    assert_busy(server.client().lock("k").wait(ms(1200)).await);
    guard.unlock().await.unwrap();
    assert_eq!(server.list_lock_keys(), [""; 0]);
}

#[tokio::test]
async fn a_retained_guard_reports_a_loss() {
    let client = testing::client();
    let guard = client.lock("k").run(retain_current()).await.unwrap();
    testing::lose(&client, "k").unwrap();
    guard.lost().await;
    assert_eq!(guard.unlock().await, Err(testing::lost("REDIS_LOCK_k")));
}

#[tokio::test]
async fn a_guard_retained_after_its_call_ended_is_lost_and_keeps_nothing() {
    let client = testing::client();
    let get_held = || client.lock("k").run(async { current().unwrap() });
    let guard = get_held().await.unwrap().retain();
    assert!(!guard.is_held());
    assert_eq!(guard.unlock().await, Err(testing::lost("REDIS_LOCK_k")));

    let after_nested_call = async { Ok::<_, LockError>(get_held().await?.retain()) };
    let guard = client.lock("k").try_run(after_nested_call).await.unwrap();
    assert!(!guard.is_held());
    assert_eq!(client.inspect("k").await, Ok(None));
}

#[tokio::test]
async fn a_label_is_stored_verbatim_up_to_256_bytes() {
    run_on_both_backends(async |first, second| {
        for label in ["request 7", " a\r\n\0%s 订单 ", &"é".repeat(128)] {
            let guard = first.lock("k").label(label).await.unwrap();
            let lock = second.inspect("k").await.unwrap().unwrap();
            assert_eq!(lock.holders[0].label.as_deref(), Some(label));
            guard.unlock().await.unwrap();
        }
        assert_error(first.lock("k").label("é".repeat(128) + "x").await, 500, "257 bytes");
    })
    .await;
}

#[tokio::test]
async fn each_waiter_holds_the_lock_under_its_own_label() {
    run_on_both_backends(async |first, second| {
        let calls = (0..8).map(|index| {
            let request = [first, second][index % 2].lock("k").wait(WAIT_TIMEOUT);
            let label = (index % 4 < 3).then(|| format!("request {index}"));
            let request = label.iter().fold(request, |request, label| request.label(label));
            request.run(async move {
                assert_eq!(second.inspect("k").await.unwrap().unwrap().holders[0].label, label);
            })
        });
        futures_util::future::try_join_all(calls).await.unwrap();
    })
    .await;
}
