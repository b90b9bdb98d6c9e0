//! Waits end at their timeout, and no wake-up is missed.

use std::pin::pin;

use redislock_core::LockClient;
use redislock_tests::*;

#[tokio::test]
async fn a_wait_ends_at_its_timeout_and_does_not_shorten_the_lease() {
    let server = Server::start();
    let (client, other) = (server.client(), server.client());
    let holder = other.lock("k").await.unwrap();
    let request = || client.lock("k").live_time(ms(400)).watchdog(false);
    let (refused, elapsed) = measure_duration(request().wait(ms(1200))).await;
    assert_busy(refused);
    assert!((ms(1200)..ms(1700)).contains(&elapsed), "{elapsed:?}");

    let waiter = tokio::spawn(request().wait(std::time::Duration::MAX).acquire());
    tokio::time::sleep(ms(1200)).await;
    holder.unlock().await.unwrap();
    let guard = waiter.await.unwrap().unwrap();
    let ((), lease_duration) = measure_duration(guard.lost()).await;
    assert!(lease_duration > ms(300), "{lease_duration:?}");
}

#[tokio::test]
async fn a_lock_acquired_by_handoff_gets_its_full_lease() {
    let server = Server::start();
    let (client, other) = (server.client(), server.client());
    client.check().await.unwrap();
    let holder = other.lock("k").await.unwrap();
    wait_for_subscribers(&server, 2).await;
    let waiter = tokio::spawn(client.lock("k").wait(SHORT_TIMEOUT).acquire());
    wait_for_waiters(&other, "k", 1).await;
    drop(holder);
    let _guard = waiter.await.unwrap().unwrap();
    wait_until_blocking("the key has its full lease", || {
        server.query::<u64>("PTTL REDIS_LOCK_k") > 85_000
    });
}

/// Queues `client`, calls `inject_fault`, releases the lock and asserts a grant within 1 s.
async fn assert_wake_up(server: &Server, client: &LockClient, inject_fault: impl FnOnce()) {
    let other = server.client();
    let holder = other.lock("k").await.unwrap();
    let waiter = tokio::spawn(client.lock("k").wait(SHORT_TIMEOUT).acquire());
    wait_for_waiters(&other, "k", 1).await;
    inject_fault();
    holder.unlock().await.unwrap();
    let (guard, elapsed) = measure_duration(waiter).await;
    guard.unwrap().unwrap().unlock().await.unwrap();
    assert!(elapsed < ms(1000), "{elapsed:?}");
}

#[tokio::test]
async fn a_release_before_the_subscription_is_not_missed() {
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    let trap = proxy.hold(Flow::ToServer, "SUBSCRIBE");
    assert_wake_up(&server, &client(&proxy.url()), || {}).await;
    trap.wait_until_triggered().await;
}

#[tokio::test]
async fn a_killed_subscription_causes_no_missed_wake_up() {
    let server = Server::start();
    let client = server.client();
    client.check().await.unwrap();
    wait_for_subscribers(&server, 1).await;
    assert_wake_up(&server, &client, || server.run("CLIENT KILL TYPE pubsub")).await;
}

#[tokio::test]
async fn waiters_need_no_pub_sub() {
    let server = Server::with("user default on nopass ~* resetchannels +@all -@pubsub");
    assert_wake_up(&server, &server.client(), || {}).await;
}

#[tokio::test]
async fn a_waiter_gets_a_key_that_expires() {
    let server = Server::start();
    let _unrenewed = server.client().lock("k").watchdog(false).live_time(ms(1700)).await.unwrap();
    let (_guard, elapsed) = measure_duration(acquire_with_wait(&server.client(), "k")).await;
    assert!(elapsed < ms(2200), "{elapsed:?}");
}

#[tokio::test]
async fn an_unpolled_waiter_does_not_block_the_next_waiter() {
    let server = Server::start();
    let (client, other) = (server.client(), server.client());
    for next in [&client, &other] {
        let holder = acquire_with_wait(&other, "k").await;
        let mut parked = pin!(client.lock("k").wait(WAIT_TIMEOUT).acquire());
        assert!(futures_util::poll!(&mut parked).is_pending());
        wait_for_waiters(&other, "k", 1).await;
        holder.unlock().await.unwrap();
        acquire_with_wait(next, "k").await.unlock().await.unwrap();
        parked.await.expect("it is queued again").unlock().await.unwrap();
    }
}

#[tokio::test]
async fn continuous_local_calls_do_not_starve_another_client() {
    let server = Server::start();
    let (busy_client, other) = (server.client(), server.client());
    let acquire_in_loop = |_| async {
        loop {
            busy_client.lock("k").wait(WAIT_TIMEOUT).run(tokio::task::yield_now()).await.unwrap();
        }
    };
    let other_calls = async {
        for _ in 0..50 {
            acquire_with_wait(&other, "k").await.unlock().await.unwrap();
        }
    };
    tokio::select! {
        _ = futures_util::future::join_all((0..8).map(acquire_in_loop)) => unreachable!(),
        () = other_calls => {}
    }
}

#[tokio::test]
async fn a_dropped_guard_does_not_block_the_next_acquire_of_its_client() {
    let server = Server::start();
    let client = server.client();
    let mut previous_token = 0;
    for _ in 0..2000 {
        let token = client.lock("k").await.unwrap().token();
        assert!(previous_token < token && token < 1 << 53);
        previous_token = token;
    }
}
