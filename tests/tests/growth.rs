//! Tables, keys, channels and connections return to a constant size or count.
//!
//! These run in a process of their own. All clients of a process share the library's thread, and
//! unoptimised on a loaded machine such bursts can delay other tests' short leases.

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use redislock_core::Key;
use redislock_tests::*;

fn assert_bounded_state(server: &Server, client_count: usize) {
    assert_eq!(server.query::<usize>("DBSIZE"), 1, "only the fencing counter");
    assert!(server.query::<Vec<String>>("PUBSUB CHANNELS").len() <= client_count);
    wait_until_blocking("replaced connections close", || {
        server.info("connected_clients").parse::<usize>().unwrap() <= 1 + 4 * client_count
    });
}

#[tokio::test]
async fn a_hundred_thousand_keys_leak_no_state() {
    let server = Server::start();
    let client = server.client();
    let call = async |n| client.lock(Key::new("k").part(n)).run(async {}).await.unwrap();
    stream::iter(0..100_000).for_each_concurrent(256, call).await;
    wait_until_idle(&client).await;
    assert_bounded_state(&server, 1);
}

#[tokio::test]
async fn thousands_of_cancelled_waits_leak_no_state() {
    let server = Server::start();
    let (client, other) = (server.client(), server.client());
    let holder = other.lock("k").await.unwrap();
    let cancelled = async |n: u64| {
        let request = client.lock("k").wait(WAIT_TIMEOUT);
        let request = if n.is_multiple_of(2) { request.fair() } else { request };
        assert!(tokio::time::timeout(ms(n % 7), request).await.is_err());
    };
    stream::iter(0..5000).for_each_concurrent(50, cancelled).await;
    wait_until_idle(&client).await;
    wait_for_waiters(&other, "k", 0).await;
    holder.unlock().await.unwrap();
    assert_bounded_state(&server, 2);
}

#[tokio::test]
async fn waiters_on_a_stopped_server_cause_no_reconnect_loop_and_leak_no_state() {
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    server.kill();
    let client = client(&proxy.url());
    for result in
        join_all((0..100).map(|n| client.lock(n.to_string()).wait(ms(1000)).acquire())).await
    {
        assert_error(result, 503, "127.0.0.1");
    }
    assert!(proxy.get_accepted_count() < 60, "{} connections", proxy.get_accepted_count());
    wait_until_idle(&client).await;
    server.restart();
    acquire_with_wait(&client, "k").await.unlock().await.unwrap();
}

#[tokio::test]
async fn a_dropped_client_closes_its_connections() {
    let server = Server::start();
    for _ in 0..10 {
        let client = server.client();
        client.check().await.unwrap();
        client.lock("k").run_blocking(|| ()).unwrap();
    }
    wait_until("only the INFO connection remains", async || {
        server.info("connected_clients") == "1"
    })
    .await;
}

#[tokio::test]
async fn list_reads_a_hundred_thousand_locks_in_small_batches() {
    let server = Server::start();
    let client = server.client();
    let mut guards = Vec::new();
    for group in 0..100 {
        guards
            .push(client.lock_all((0..1000).map(|n| format!("order_{group}_{n}"))).await.unwrap());
    }
    server.run("CONFIG RESETSTAT");
    assert_eq!(server.client().list("order_*").await.unwrap().len(), 100_000);
    let get_call_count =
        |command| server.info(command).split(['=', ',']).nth(1).map(|n| n.parse::<u32>().unwrap());
    assert!(
        get_call_count("cmdstat_scan") > Some(50) && get_call_count("cmdstat_evalsha") > Some(300)
    );
    assert_eq!(get_call_count("cmdstat_keys"), None);
}
