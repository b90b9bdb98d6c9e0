//! What a duplicate of a `once` call gets, for each way in which the first call can end.

use std::collections::HashMap;
use std::future::pending;
use std::panic::AssertUnwindSafe;
use std::pin::pin;

use futures_util::future::{join_all, try_join_all};
use futures_util::{FutureExt, poll};
use redislock_core::{
    Key, LockClient, LockError, LockRequest, OnLost, OnUnfinished, OrBusy, Release, RunOnce,
    current, testing,
};
use redislock_tests::*;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use crate::{CapturedLog, DAY, run_on_both_backends};

type OnceRequest = LockRequest<OrBusy, RunOnce>;

fn build_request(client: &LockClient, key: &str) -> OnceRequest {
    client.lock(key).once(DAY)
}

/// Runs a body that returns `value`.
async fn run_with_value<T: Serialize + DeserializeOwned>(
    request: OnceRequest,
    value: T,
) -> Result<T, LockError> {
    request.try_run(async { Ok(value) }).await
}

/// Asserts that `key` refuses duplicates as unfinished, and that `Rerun` replaces the record.
async fn assert_unfinished(client: &LockClient, key: &str) {
    let request = || build_request(client, key).wait(SHORT_TIMEOUT);
    for _ in 0..2 {
        let error = run_with_value(request(), 1).await.unwrap_err();
        assert!(matches!(error, LockError::Unfinished { .. }), "{key}: {error:?}");
        assert_eq!(error.http_status(), 500);
        assert_eq!(tonic::Status::from(error).code(), tonic::Code::Internal);
    }
    assert_eq!(run_with_value(request().on_unfinished(OnUnfinished::Rerun), 2).await, Ok(2));
    assert_eq!(run_with_value(request(), 3).await, Ok(2));
}

#[tokio::test]
async fn a_duplicate_of_a_running_call_is_busy_or_waits_for_the_value() {
    run_on_both_backends(async |first, second| {
        let waiters = build_request(first, "k").try_run(async {
            for client in [first, second] {
                assert_busy(run_with_value(build_request(client, "k"), 1).await);
                let optional = client.try_lock("k").once(DAY).try_run(async { Ok(1) });
                assert_eq!(optional.await, Ok::<_, LockError>(None));
            }
            Ok::<_, LockError>(7)
        });
        assert_eq!(waiters.await, Ok(7));

        let (sender, receiver) = oneshot::channel();
        let running = build_request(first, "j").try_run(async {
            let duplicates = [first, second, first, second].map(|client| {
                let request = build_request(client, "j").wait(WAIT_TIMEOUT);
                tokio::spawn(run_with_value(request.label(fastrand::u32(..)), 1))
            });
            sender.send(duplicates).unwrap();
            wait_for_waiters(second, "j", 1).await;
            Ok::<_, LockError>(8)
        });
        assert_eq!(running.await, Ok(8));
        assert_eq!(try_join_all(receiver.await.unwrap()).await.unwrap(), vec![Ok(8); 4]);
    })
    .await;
}

#[tokio::test]
async fn a_replay_returns_the_exact_value() {
    run_on_both_backends(async |first, second| {
        let text = "a b\r\n\0 %s 订单 \" \\".to_owned();
        let value = (text, u128::MAX, i64::MIN, 1.0715660391465826e-75, Some(vec![(); 2]));
        assert_eq!(
            run_with_value(build_request(first, "k"), value.clone()).await,
            Ok(value.clone())
        );
        let duplicates = [first, second, second]
            .map(|client| run_with_value(build_request(client, "k"), Default::default()));
        assert_eq!(join_all(duplicates).await, vec![Ok(value); 3]);
    })
    .await;
}

#[tokio::test]
async fn after_an_error_exactly_one_waiting_duplicate_runs() {
    run_on_both_backends(async |first, second| {
        let tracker = ConcurrencyTracker::default();
        let calls = [first, second].into_iter().cycle().take(20).map(|client| {
            build_request(client, "k").wait(WAIT_TIMEOUT).try_run(async {
                tracker.track_sleep(ms(10)).await;
                match tracker.get_entry_count() {
                    ..3 => Err(testing::config("the body failed")),
                    entry_count => Ok(entry_count),
                }
            })
        });
        let results = join_all(calls).await;
        assert_eq!(results.iter().filter(|result| **result == Ok(3)).count(), 18, "{results:?}");
        assert_eq!(tracker.get_entry_count(), 3);
    })
    .await;
}

#[tokio::test]
async fn a_body_that_panicked_was_dropped_or_lost_its_lock_is_unfinished() {
    run_on_both_backends(async |first, second| {
        let fail = || -> Result<u32, LockError> { panic!("an injected panic") };
        let panicking = build_request(first, "panicked").try_run(async { fail() });
        AssertUnwindSafe(panicking).catch_unwind().await.unwrap_err();
        let panicking = || build_request(first, "blocking").try_run_blocking(fail);
        std::panic::catch_unwind(AssertUnwindSafe(panicking)).unwrap_err();

        let (sender, receiver) = oneshot::channel();
        let dropped = build_request(first, "dropped").try_run(async {
            sender.send(()).unwrap();
            pending::<Result<u32, LockError>>().await
        });
        tokio::select! { _ = dropped => unreachable!(), _ = receiver => {} }

        let evicted = build_request(first, "lost").try_run(async {
            second.force_unlock("lost").await?;
            pending::<Result<u32, LockError>>().await
        });
        assert_error(evicted.await, 500, "was lost");

        for key in ["panicked", "blocking", "dropped", "lost"] {
            assert_unfinished(second, key).await;
        }
    })
    .await;
}

