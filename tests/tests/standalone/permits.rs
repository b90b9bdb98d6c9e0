//! One client with more callers than permits.

use futures_util::future::join_all;
use redislock_tests::*;

#[tokio::test]
async fn a_long_running_holder_does_not_block_the_other_permits() {
    let server = Server::start();
    let (client, tracker) = (server.client(), ConcurrencyTracker::default());
    let permit = || client.lock("k").permits(3).wait(SHORT_TIMEOUT);
    let long_holder = permit().await.unwrap();
    let results = join_all((0..200).map(|_| permit().run(tracker.track_sleep(ms(1))))).await;
    assert_eq!((results.into_iter().find(Result::is_err), tracker.get_peak_count()), (None, 2));
    drop(long_holder);
    wait_until_idle(&client).await;
    assert_eq!(server.list_lock_keys(), [""; 0]);
}

#[tokio::test]
async fn overflow_waiters_have_no_queue_entry_and_still_time_out_cancel_and_shut_down() {
    let server = Server::start();
    let (client, other) = (server.client(), server.client());
    let writer = other.lock("k").await.unwrap();
    let waiter = |wait| tokio::spawn(client.lock("k").permits(2).wait(wait).acquire());
    let mut pending_waiters: Vec<_> = (0..10).map(|_| waiter(WAIT_TIMEOUT)).collect();
    wait_for_waiters(&other, "k", 2).await;

    let (result, elapsed) = measure_duration(waiter(ms(100))).await;
    assert_busy(result.unwrap());
    assert!(elapsed >= ms(100) && elapsed < SHORT_TIMEOUT);
    pending_waiters.drain(..3).for_each(|waiter| waiter.abort());
    drop(writer);
    let guards = join_all(pending_waiters.drain(..2)).await;
    assert!(guards.iter().all(|guard| matches!(guard, Ok(Ok(_)))));

    assert_eq!(client.shutdown(ms(0)).await, 2);
    for result in join_all(pending_waiters).await {
        assert_error(result.unwrap(), 503, "shutting down");
    }
    drop(guards);
    wait_until_idle(&client).await;
}

#[tokio::test]
async fn continuous_local_permit_requests_do_not_starve_a_writer() {
    let server = Server::start();
    let (client, other, tracker) =
        (server.client(), server.client(), ConcurrencyTracker::default());
    let permit_loops = join_all((0..20).map(async |_| {
        while client
            .lock("k")
            .permits(2)
            .wait(WAIT_TIMEOUT)
            .run(tracker.track_sleep(ms(1)))
            .await
            .is_ok()
        {}
    }));
    let writer = async {
        wait_until("the permit loops run", async || tracker.get_entry_count() > 50).await;
        other.lock("k").wait(SHORT_TIMEOUT).run(async { tracker.get_active_count() }).await
    };
    tokio::select! {
        active_count = writer => assert_eq!(active_count, Ok(0)),
        _ = permit_loops => panic!("a permit loop failed"),
    }
}

#[tokio::test]
async fn every_waiter_receives_a_configuration_error_immediately() {
    let server = Server::with("maxmemory 100mb\nmaxmemory-policy allkeys-lru");
    let client = server.client();
    let waiters =
        join_all((0..1000).map(|_| client.lock("k").permits(2).wait(WAIT_TIMEOUT).acquire()));
    for result in tokio::time::timeout(SHORT_TIMEOUT, waiters).await.unwrap() {
        assert_error(result, 500, "noeviction");
    }
}
