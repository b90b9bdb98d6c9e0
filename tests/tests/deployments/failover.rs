//! Mutual exclusion across the failover of a primary.

use std::time::Instant;

use redislock_core::{Config, LockGuard, Replicas};
use redislock_tests::*;

/// Stalls replication, acquires a lock, fails over, and acquires it again from another client.
async fn count_holders_after_failover(replicas: Replicas) -> usize {
    let pair = Pair::start();
    let client = || create_client_with(&pair.address.url(), |config| config.replicas = replicas);
    let first = client();
    first.check().await.unwrap();
    pair.link.stall_traffic();
    let before = first.lock("k").await;
    // The first client is partitioned from the new primary.
    pair.fail_over();
    pair.address.stall_traffic();
    let after = create_client_with(&pair.replica.url(), |config| config.replicas = replicas)
        .lock("k")
        .await;
    [&before, &after].into_iter().flatten().filter(|guard| guard.is_held()).count()
}

#[tokio::test]
async fn a_failover_causes_two_holders_only_without_replica_confirmation() {
    assert_eq!(count_holders_after_failover(0.into()).await, 2);
    assert_eq!(count_holders_after_failover(Config::default().replicas).await, 1);
}

#[tokio::test]
async fn an_unconfirmed_grant_is_rolled_back_and_an_unconfirmed_renewal_extends_no_lease() {
    let pair = Pair::start();
    let client = client(&pair.address.url());
    assert_eq!(client.check().await.unwrap().servers[0].confirming_replicas, 1);
    let held = client.lock("held").live_time(ms(1500)).await.unwrap();
    pair.link.stall_traffic();
    assert_error(client.lock("k").await, 503, "0 of 1 replicas");
    tokio::time::timeout(SHORT_TIMEOUT, held.lost()).await.unwrap();
    drop(held);
    wait_until_blocking("both keys are deleted", || pair.primary.list_lock_keys().is_empty());

    pair.link.close_connections();
    acquire_with_wait(&client, "k")
        .await
        .unlock()
        .await
        .expect("no replica is up, so none is needed");
    let strict_client =
        create_client_with(&pair.address.url(), |config| config.replicas = 1.into());
    assert_error(strict_client.lock("k").await, 503, "0 of 1 replicas");
}

#[tokio::test]
async fn a_release_that_the_replica_missed_is_repeated() {
    let pair = Pair::start();
    let client = client(&pair.address.url());
    let guard = client.lock("k").await.unwrap();
    pair.link.stall_traffic();
    guard.unlock().await.unwrap();
    assert_eq!(pair.replica.list_lock_keys().len(), 1);
    pair.fail_over();
    wait_until_blocking("the key is free", || pair.replica.list_lock_keys().is_empty());
}

#[derive(Clone, Copy, Debug)]
enum Failure {
    Crashed,
    Frozen,
    Demoted,
}

/// Holds a lock through a failover, while a competitor waits for it.
async fn hold_through_failovers(deployment: Deployment, failures: &[Failure]) {
    let stack = Stack::start(deployment);
    let (client, competitor) = (stack.client(), stack.client());
    for failure in failures {
        let guard: LockGuard =
            client.lock("{a}held").live_time(ms(15_000)).wait(SHORT_TIMEOUT).await.unwrap();
        let waiter = tokio::spawn(competitor.lock("{a}held").wait(4 * WAIT_TIMEOUT).acquire());
        wait_for_waiters(&client, "{a}held", 1).await;
        let primary = stack.find_primary(guard.key());
        let (server, replicas) = (&stack.servers[primary], stack.find_replicas(primary));
        match (failure, stack.sentinels.first()) {
            (Failure::Crashed, _) => server.kill(),
            (Failure::Frozen, _) => server.freeze(),
            (Failure::Demoted, Some(sentinel)) => sentinel.run("SENTINEL FAILOVER main"),
            (Failure::Demoted, None) => stack.servers[replicas[0]].run("CLUSTER FAILOVER"),
        }
        let promoted = || replicas.iter().find(|replica| stack.is_primary(**replica));
        wait_until("a replica is promoted", async || promoted().is_some()).await;
        let promotion = Instant::now();
        wait_until("a new call succeeds on it", async || {
            let is_on_new_primary =
                async { stack.servers[*promoted().unwrap()].list_lock_keys().len() == 2 };
            client.lock("{a}new").run(is_on_new_primary).await == Ok(true)
        })
        .await;
        assert!(promotion.elapsed() < ms(2000), "{failure:?}: {:?}", promotion.elapsed());

        if server.is_running() {
            server.resume()
        } else {
            server.restart()
        }
        let (mut ttl, new_primary) = (u64::MAX, &stack.servers[*promoted().unwrap()]);
        let renewed = async || {
            let before =
                std::mem::replace(&mut ttl, new_primary.query(&format!("PTTL {}", guard.key())));
            before < ttl
        };
        wait_until("the lock is renewed there", renewed).await;
        assert!(!waiter.is_finished(), "{failure:?}");
        let token = guard.token();
        guard.unlock().await.unwrap();
        assert!(waiter.await.unwrap().unwrap().token() > token);
        stack.wait_until_converged();
    }
}

#[tokio::test]
async fn sentinel_keeps_a_lock_when_the_primary_crashes() {
    hold_through_failovers(Deployment::Sentinel, &[Failure::Crashed]).await;
}

#[tokio::test]
async fn sentinel_keeps_a_lock_when_the_primary_freezes_or_is_demoted() {
    hold_through_failovers(Deployment::Sentinel, &[Failure::Frozen, Failure::Demoted]).await;
}

#[tokio::test]
async fn a_cluster_keeps_a_lock_when_a_primary_crashes_freezes_or_is_demoted() {
    hold_through_failovers(
        Deployment::Cluster,
        &[Failure::Demoted, Failure::Crashed, Failure::Frozen],
    )
    .await;
}

#[tokio::test]
async fn a_demoted_primary_that_still_accepts_writes_grants_nothing() {
    let stack = Stack::start(Deployment::Sentinel);
    // This client gets no reply from its Sentinels, so it never detects the failover.
    let proxies: Vec<_> = stack.sentinels.iter().map(|sentinel| Proxy::to(sentinel.port)).collect();
    let hosts: Vec<_> = proxies.iter().map(|proxy| format!("127.0.0.1:{}", proxy.port)).collect();
    let stale = client(&format!("redis+sentinel://{}/main", hosts.join(",")));
    stale.check().await.unwrap();
    proxies.iter().for_each(Proxy::stall_traffic);
    stack.sentinels[0].run("SENTINEL FAILOVER main");
    wait_until_blocking("the old primary has no replica", || {
        stack.servers[0].info("connected_slaves") == "0"
    });
    assert_error(stale.lock("k").wait(ms(1500)).await, 503, "replicas confirmed");
    assert!(stack.is_primary(0));
}

#[tokio::test]
async fn sentinels_have_their_own_password_and_name_their_errors() {
    let primary = Server::with("requirepass data");
    let sentinel = Server::with(&format!(
        "requirepass watch\nsentinel monitor main 127.0.0.1 {} 1\nsentinel auth-pass main data",
        primary.port
    ));
    let url = format!("redis+sentinel://:data@127.0.0.1:{}/main", sentinel.port);
    let with_password = |config: &mut Config| config.sentinel_password = Some("watch".into());
    create_client_with(&url, with_password).check().await.unwrap();
    assert_error(client(&url).lock("k").await, 503, "NOAUTH");
    assert_error(
        create_client_with(&format!("{url}x"), with_password).lock("k").await,
        503,
        "\"mainx\"",
    );
}
