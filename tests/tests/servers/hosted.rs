//! The limits of hosted services, and restricted users.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use redislock_tests::*;

#[tokio::test]
async fn no_script_call_is_without_keys_and_no_wait_is_for_zero_replicas() {
    let (server, refused_count) = (Server::start(), Arc::new(AtomicUsize::new(0)));
    let counter = refused_count.clone();
    let service = CommandProxy::start(&[server.port], move |command, forward| {
        let is_keyless_script = command[0].starts_with("EVAL") && command[2] == "0";
        if is_keyless_script || (command[0] == "WAIT" && command[1] == "0") {
            counter.fetch_add(1, SeqCst);
            return CommandProxy::build_error("ERR not supported");
        }
        forward(0)
    });
    let holder = client(&service.url());
    assert_eq!(holder.check().await.unwrap().warnings, [""; 0]);
    let guard = holder.lock("k").await.unwrap();
    assert_busy(client(&service.url()).lock("k").await);
    guard.unlock().await.unwrap();
    assert_eq!(refused_count.load(SeqCst), 0);
}

#[tokio::test]
async fn a_server_without_info_is_refused_until_the_permission_is_granted() {
    let server = Server::with("user app on >pw ~* &* +@all -info");
    let client = client(&format!("redis://app:pw@127.0.0.1:{}", server.port));
    for remedy in ["+info", "set replicas", "restart_grace"] {
        assert_error(client.lock("k").await, 500, remedy);
    }
    server.run("ACL SETUSER app +info");
    wait_until("a lock is granted", async || client.lock("k").await.is_ok()).await;
}

#[tokio::test]
async fn a_proxy_that_routes_scripts_by_their_first_key_is_refused() {
    let shards = [Server::start(), Server::start()];
    let proxy = CommandProxy::start_sharding(&shards.each_ref().map(|shard| shard.port));
    assert_error(client(&proxy.url()).lock_all(["a", "b", "c"]).await, 500, "a proxy distributes");
}

#[tokio::test]
async fn check_names_each_missing_permission() {
    let server = Server::start();
    for command in ["del", "pexpire", "pttl", "hgetall", "hsetnx", "time", "eval", "evalsha"] {
        server.run(&format!("ACL SETUSER app on >pw ~* &* +@all -{command}"));
        let client = client(&format!("redis://app:pw@127.0.0.1:{}", server.port));
        assert_error(client.check().await, 500, &format!("permission for +{command} "));
    }
}

#[tokio::test]
async fn a_waiting_call_outlasts_noreplicas() {
    let server = Server::with("min-replicas-to-write 1");
    let client = server.client();
    let call = tokio::spawn(client.lock("k").wait(SHORT_TIMEOUT).acquire());
    tokio::time::sleep(ms(500)).await;
    server.run("CONFIG SET min-replicas-to-write 0");
    drop(call.await.unwrap().unwrap());
}

#[tokio::test]
async fn an_idle_client_sends_at_most_one_command_a_second() {
    let server = Server::start();
    let client = server.client();
    client.lock("k").await.unwrap().unlock().await.unwrap();
    // The client pings its subscription for a few seconds after a call.
    tokio::time::sleep(ms(3000)).await;
    server.run("CONFIG RESETSTAT");
    let ((), elapsed) = measure_duration(tokio::time::sleep(ms(6000))).await;
    let command_count = server.info("total_commands_processed").parse::<u64>().unwrap() - 1;
    assert!(command_count <= elapsed.as_secs(), "{command_count} commands in {elapsed:?}");
}
