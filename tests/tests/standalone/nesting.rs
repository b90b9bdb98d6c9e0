//! Re-entry: which nested calls, tasks and threads inherit a held lock.

use std::thread;

use rayon::prelude::*;
use redislock_core::{LockClient, LockError, current, redis_lock};
use redislock_tests::*;

#[redis_lock("k", global, client = client)]
async fn get_token(client: &LockClient) -> Result<u64, LockError> {
    Ok(current().unwrap().token())
}

#[redis_lock("k", global, blocked, timeout = SHORT_TIMEOUT, client = client)]
async fn run_tracked_body(
    client: &LockClient,
    tracker: &ConcurrencyTracker,
) -> Result<(), LockError> {
    tracker.track_sleep(ms(5)).await;
    Ok(())
}

#[tokio::test]
async fn an_inner_call_re_enters_with_the_same_token() {
    let server = Server::start();
    let (client, other) = (server.client(), server.client());
    let body = async {
        assert_eq!(get_token(&client).await, Ok(current().unwrap().token()));
        assert_busy(get_token(&other).await);
        assert_eq!(
            client.lock("x").run(async { current().unwrap().key().to_owned() }).await.unwrap(),
            "REDIS_LOCK_x"
        );
        assert_eq!(current().unwrap().key(), "REDIS_LOCK_k");
    };
    client.lock("k").run(body).await.unwrap();
    assert!(current().is_none() && server.list_lock_keys().is_empty());
    let _unscoped_guard = client.lock("k").await.unwrap();
    assert_busy(get_token(&client).await);
}

#[tokio::test]
async fn concurrent_calls_contend_with_and_without_an_enclosing_lock() {
    let (server, tracker) = (Server::start(), ConcurrencyTracker::default());
    let client = server.client();
    let run_both = async || {
        tokio::try_join!(run_tracked_body(&client, &tracker), run_tracked_body(&client, &tracker))
    };
    run_both().await.unwrap();
    client.lock("k").try_run(run_both()).await.unwrap();
    assert_eq!((tracker.get_peak_count(), tracker.get_entry_count()), (1, 4));
    let racing = async { tokio::join!(run_tracked_body(&client, &tracker), get_token(&client)).1 };
    assert_busy(client.lock("k").run(racing).await.unwrap());
}

#[tokio::test]
async fn spawned_tasks_and_threads_do_not_inherit_the_lock() {
    let server = Server::start();
    let client = server.client();
    let body = async {
        let spawned = client.clone();
        assert_busy(tokio::spawn(async move { get_token(&spawned).await }).await.unwrap());
        let request = client.lock("k").reentrant(true);
        assert_busy(thread::spawn(|| request.acquire_blocking()).join().unwrap());
    };
    client.lock("k").run(body).await.unwrap();
}

#[test]
fn a_body_that_changes_threads_is_still_the_holder() {
    let server = Server::start();
    let (client, tracker) = (server.client(), ConcurrencyTracker::default());
    let mut call = Box::pin(client.lock("k").run(async {
        tracker.enter();
        wait_until("it has moved", async || thread::current().name() == Some("second")).await;
        get_token(&client).await
    }));
    let runtime = tokio::runtime::Runtime::new().unwrap();
    runtime.block_on(async {
        tokio::select! {
            _ = &mut call => unreachable!(),
            () = wait_until("the body runs", async || tracker.get_entry_count() == 1) => {}
        }
        assert_busy(get_token(&client).await);
    });
    thread::scope(|scope| {
        let second = thread::Builder::new().name("second".into());
        let second_thread = second.spawn_scoped(scope, || runtime.block_on(call));
        second_thread.unwrap().join().unwrap().unwrap().unwrap();
    });
}

#[test]
fn a_job_that_rayon_steals_does_not_re_enter() {
    #[redis_lock("k", global, client = client)]
    fn run_job(client: &LockClient, tracker: &ConcurrencyTracker) -> Result<(), LockError> {
        let _body = tracker.enter();
        rayon::yield_now();
        Ok(())
    }

    let (server, tracker) = (Server::start(), ConcurrencyTracker::default());
    let client = server.client();
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    let jobs =
        || (0..64).into_par_iter().with_max_len(1).filter(|_| run_job(&client, &tracker).is_err());
    assert!(pool.install(|| jobs().count()) > 0, "jobs ran on the holder's stack");
    assert_eq!(tracker.get_peak_count(), 1);
}

#[tokio::test]
async fn a_call_that_would_deadlock_with_its_caller_returns_busy_immediately() {
    let server = Server::start();
    let client = server.client();
    let create_request = || client.lock("k").wait(WAIT_TIMEOUT);
    let all = async {
        assert_busy(create_request().try_run(create_request().reentrant(false)).await);
        assert_busy(create_request().shared().try_run(create_request()).await);
        assert_busy(create_request().try_run(create_request().hold_at_least(SHORT_TIMEOUT)).await);
        assert_busy(create_request().try_run_blocking(|| create_request().acquire_blocking()));
        create_request().try_run(create_request().shared().run(async {})).await.unwrap();
        create_request()
            .try_run_blocking(|| create_request().reentrant(true).run_blocking(|| ()))
            .unwrap();
    };
    assert!(measure_duration(all).await.1 < SHORT_TIMEOUT);
}

#[tokio::test]
async fn an_inner_guard_that_outlives_the_outer_call_keeps_the_key() {
    let server = Server::start();
    let client = server.client();
    let inner = client.lock("k").try_run(client.lock_all(["k", "l"])).await.unwrap();
    assert_busy(server.client().lock("k").await);
    inner.unlock().await.unwrap();
    assert!(server.list_lock_keys().is_empty());
}