#[tokio::test]
async fn a_call_dropped_before_its_body_started_leaves_no_record() {
    run_on_both_backends(async |first, second| {
        let holder = second.lock("k").await.unwrap();
        {
            let mut call = pin!(run_with_value(build_request(first, "k").wait(WAIT_TIMEOUT), 1));
            assert!(poll!(&mut call).is_pending());
            wait_for_waiters(second, "k", 1).await;
            holder.unlock().await.unwrap();
            wait_for_waiters(second, "k", 0).await;
        }
        assert_eq!(run_with_value(build_request(second, "k").wait(SHORT_TIMEOUT), 2).await, Ok(2));
    })
    .await;
}

#[tokio::test]
async fn a_body_that_finishes_after_losing_its_lock_stores_its_value() {
    run_on_both_backends(async |first, second| {
        let call = build_request(first, "k").on_lost(OnLost::Finish).try_run(async {
            second.force_unlock("k").await?;
            current().unwrap().lost().await;
            assert_error(
                run_with_value(build_request(second, "k"), 1).await,
                500,
                "did not return",
            );
            Ok::<_, LockError>(7)
        });
        assert_eq!(call.await, Ok(7));
        assert_eq!(run_with_value(build_request(first, "k"), 2).await, Ok(7));
    })
    .await;
}

#[tokio::test]
async fn a_success_without_a_usable_value_is_never_rerun() {
    run_on_both_backends(async |first, second| {
        let rerun = |key| build_request(second, key).on_unfinished(OnUnfinished::Rerun);
        // The two quotes of a JSON string count.
        let largest = "x".repeat(64 * 1024 - 2);
        run_with_value(build_request(first, "largest"), largest.clone()).await.unwrap();
        assert_eq!(run_with_value(rerun("largest"), String::new()).await, Ok(largest.clone()));

        let oversized = largest + "x";
        let result = run_with_value(build_request(first, "oversized"), oversized.clone()).await;
        assert_eq!(result, Ok(oversized));
        assert_error(run_with_value(rerun("oversized"), 1).await, 500, "max_result_size=65536");

        let map = HashMap::from([((1, 2), 3)]);
        assert_eq!(run_with_value(build_request(first, "map"), map.clone()).await, Ok(map.clone()));
        assert_error(run_with_value(rerun("map"), map).await, 500, "cannot be serialized");

        run_with_value(build_request(first, "retyped"), true).await.unwrap();
        assert_error(run_with_value(rerun("retyped"), 1).await, 500, "cannot be decoded");
    })
    .await;
}

#[tokio::test]
async fn max_result_size_is_configurable() {
    let client = create_client_with("memory://", |config| config.max_result_size = 3);
    assert_eq!(run_with_value(build_request(&client, "k"), 1000).await, Ok(1000));
    assert_error(run_with_value(build_request(&client, "k"), 1).await, 500, "max_result_size=3");
}

#[test]
fn a_stored_value_that_cannot_be_decoded_is_logged() {
    isolate_in_child(|| {
        let (log, client) = (CapturedLog::install(), client("memory://"));
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            run_with_value(build_request(&client, "k"), true).await.unwrap();
            run_with_value(build_request(&client, "k"), 1).await.unwrap_err();
            log.wait_for_text("cannot be decoded").await;
        });
    });
}

#[tokio::test]
async fn another_fingerprint_is_a_mismatch() {
    run_on_both_backends(async |first, second| {
        let request = |client, cents: u32| build_request(client, "k").fingerprint(&(cents, "EUR"));
        let call = request(first, 1999).try_run(async {
            assert_error(run_with_value(request(second, 5), 1).await, 422, "fingerprint");
            Ok::<_, LockError>(7)
        });
        assert_eq!(call.await, Ok(7));
        let calls = [5, 1999, 6, 1999].map(|cents| run_with_value(request(second, cents), 1));
        let mismatch = testing::mismatch("REDIS_LOCK_k");
        let expected = [Err(mismatch.clone()), Ok(7), Err(mismatch.clone()), Ok(7)];
        assert_eq!(join_all(calls).await, expected);
        assert_eq!(tonic::Status::from(mismatch).code(), tonic::Code::InvalidArgument);
    })
    .await;
}

