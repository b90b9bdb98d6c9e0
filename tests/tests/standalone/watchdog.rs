//! Lease renewal, and lock loss when renewal fails.

use std::future::pending;
use std::thread;
use std::time::Instant;

use futures_util::future::join_all;
use redislock_core::{LockClient, LockError, current, redis_lock};
use redislock_tests::*;

#[tokio::test]
async fn the_lock_survives_an_outage_shorter_than_its_lease() {
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    let guard = client(&proxy.url()).lock("k").live_time(ms(2400)).await.unwrap();
    proxy.stall_traffic();
    tokio::time::sleep(ms(1200)).await;
    proxy.close_connections();
    proxy.heal();
    assert_busy(server.client().lock("k").wait(ms(2400)).await);
    guard.unlock().await.unwrap();
}

#[tokio::test]
async fn the_lock_survives_a_connection_that_becomes_unresponsive() {
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    let guard = client(&proxy.url()).lock("k").live_time(ms(1500)).await.unwrap();
    assert_busy(server.client().lock("k").wait(ms(700)).await);
    proxy.stall_connections();
    assert_busy(server.client().lock("k").wait(ms(3000)).await);
    assert!(guard.is_held());
}

#[tokio::test]
async fn the_lock_survives_a_body_that_blocks_the_only_executor_thread() {
    let server = Server::start();
    let (client, other) = (server.client(), server.client());
    let body = async {
        let competitor = thread::spawn(move || other.lock("k").wait(ms(2000)).acquire_blocking());
        assert_busy(competitor.join().unwrap());
        current().unwrap().is_held()
    };
    assert!(client.lock("k").live_time(ms(900)).run(body).await.unwrap());
}

#[tokio::test]
async fn a_partitioned_holder_stops_before_the_next_starts() {
    let (server, tracker) = (Server::start(), ConcurrencyTracker::default());
    let proxy = Proxy::to(server.port);
    let first =
        client(&proxy.url()).lock("k").live_time(ms(2000)).run(tracker.track_sleep(WAIT_TIMEOUT));
    let second = async {
        wait_until("the first body runs", async || tracker.get_active_count() == 1).await;
        proxy.stall_traffic();
        let guard = acquire_with_wait(&server.client(), "k").await;
        tracker.enter();
        guard
    };
    let (first, successor) = tokio::join!(first, second);
    assert!(first.unwrap_err().body_started());
    assert_eq!(tracker.get_peak_count(), 1);
    proxy.heal();
    assert_busy(server.client().lock("k").wait(ms(700)).await);
    successor.unlock().await.expect("the late release did not delete the successor's key");
}

#[tokio::test]
async fn a_deleted_key_is_detected_at_the_next_renewal_and_not_recreated() {
    let server = Server::start();
    let body = async {
        server.run("DEL REDIS_LOCK_k");
        pending::<()>().await;
    };
    let (result, elapsed) =
        measure_duration(server.client().lock("k").live_time(ms(3000)).run(body)).await;
    assert_error(result, 500, "\"REDIS_LOCK_k\" was lost");
    assert!(elapsed < ms(2000), "{elapsed:?}");
    assert!(server.list_lock_keys().is_empty());
}

#[tokio::test]
async fn unlock_reports_a_loss_that_the_client_had_not_detected() {
    let server = Server::start();
    let client = server.client();
    client.check().await.unwrap();
    let first = client.lock("k").await.unwrap();
    server.run("DEL REDIS_LOCK_k");
    let second = server.client().lock("k").await.unwrap();
    assert_error(first.unlock().await, 500, "lost");
    second.unlock().await.unwrap();
}

#[tokio::test]
async fn a_body_that_may_finish_keeps_its_result() {
    #[redis_lock("k", global, client = client, on_lost = "finish", watchdog = false, live_time = 100)]
    async fn finish_after_loss(client: &LockClient) -> Result<bool, LockError> {
        current().unwrap().lost().await;
        tokio::task::yield_now().await;
        Ok(current().unwrap().is_held())
    }
    #[redis_lock("p", global, client = client, watchdog = false, live_time = "100ms")]
    fn finish_blocking_after_loss(client: &LockClient) -> Result<u8, LockError> {
        wait_until_blocking("the lease has expired", || !current().unwrap().is_held());
        Ok(7)
    }

    let server = Server::start();
    assert_eq!(finish_after_loss(&server.client()).await, Ok(false));
    assert_eq!(finish_blocking_after_loss(&server.client()), Ok(7));
}

#[tokio::test]
async fn a_body_is_not_polled_again_after_its_lease() {
    let (server, tracker) = (Server::start(), ConcurrencyTracker::default());
    let body = async {
        thread::sleep(ms(400));
        tokio::task::yield_now().await;
        tracker.enter();
    };
    let result = server.client().lock("k").watchdog(false).live_time(ms(300)).run(body).await;
    assert_error(result, 500, "lost");
    assert_eq!(tracker.get_entry_count(), 0);
}

#[tokio::test]
async fn bodies_that_end_on_the_renewal_tick_are_not_lost() {
    let server = Server::start();
    let client = server.client();
    client.check().await.unwrap();
    let call = async |n: u64| {
        tokio::time::sleep(ms(n / 4)).await;
        let requested_at = Instant::now();
        let guard = client.lock(n.to_string()).live_time(ms(3000)).await?;
        tokio::time::sleep_until((requested_at + ms(998 + n % 5)).into()).await;
        guard.unlock().await
    };
    let results = join_all((0..3000).map(call)).await;
    assert_eq!(results.into_iter().find(Result::is_err), None);
}
