//! The default configuration works on servers with restricted commands and permissions.

use futures_util::future::join_all;
use redislock_core::LockClient;
use redislock_tests::*;

async fn assert_exclusion(clients: [LockClient; 2]) {
    let tracker = ConcurrencyTracker::default();
    let call =
        |n: usize| clients[n % 2].lock("k").wait(WAIT_TIMEOUT).run(tracker.track_sleep(ms(1)));
    for _ in 0..5 {
        assert_eq!(join_all((0..10).map(call)).await.into_iter().find(Result::is_err), None);
    }
    assert_eq!((tracker.get_peak_count(), tracker.get_entry_count()), (1, 50));
}

#[tokio::test]
async fn the_documented_minimal_acl_permissions_suffice() {
    let server = Server::with(
        "user app on >pw ~REDIS_LOCK_* resetchannels -@all \
         +eval +evalsha +info +time +get +set +del +exists +pttl +pexpire \
         +hget +hset +hsetnx +hdel +hlen +hkeys +hgetall",
    );
    let url = format!("redis://app:pw@127.0.0.1:{}", server.port);
    assert_exclusion([client(&url), client(&url)]).await;
    let warnings = client(&url).check().await.unwrap().warnings.join("\n");
    for refused in ["WAIT", "pub/sub"] {
        assert!(warnings.contains(refused), "{warnings}");
    }
    let other_prefix_client = create_client_with(&url, |config| config.prefix = "other_".into());
    assert_error(other_prefix_client.lock("k").await, 503, "NOPERM");
    let replicated_client = create_client_with(&url, |config| config.replicas = 1.into());
    assert_error(replicated_client.lock("k").await, 500, "WAIT");
}

#[tokio::test]
async fn renamed_commands_are_not_needed() {
    let server = Server::with("rename-command WAIT \"\"\nrename-command CONFIG \"\"");
    assert_exclusion([server.client(), server.client()]).await;
}

#[tokio::test]
async fn calls_succeed_during_repeated_script_flushes() {
    let server = Server::start();
    let flush_loop = async {
        loop {
            server.run("SCRIPT FLUSH");
            tokio::time::sleep(ms(2)).await;
        }
    };
    tokio::select! {
        () = assert_exclusion([server.client(), server.client()]) => {}
        _ = flush_loop => {}
    }
}

#[tokio::test]
async fn connections_closed_while_idle_fail_no_call() {
    let server = Server::start();
    let client = server.client();
    for _ in 0..5 {
        client.lock("async").run(async {}).await.unwrap();
        client.lock("blocking").run_blocking(|| ()).unwrap();
        server.run("CLIENT KILL TYPE normal");
    }
    assert!(server.list_lock_keys().is_empty());
}