#[tokio::test]
async fn a_record_excludes_no_other_call_and_forget_deletes_it() {
    run_on_both_backends(async |first, second| {
        assert_eq!(second.forget("k").await, Ok(false));
        assert_eq!(run_with_value(build_request(first, "k"), 1).await, Ok(1));
        let guard = second.lock("k").await.unwrap();
        assert_eq!(run_with_value(build_request(first, "k"), 2).await, Ok(1));
        guard.unlock().await.unwrap();
        assert_eq!(second.list("*").await, Ok(vec![]));
        assert_eq!(second.forget("k").await, Ok(true));
        assert_eq!(run_with_value(build_request(first, "k"), 3).await, Ok(3));
    })
    .await;
}

#[tokio::test]
async fn a_value_is_replayed_after_a_background_release_and_during_hold_at_least() {
    run_on_both_backends(async |first, _| {
        let background = || build_request(first, "background").release(Release::Background);
        let kept = || build_request(first, "kept").hold_at_least(WAIT_TIMEOUT);
        for value in 1..4 {
            assert_eq!(run_with_value(background(), value).await, Ok(1));
            assert_eq!(run_with_value(kept(), value).await, Ok(1));
        }
    })
    .await;
}

#[tokio::test]
async fn a_retained_lock_stores_the_value_at_its_release() {
    run_on_both_backends(async |first, second| {
        let mut guard = None;
        let call = build_request(first, "k").try_run(async {
            guard = current().map(|held| held.retain());
            Ok::<_, LockError>(7)
        });
        assert_eq!(call.await, Ok(7));
        assert_busy(run_with_value(build_request(second, "k"), 1).await);
        guard.unwrap().unlock().await.unwrap();
        assert_eq!(run_with_value(build_request(second, "k"), 1).await, Ok(7));
    })
    .await;
}

#[tokio::test]
async fn a_record_expires_after_its_duration() {
    let server = Server::start();
    let client = server.client();
    let run_call = |value| run_with_value(client.lock("k").once(ms(300)), value);
    let until_expiry = async {
        assert_eq!(run_call(1).await, Ok(1));
        wait_until("the body runs again", async || run_call(2).await == Ok(2)).await;
    };
    assert!(measure_duration(until_expiry).await.1 >= ms(299));
}

#[tokio::test]
async fn the_record_of_a_body_that_outlasts_its_lease_and_duration_is_renewed() {
    run_on_both_backends(async |first, second| {
        let request = |client: &LockClient| client.lock("k").live_time(ms(900)).once(ms(700));
        let evicted = request(first).try_run(async {
            tokio::time::sleep(ms(1800)).await;
            second.force_unlock("k").await?;
            pending::<Result<u32, LockError>>().await
        });
        assert_error(evicted.await, 500, "was lost");
        assert_error(run_with_value(request(second), 1).await, 500, "did not return");
    })
    .await;
}

#[tokio::test]
async fn a_value_is_returned_during_an_outage_and_stored_after_it() {
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    let (first, second) = (client(&proxy.url()), server.client());
    let call = build_request(&first, "k").try_run(async {
        proxy.stall_traffic();
        Ok::<_, LockError>(7)
    });
    assert_eq!(call.await, Ok(7));
    assert_busy(run_with_value(build_request(&second, "k"), 1).await);
    proxy.close_connections();
    proxy.heal();
    assert_eq!(run_with_value(build_request(&second, "k").wait(WAIT_TIMEOUT), 1).await, Ok(7));
}

#[test]
fn blocking_calls_share_one_run_without_a_runtime() {
    let server = Server::start();
    let (clients, tracker) = ([server.client(), server.client()], ConcurrencyTracker::default());
    let run_call = |index: usize| {
        let request = build_request(&clients[index % 2], "k").wait(WAIT_TIMEOUT);
        request.try_run_blocking(|| {
            let _body = tracker.enter();
            Ok::<_, LockError>(index)
        })
    };
    let failed =
        build_request(&clients[0], "k").try_run_blocking(|| Err::<u32, _>(testing::lost("")));
    assert_eq!(failed, Err(testing::lost("")));
    let values = std::thread::scope(|scope| {
        let threads = [0, 1, 2, 3, 4, 5].map(|index| scope.spawn(move || run_call(index)));
        threads.map(|thread| thread.join().unwrap().unwrap())
    });
    assert_eq!((values, tracker.get_entry_count()), ([values[0]; 6], 1));
}

#[tokio::test]
async fn options_that_cannot_keep_the_promise_are_rejected() {
    let client = testing::client();
    let rejected_requests = [
        client.lock("k").shared().once(DAY),
        client.lock("k").permits(2).once(DAY),
        client.lock("k").every(DAY).once(DAY),
        client.lock_all(["a", "b"]).once(DAY),
        client.lock("k").once(ms(0)),
    ];
    for request in rejected_requests {
        assert_error(run_with_value(request, 1).await, 500, "setting: once");
    }
    let nested = client.lock("k").try_run(run_with_value(build_request(&client, "k"), 1));
    assert_busy(nested.await);
}

#[tokio::test]
async fn an_empty_key_part_is_an_invalid_key() {
    let client = testing::client();
    let key = || Key::new("payment").part(7).part("");
    assert_error(run_with_value(client.lock(key()).once(DAY), 1).await, 400, "empty");
    assert_eq!(client.lock(key()).run(async { 1 }).await, Ok(1));
}
