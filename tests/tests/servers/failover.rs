//! Replicas that are promoted or cannot confirm.

use std::io::Write;
use std::net::TcpStream;

use redislock_tests::*;

#[tokio::test]
async fn every_connection_follows_a_name_that_moves_to_the_promoted_replica() {
    let pair = Pair::start();
    let client = client(&pair.address.url());
    let held = client.lock("held").await.unwrap();
    wait_for_subscribers(&pair.primary, 1).await;

    let (demoted, promoted, link) = (&pair.primary, &pair.replica, Proxy::to(pair.replica.port));
    promoted.run("REPLICAOF NO ONE");
    demoted.run(&format!("REPLICAOF 127.0.0.1 {}", link.port));
    wait_for_replication(promoted, demoted);
    pair.address.set_target(promoted.port);
    acquire_with_wait(&client, "k").await.unlock().await.unwrap();

    wait_for_subscribers(promoted, 1).await;
    wait_for_subscribers(demoted, 0).await;
    // The harness's own connection is the only client left.
    wait_until("the old connections close", async || {
        demoted.query::<String>("CLIENT LIST TYPE normal").lines().count() == 1
    })
    .await;
    link.stall_traffic();
    assert_error(client.lock("unconfirmed").await, 503, "0 of 1 replicas");
    held.unlock().await.unwrap();
}

#[tokio::test]
async fn a_promotion_beside_a_live_primary_leaves_one_holder() {
    let pair = Pair::start();
    let connected = client(&pair.address.url());
    connected.check().await.unwrap();
    pair.replica.run("REPLICAOF NO ONE");
    pair.address.set_target(pair.replica.port);
    let _holder = client(&pair.address.url()).lock("k").await.unwrap();
    assert_busy(connected.lock("k").wait(ms(4000)).await);
}

#[tokio::test]
async fn a_name_that_moves_some_time_after_the_promotion_is_followed() {
    let pair = Pair::start();
    let client = client(&pair.address.url());
    client.check().await.unwrap();
    pair.replica.run("REPLICAOF NO ONE");
    acquire_with_wait(&client, "k").await.unlock().await.unwrap();
    pair.address.set_target(pair.replica.port);
    wait_for_subscribers(&pair.replica, 1).await;
    let guard = acquire_with_wait(&client, "k").await;
    assert_eq!(pair.replica.list_lock_keys(), [guard.key()]);
}

#[tokio::test]
async fn a_loading_replica_does_not_stop_grants() {
    let primary = Server::with("rdbcompression no");
    let populate = "for index = 1, 5000 do redis.call('SET', index, string.rep('x', 8000)) end";
    primary.try_call::<()>(&["EVAL", populate, "0"]).unwrap();
    let replica = Server::with("key-load-delay 4000");
    replica.run(&format!("REPLICAOF 127.0.0.1 {}", primary.port));
    wait_until_blocking("the replica loads", || {
        replica.info("loading") == "1" && primary.info("slave0").contains("state=online")
    });
    let client = primary.client();
    acquire_with_wait(&client, "k").await.unlock().await.unwrap();
    client.lock("k").await.unwrap().unlock().await.unwrap();
    assert_eq!(replica.info("loading"), "1");
}

#[tokio::test]
async fn a_backup_tool_is_not_a_replica() {
    let primary = Server::start();
    let mut backup = TcpStream::connect(("127.0.0.1", primary.port)).unwrap();
    backup.write_all(b"SYNC\r\n").unwrap();
    wait_until_blocking("it is attached", || primary.info("slave0").contains("state=online"));
    primary.client().lock("k").await.unwrap().unlock().await.unwrap();
}

#[tokio::test]
async fn a_holder_outlasts_the_death_of_the_only_replicas_host() {
    let pair = Pair::start();
    let client = client(&pair.address.url());
    let held = client.lock("held").await.unwrap();
    pair.link.stall_traffic();
    let result = client.lock("k").await;
    assert!(
        format!("{result:?}").contains(&format!("127.0.0.1:{}", pair.replica.port)),
        "{result:?}"
    );
    assert_error(result, 503, "repl-timeout");

    pair.primary.run("CONFIG SET repl-timeout 2");
    client.lock("k").wait(WAIT_TIMEOUT).await.unwrap().unlock().await.unwrap();
    held.unlock().await.unwrap();
}

#[tokio::test]
async fn an_unreplicated_release_is_repeated_after_further_calls_and_a_failover() {
    let pair = Pair::start();
    let client = client(&pair.address.url());
    let guard = client.lock("k").await.unwrap();
    pair.link.stall_traffic();
    guard.unlock().await.unwrap();
    assert_error(client.lock("other").await, 503, "0 of 1 replicas");
    assert_eq!(pair.replica.list_lock_keys().len(), 1);
    pair.fail_over();
    drop(acquire_with_wait(&pair.replica.client(), "k").await);
}

#[tokio::test]
async fn a_replica_without_permission_for_wait_is_a_configuration_error() {
    let pair = Pair::start();
    pair.primary.run("ACL SETUSER app on >pw ~* &* +@all -wait");
    let url = format!("redis://app:pw@127.0.0.1:{}", pair.primary.port);
    let refused = client(&url);
    assert_error(refused.lock("k").await, 500, "+wait");
    wait_until_blocking("the grant is undone", || pair.primary.list_lock_keys().is_empty());
    drop(create_client_with(&url, |config| config.replicas = 0.into()).lock("k").await.unwrap());
}
