//! Lost replies, and messages that are reordered across connections.

use redislock_core::{LockClient, Release};
use redislock_tests::*;

async fn start_proxied_server() -> (Server, Proxy, LockClient) {
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    let client = client(&proxy.url());
    client.check().await.unwrap();
    wait_for_subscribers(&server, 1).await;
    (server, proxy, client)
}

#[tokio::test]
async fn a_lost_reply_neither_repeats_the_body_nor_reports_a_loss() {
    let (server, proxy, client) = start_proxied_server().await;
    for request in [Proxy::ACQUIRE, Proxy::RELEASE] {
        let (trap, tracker) = (proxy.lose_reply_to(request), ConcurrencyTracker::default());
        client.lock("k").run(tracker.track_sleep(ms(1))).await.unwrap();
        trap.wait_until_triggered().await;
        assert_eq!((tracker.get_entry_count(), server.list_lock_keys().len()), (1, 0));

        let trap = proxy.lose_reply_to(request);
        client.lock("k").await.unwrap().unlock().await.unwrap();
        trap.wait_until_triggered().await;
        assert!(server.list_lock_keys().is_empty());
    }
}

#[tokio::test]
async fn an_acquire_delivered_after_its_rollback_leaves_no_key() {
    let (server, proxy, client) = start_proxied_server().await;
    for delay in [ms(0), ms(700), ms(2500)] {
        let trap = proxy.hold(Flow::ToServer, Proxy::ACQUIRE);
        tokio::select! {
            _ = client.lock("k").acquire() => panic!("the proxy delays the acquire"),
            () = trap.wait_until_triggered() => {}
        }
        tokio::time::sleep(delay).await;
        trap.release().await;
        wait_until_idle(&client).await;
        assert!(server.list_lock_keys().is_empty(), "{delay:?} late");
    }
}

#[tokio::test]
async fn a_release_delivered_after_the_next_acquire_has_no_effect() {
    let (server, proxy, client) = start_proxied_server().await;
    let trap = proxy.hold(Flow::ToServer, Proxy::RELEASE);
    client.lock("k").release(Release::Background).run(async {}).await.unwrap();
    trap.wait_until_triggered().await;
    let next = client.lock("k").await.expect("the pending release does not block its own client");
    trap.release().await;
    assert_busy(server.client().lock("k").wait(ms(200)).await);
    next.unlock().await.unwrap();
}

#[tokio::test]
async fn a_push_for_a_cancelled_wait_grants_nothing() {
    let (server, proxy, client) = start_proxied_server().await;
    let other = server.client();
    let holder = other.lock("k").await.unwrap();
    let trap = proxy.hold(Flow::ToClient, Proxy::PUSH);
    let first_wait = tokio::spawn(client.lock("k").wait(SHORT_TIMEOUT).acquire());
    wait_for_waiters(&other, "k", 1).await;
    holder.unlock().await.unwrap();
    trap.wait_until_triggered().await;
    first_wait.abort();
    drop(first_wait.await);

    let holder = acquire_with_wait(&other, "k").await;
    let second_wait = tokio::spawn(client.lock("k").wait(ms(600)).acquire());
    wait_for_waiters(&other, "k", 1).await;
    trap.release().await;
    assert_busy(second_wait.await.unwrap());
    holder.unlock().await.unwrap();
    assert!(server.list_lock_keys().is_empty());
}

#[tokio::test]
async fn unresponsive_connections_are_replaced() {
    let (_server, proxy, client) = start_proxied_server().await;
    proxy.stall_connections();
    client.lock("k").await.unwrap().unlock().await.unwrap();
}

#[tokio::test]
async fn a_client_connects_over_a_high_latency_network() {
    let server = Server::with("requirepass secret");
    let proxy = Proxy::to(server.port);
    proxy.set_round_trip(ms(350));
    let client = create_client_with(&proxy.url(), |config| config.password = Some("secret".into()));
    acquire_with_wait(&client, "k").await.unlock().await.unwrap();
}

#[tokio::test]
async fn a_client_reconnects_and_tokens_increase_after_a_restart() {
    let server = Server::start();
    let client = server.client();
    let before = client.lock("k").await.unwrap();
    server.restart();
    let token = before.token();
    drop(before);
    assert!(acquire_with_wait(&client, "k").await.token() > token);
}

#[tokio::test]
async fn locking_a_hundred_keys_takes_two_round_trips() {
    let server = Server::start();
    let client = server.client();
    client.check().await.unwrap();
    server.run("CONFIG SET slowlog-log-slower-than 0");
    server.run("CONFIG SET slowlog-max-len 10000");
    client.lock_all((0..100).map(|n| format!("many_{n}"))).run(async {}).await.unwrap();
    let log: Vec<Vec<redis::Value>> = server.query("SLOWLOG GET 10000");
    let calls = log.iter().map(|entry| format!("{:?}", entry[3]));
    assert_eq!(calls.filter(|call| call.contains("EVALSHA") && call.contains("many_")).count(), 2);
}
