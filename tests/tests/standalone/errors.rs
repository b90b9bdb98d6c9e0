//! Only a held key is `Busy`, and every other error names its cause.

use futures_util::future::join_all;
use redislock_tests::*;

#[tokio::test]
async fn a_stopped_server_is_unavailable_at_once() {
    let server = Server::start();
    let connected_client = server.client();
    connected_client.check().await.unwrap();
    server.kill();
    for client in [connected_client, server.client()] {
        let (result, elapsed) = measure_duration(client.lock("k")).await;
        assert_error(result, 503, &format!("127.0.0.1:{}", server.port));
        assert!(elapsed < ms(1000), "{elapsed:?}");
    }
}

#[tokio::test]
async fn every_call_to_an_unresponsive_server_fails_within_both_timeouts() {
    let server = Server::start();
    let connected_client = server.client();
    connected_client.check().await.unwrap();
    server.freeze();
    for client in [connected_client, server.client()] {
        let calls = (0..40).map(|n| measure_duration(client.lock((n % 4).to_string()).blocked()));
        for (result, elapsed) in join_all(calls).await {
            assert_error(result, 503, &server.port.to_string());
            assert!(elapsed <= ms(500 + 2000), "{elapsed:?}");
        }
    }
}

#[tokio::test]
async fn an_authentication_error_names_its_cause_and_omits_the_password() {
    let server = Server::with("requirepass correct");
    let wrong = client(&format!("redis://:hunter2@127.0.0.1:{}", server.port));
    let result = wrong.lock("k").await;
    assert!(!format!("{result:?} {wrong:?}").contains("hunter2"));
    assert_error(result, 503, "WRONGPASS");
    assert_error(server.client().lock("k").await, 503, "NOAUTH");
}

#[tokio::test]
async fn a_server_at_maxmemory_refuses_new_locks_and_still_renews_and_releases() {
    let server = Server::start();
    let client = server.client();
    let exclusive = client.lock("exclusive").live_time(ms(900)).await.unwrap();
    let reader = || client.lock("read").shared().live_time(ms(900));
    let readers = [reader().await.unwrap(), reader().await.unwrap()];
    server.run("CONFIG SET maxmemory 1");
    assert_error(client.lock("new").await, 503, "OOM");
    tokio::time::sleep(ms(1800)).await;
    for guard in readers.into_iter().chain([exclusive]) {
        let (released, refused) = tokio::join!(guard.unlock(), client.lock("new").acquire());
        released.unwrap();
        // The acquire may follow the release in one script call, which OOM no longer aborts.
        assert!(refused.err().is_none_or(|error| error.to_string().contains("OOM")));
    }
    wait_until_blocking("all keys are free", || server.list_lock_keys().is_empty());
}

#[tokio::test]
async fn an_evicting_server_is_refused_with_an_error_that_names_both_fixes() {
    let server = Server::with("maxmemory 100mb\nmaxmemory-policy allkeys-lfu");
    for expected_text in ["allkeys-lfu", "noeviction", "allow_eviction"] {
        assert_error(server.client().lock("k").await, 500, expected_text);
    }
    let permissive_client =
        create_client_with(&server.url(), |config| config.allow_eviction = true);
    assert!(permissive_client.check().await.unwrap().warnings[0].contains("evict"));

    let unlimited = Server::with("maxmemory-policy allkeys-lru");
    let client = unlimited.client();
    client.check().await.unwrap();
    unlimited.run("CONFIG SET maxmemory 100mb");
    wait_until("the change is noticed", async || client.lock("k").await.is_err()).await;
}

#[tokio::test]
async fn a_foreign_value_or_type_is_busy_and_is_not_modified() {
    let server = Server::start();
    let client = server.client();
    server.run("SET REDIS_LOCK_text theirs");
    server.run("HSET REDIS_LOCK_hash owner 1");
    let (text, hash, own_lock) = tokio::join!(
        client.lock("text").blocked(),
        client.lock("hash").blocked(),
        client.lock("k")
    );
    assert_busy(text);
    assert_busy(hash);
    assert_eq!(server.query::<String>("GET REDIS_LOCK_text"), "theirs");
    assert!(client.inspect("hash").await.unwrap().unwrap().foreign);
    assert_eq!(server.query::<Option<String>>("SET REDIS_LOCK_k theirs NX"), None);
    own_lock.unwrap().unlock().await.unwrap();
}

#[tokio::test]
async fn a_replica_grants_nothing_and_causes_no_reconnect_loop() {
    let primary = Server::start();
    let replica = Server::with(&format!("replicaof 127.0.0.1 {}", primary.port));
    let proxy = Proxy::to(replica.port);
    assert_error(client(&proxy.url()).lock("k").await, 503, "READONLY");
    assert!(proxy.get_accepted_count() < 20, "{}", proxy.get_accepted_count());
    replica.run("CONFIG SET replica-read-only no");
    assert_error(replica.client().lock("k").await, 503, "replica");
}

#[tokio::test]
async fn input_past_a_limit_is_refused_without_a_server() {
    let server = Server::start();
    let client = server.client();
    let longest = "x".repeat(16 * 1024 - "REDIS_LOCK_".len());
    client.lock(&longest).await.unwrap().unlock().await.unwrap();
    client.lock_all((0..10_000).map(|n| n.to_string())).await.unwrap().unlock().await.unwrap();
    server.kill();
    assert_error(client.lock(longest + "x").await, 400, "too long");
    assert_error(client.lock("").await, 400, "empty");
    assert_error(client.lock("~redislock~fence").await, 400, "reserved for internal keys");
    assert_error(client.lock_all([""; 0]).await, 400, "no item");
    assert_error(client.lock_all((0..).map(|n: u64| n.to_string())).await, 400, "10000");
    assert_error(client.lock("k").live_time(ms(0)).await, 500, "live_time = 0ns");
    assert_error(client.lock("k").live_time(std::time::Duration::MAX).await, 500, "10 years");
    assert_busy(client.lock("k").permits(0).await);
    assert_error(client.lock("k").hold_at_least(ms(99)).hold_at_most(ms(50)).await, 500, "longer");
}
