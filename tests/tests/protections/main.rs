//! The configuration options that strengthen or waive a protection, and the report of `check`.

use futures_util::future::join_all;
use redislock_core::{Config, LockClient, LockError, LockGuard, Protection};
use redislock_tests::*;

fn waive_protections(config: &mut Config) {
    (config.allow_eviction, config.replicas, config.restart_grace) = (true, 0.into(), ms(0).into());
}

/// Returns the protections that are off, and asserts that each is reported once.
async fn find_disabled_protections(client: &LockClient) -> Vec<Protection> {
    let report = client.check().await.unwrap();
    assert_eq!(report.protections.len(), 4);
    report.protections.iter().filter(|it| !it.is_on).map(|it| it.protection).collect()
}

#[tokio::test]
async fn check_reports_each_protection_that_a_setting_waives() {
    use Protection::{Eviction, Replicas, RestartDetection};

    let pair = Pair::start();
    assert_eq!(find_disabled_protections(&pair.primary.client()).await, []);
    pair.primary.run("ACL SETUSER app on >pw ~* &* +@all -info");
    let url = format!("redis://app:pw@127.0.0.1:{}", pair.primary.port);
    let disabled = find_disabled_protections(&create_client_with(&url, waive_protections)).await;
    assert_eq!(disabled, [Eviction, Replicas, RestartDetection]);
}

#[tokio::test]
async fn a_restart_grace_of_one_lease_also_excludes_a_new_client() {
    let server = Server::start();
    let create_client = |url: &str| {
        create_client_with(url, |it| (it.live_time, it.restart_grace) = (ms(6000), ms(6000).into()))
    };
    let route = Proxy::to(server.port);
    let holder = create_client(&route.url());
    assert_error(holder.lock("k0").await, 503, "restart_grace");
    let acquire = |index| holder.lock(format!("k{index}")).wait(WAIT_TIMEOUT).acquire();
    let guards: Vec<_> = join_all((0..1000).map(acquire)).await.into_iter().flatten().collect();

    // The server restarts without data, and the new client reaches it before the holder does.
    route.stall_traffic();
    server.restart();
    let rival = create_client(&server.url());
    assert_error(rival.lock("k0").await, 503, "restart_grace");
    route.heal();
    assert_busy(rival.lock("k0").wait(ms(8000)).await);
    let results = join_all(guards.into_iter().map(LockGuard::unlock)).await;
    assert_eq!(results.into_iter().flatten().count(), 1000);
}

#[tokio::test]
async fn with_protections_waived_a_sharding_proxy_still_excludes() {
    let shards = [Server::start(), Server::start()];
    let proxy = CommandProxy::start_sharding(&shards.each_ref().map(|shard| shard.port));
    let [holder, rival] = [(); 2].map(|()| create_client_with(&proxy.url(), waive_protections));
    let keys = || (0..10).map(|index| format!("k{index}"));
    let guard = holder.lock_all(keys()).await.unwrap();
    assert_eq!(shards.each_ref().map(|shard| shard.list_lock_keys().len()), [5, 5]);
    for key in keys() {
        assert_busy(rival.lock(key).await);
    }
    guard.unlock().await.unwrap();
}

#[tokio::test]
async fn the_value_of_a_once_call_reaches_the_replica_before_the_call_returns() {
    let pair = Pair::start();
    pair.link.set_round_trip(ms(400));
    let pay = async |server: &Server, receipt: u32| {
        let client = server.client();
        let request = client.lock("payment").wait(SHORT_TIMEOUT).once(ms(60_000));
        request.try_run(async { Ok::<_, LockError>(receipt) }).await
    };
    assert_eq!(pay(&pair.primary, 1).await, Ok(1));
    pair.fail_over();
    assert_eq!(pay(&pair.replica, 2).await, Ok(1));
}
