//! Thousands of holders and waiters on one key, measured in replicated bytes and commands.

use futures_util::future::try_join_all;
use redislock_core::{LockClient, LockGuard};
use redislock_tests::*;

/// Starts a server whose append-only file has the commands that it would replicate.
fn start_counting_server() -> Server {
    Server::with("appendonly yes\nappendfsync no\nauto-aof-rewrite-percentage 0")
}

fn get_written_bytes(server: &Server) -> usize {
    server.info("aof_current_size").parse().unwrap()
}

async fn acquire_readers(client: &LockClient, count: usize) -> Vec<LockGuard> {
    let mut guards = Vec::new();
    while guards.len() < count {
        let batch = (0..500).map(|_| client.lock("k").shared().wait(WAIT_TIMEOUT).acquire());
        guards.extend(try_join_all(batch).await.unwrap());
    }
    guards
}

#[tokio::test]
async fn dropping_10_000_readers_writes_constant_bytes_for_each() {
    let server = start_counting_server();
    let client = server.client();
    let other = client.lock("other").await.unwrap();
    let guards = acquire_readers(&client, 10_000).await;
    let initial_bytes = get_written_bytes(&server);
    drop(guards);
    wait_until("the key is deleted", async || server.list_lock_keys().len() == 1).await;
    let bytes = get_written_bytes(&server) - initial_bytes;
    assert!(bytes < 10_000 * 500, "{bytes}");
    other.unlock().await.unwrap();
}

#[tokio::test]
async fn reconnecting_with_5000_readers_writes_constant_bytes_for_each() {
    let server = start_counting_server();
    let client = server.client();
    let guards = acquire_readers(&client, 5000).await;
    let initial_bytes = get_written_bytes(&server);
    server.run("CLIENT KILL TYPE normal");
    server.run("CLIENT KILL TYPE pubsub");
    wait_until("every reader is renewed", async || {
        let lock = client.inspect("k").await.unwrap().unwrap();
        // A renewal extends the lease beyond 90 s after the grant.
        lock.holders.iter().all(|holder| holder.age + holder.remaining > ms(90_001))
    })
    .await;
    let bytes = get_written_bytes(&server) - initial_bytes;
    assert!(bytes < 5000 * 1000, "{bytes}");
    assert!(guards.iter().all(LockGuard::is_held));
}

#[tokio::test]
async fn readers_behind_a_writer_are_admitted_with_constant_bytes_for_each() {
    let server = start_counting_server();
    let (client, other) = (server.client(), server.client());
    let writer = other.lock("k").await.unwrap();
    let readers = (0..4000).map(|_| client.lock("k").shared().wait(WAIT_TIMEOUT).acquire());
    let readers = try_join_all(readers.map(tokio::spawn).collect::<Vec<_>>());
    wait_for_waiters(&other, "k", 4000).await;
    other.lock("other").await.unwrap().unlock().await.unwrap();
    let initial_bytes = get_written_bytes(&server);
    writer.unlock().await.unwrap();
    let guards: Vec<_> = readers.await.unwrap().into_iter().map(Result::unwrap).collect();
    let bytes = get_written_bytes(&server) - initial_bytes;
    assert!(bytes < guards.len() * 2000, "{bytes}");
}

#[tokio::test]
async fn bytes_per_fair_grant_do_not_grow_with_the_queue() {
    let server = start_counting_server();
    let client = server.client();
    let measure_bytes_per_grant = async |caller_count: usize| {
        let initial_bytes = get_written_bytes(&server);
        let call = || client.lock("k").fair().wait(WAIT_TIMEOUT).run(async {});
        for _ in 0..2000 / caller_count {
            try_join_all((0..caller_count).map(|_| call())).await.unwrap();
        }
        (get_written_bytes(&server) - initial_bytes) / 2000
    };
    let (short, long) = (measure_bytes_per_grant(10).await, measure_bytes_per_grant(2000).await);
    assert!(long < 2 * short, "{short} bytes with 10 callers, {long} with 2000");
}

#[tokio::test]
async fn renewal_and_release_work_at_maxmemory() {
    let servers = [
        Server::start(),
        Server::start_with_field_ttl("maxmemory 100mb\nmaxmemory-policy volatile-lru"),
    ];
    for server in servers {
        let client = server.client();
        let requests = [client.lock("alone"), client.lock("k").shared(), client.lock("k").shared()];
        let guards = requests.map(|request| request.live_time(ms(3000)).acquire());
        let guards = try_join_all(guards).await.unwrap();
        server.run("CONFIG SET maxmemory 1");
        assert_error(client.lock("new").await, 503, "OOM");
        for key in ["alone", "k"] {
            wait_until("each holder is renewed at maxmemory", async || {
                let holders = client.inspect(key).await.unwrap().unwrap().holders;
                holders.iter().all(|holder| holder.age + holder.remaining > ms(3500))
            })
            .await;
        }
        try_join_all(guards.into_iter().map(LockGuard::unlock)).await.unwrap();
        assert_eq!(server.list_lock_keys(), [""; 0]);
    }
}
