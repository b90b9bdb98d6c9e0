//! A server restarts under held locks.

use futures_util::future::join_all;
use redislock_core::{LockClient, LockGuard};
use redislock_tests::*;

async fn acquire_range(client: &LockClient, indexes: std::ops::Range<usize>) -> Vec<LockGuard> {
    join_all(indexes.map(async |index| acquire_with_wait(client, &format!("k{index}")).await)).await
}

async fn restart_under_1000_locks(saves_snapshot: bool) {
    let server = Server::start();
    let (holder, rival) = (server.client(), server.client());
    rival.check().await.unwrap();
    // The snapshot has stale holders of some keys, current holders of some, and lacks the rest.
    let stale = acquire_range(&rival, 0..300).await;
    let mut guards = acquire_range(&holder, 300..600).await;
    if saves_snapshot {
        server.run("SAVE");
    }
    assert!(join_all(stale.into_iter().map(LockGuard::unlock)).await.iter().all(Result::is_ok));
    guards.extend(acquire_range(&holder, 0..300).await);
    guards.extend(acquire_range(&holder, 600..1000).await);

    server.restart();
    let attempts =
        (0..1000).step_by(10).map(|index| rival.lock(format!("k{index}")).wait(ms(4000)));
    join_all(attempts.map(IntoFuture::into_future)).await.into_iter().for_each(assert_busy);

    assert_eq!(server.list_lock_keys().len(), 1000);
    let greatest_token = guards.iter().map(LockGuard::token).max().unwrap();
    let results = join_all(guards.into_iter().map(LockGuard::unlock)).await;
    assert_eq!(results.into_iter().find(Result::is_err), None);
    assert!(acquire_range(&rival, 0..1000).await.iter().all(|it| it.token() > greatest_token));
}

#[tokio::test]
async fn holders_keep_1000_locks_through_a_restart_without_data() {
    restart_under_1000_locks(false).await;
}

#[tokio::test]
async fn holders_keep_1000_locks_through_a_restart_from_a_snapshot() {
    restart_under_1000_locks(true).await;
}

#[tokio::test]
async fn a_new_client_waits_for_holders_after_a_restart_with_data() {
    let server = Server::with("user app on >pw ~* resetchannels +@all");
    server.run("SET cached 1");
    server.run("SAVE");
    // This holder has no subscription whose end would announce the restart.
    let holder = client(&format!("redis://app:pw@127.0.0.1:{}", server.port));
    let guard = acquire_with_wait(&holder, "k").await;
    server.restart();
    assert_busy(server.client().lock("k").wait(ms(4000)).await);
    guard.unlock().await.unwrap();
}

#[tokio::test]
async fn a_new_empty_server_delays_no_client() {
    let server = Server::start();
    let clients = [server.client(), server.client(), server.client()];
    for (index, client) in clients.iter().enumerate() {
        let (result, elapsed) = measure_duration(client.lock(format!("k{index}"))).await;
        assert!(result.is_ok() && elapsed < ms(1000), "{result:?} after {elapsed:?}");
    }
}

#[tokio::test]
async fn a_holder_that_reconnects_after_the_grace_period_has_lost_its_lock() {
    let server = Server::start();
    let (route, rival) = (Proxy::to(server.port), server.client());
    rival.check().await.unwrap();
    let guard = client(&route.url()).lock("k").await.unwrap();
    route.stall_traffic();
    server.restart();
    acquire_with_wait(&rival, "k").await.unlock().await.unwrap();
    wait_until_blocking("every estimate of the grace period has ended", || {
        server.info("uptime_in_seconds").parse::<u32>().unwrap() > 3
    });
    route.heal();
    tokio::time::timeout(SHORT_TIMEOUT, guard.lost()).await.unwrap();
    assert!(server.list_lock_keys().is_empty());
}
