//! Which replicas must confirm under Sentinel, and the errors of a wrong configuration.

use std::collections::HashMap;
use std::sync::Mutex;

use redislock_tests::*;

/// The rules for a client in Sentinel's documentation, which lack `CKQUORUM`.
const DOCUMENTED_ACL: &str = "+auth +client|getname +client|id +client|setname +command +hello \
    +ping +role +sentinel|get-master-addr-by-name +sentinel|master +sentinel|myid \
    +sentinel|replicas +sentinel|sentinels +sentinel|masters";

fn list_replicas(sentinel: &Server) -> Vec<HashMap<String, String>> {
    sentinel.query("SENTINEL REPLICAS main")
}

fn wait_for_down_replicas(sentinel: &Server, expected_count: usize) {
    let is_down = |replica: &HashMap<String, String>| {
        replica["last-ok-ping-reply"].parse::<u64>().unwrap() > 3500
    };
    wait_until_blocking("Sentinel reports the replicas as down", || {
        list_replicas(sentinel).into_iter().filter(is_down).count() == expected_count
    });
}

fn build_url(sentinel: &Server) -> String {
    format!("redis+sentinel://127.0.0.1:{}/main", sentinel.port)
}

#[tokio::test]
async fn a_replica_that_sentinel_does_not_announce_must_confirm() {
    let primary = Server::start();
    let link = Proxy::to(primary.port);
    let replica = Server::with(&format!("replica-announced no\nreplicaof 127.0.0.1 {}", link.port));
    wait_for_replication(&primary, &replica);
    let sentinel = Server::with(&format!("sentinel monitor main 127.0.0.1 {} 1", primary.port));
    wait_until_blocking("Sentinel omits the replica", || {
        let record: HashMap<String, String> = sentinel.query("SENTINEL MASTER main");
        record["num-slaves"] == "1" && list_replicas(&sentinel).is_empty()
    });
    let url = build_url(&sentinel);
    client(&url).lock("k").run(async {}).await.unwrap();
    wait_until_blocking("the replica acknowledges", || {
        !primary.info("slave0").contains("offset=0,")
    });
    link.stall_traffic();
    wait_until_blocking("the replica lags", || primary.info("slave0").contains("lag=2"));
    assert_error(client(&url).lock("k").wait(ms(3000)).await, 503, "0 of 1 replicas");
}

#[tokio::test]
async fn a_partitioned_sentinel_exempts_no_replica_without_permission_for_ckquorum() {
    let stack = Stack::start(Deployment::Sentinel);
    let sentinel = &stack.sentinels[0];
    sentinel.run(&format!("ACL SETUSER app on >pw {DOCUMENTED_ACL}"));
    sentinel.run("ACL SETUSER narrow on >pw +ping +sentinel|master");
    let connect = |user: &str| {
        create_client_with(&build_url(sentinel), |config| {
            config.sentinel_username = Some(user.into());
            config.sentinel_password = Some("pw".into());
        })
    };
    connect("app").lock("k").run(async {}).await.unwrap();

    stack.sentinels[1..].iter().chain(&stack.servers[1..]).for_each(Server::freeze);
    wait_for_down_replicas(sentinel, 2);
    assert_error(connect("app").lock("k").wait(ms(3000)).await, 503, "0 of 2 replicas");
    assert_error(connect("narrow").lock("k").await, 500, "+sentinel|sentinels");
}

#[tokio::test]
async fn grants_continue_within_ten_seconds_when_one_of_two_replicas_freezes() {
    let stack = Stack::start(Deployment::Sentinel);
    for sentinel in &stack.sentinels {
        sentinel.run("SENTINEL SET main down-after-milliseconds 30000");
    }
    let client = stack.client();
    assert_eq!(client.check().await.unwrap().servers[0].confirming_replicas, 2);
    stack.servers[2].freeze();
    let (result, elapsed) = measure_duration(client.lock("k").wait(SHORT_TIMEOUT)).await;
    let _guard = result.unwrap();
    assert!(elapsed < SHORT_TIMEOUT, "{elapsed:?}");
    assert_eq!(stack.servers[1].list_lock_keys().len(), 1);
}

/// Makes the primary of one replica fail, and calls as soon as a Sentinel names the next.
async fn call_after_failover(fail: fn(&Server)) {
    let stack = Stack::start(Deployment::Sentinel);
    stack.servers[2].kill();
    let client = stack.client();
    acquire_with_wait(&client, "k").await.unlock().await.unwrap();
    fail(&stack.servers[0]);
    wait_until_blocking("a Sentinel names the new primary", || {
        stack.sentinels.iter().any(|sentinel| {
            let (_, port): (String, u16) = sentinel.query("SENTINEL GET-MASTER-ADDR-BY-NAME main");
            port == stack.servers[1].port
        })
    });
    for index in 0..10 {
        for client in [&stack.client(), &client] {
            assert_eq!(client.lock("k").run(async {}).await, Ok(()), "call {index}");
        }
        tokio::time::sleep(ms(100)).await;
    }
}

#[tokio::test]
async fn calls_succeed_just_after_a_failover_from_a_dead_primary() {
    call_after_failover(Server::kill).await;
}

#[tokio::test]
async fn calls_succeed_just_after_a_failover_from_a_frozen_primary() {
    call_after_failover(Server::freeze).await;
}

#[tokio::test]
async fn a_sentinel_url_of_a_data_server_names_the_scheme_to_use() {
    let server = Server::start();
    assert_error(client(&build_url(&server)).lock("k").await, 500, &server.url());
}

#[tokio::test]
async fn the_old_primary_is_not_required_while_only_one_sentinel_reports_the_failover() {
    let stack = Stack::start(Deployment::Sentinel);
    stack.servers[2].kill();
    stack.sentinels.iter().for_each(|sentinel| wait_for_down_replicas(sentinel, 1));
    // Two Sentinels keep repeating their replies from before the failover.
    let replay_first_replies = |sentinel: &Server| {
        let replies = Mutex::new(HashMap::new());
        CommandProxy::start(&[sentinel.port], move |command, forward| {
            replies.lock().unwrap().entry(command.to_vec()).or_insert_with(|| forward(0)).clone()
        })
    };
    let proxies = [&stack.sentinels[1], &stack.sentinels[2]].map(replay_first_replies);
    let hosts = proxies.each_ref().map(|proxy| format!("127.0.0.1:{},", proxy.port)).concat();
    let client = client(&build_url(&stack.sentinels[0]).replace("//", &format!("//{hosts}")));
    acquire_with_wait(&client, "k").await.unlock().await.unwrap();
    stack.servers[0].kill();
    wait_until_blocking("the first Sentinel names the new primary", || {
        let record: HashMap<String, String> = stack.sentinels[0].query("SENTINEL MASTER main");
        record["port"] == stack.servers[1].port.to_string()
    });
    // Longer than the client's poll interval.
    tokio::time::sleep(ms(500)).await;
    assert_eq!(client.lock("k").run(async {}).await, Ok(()));
}

/// `WAIT` counts any replica, and this one attaches after the client has chosen the number.
#[tokio::test]
async fn a_returning_replica_does_not_confirm_for_one_that_was_promoted() {
    let stack = Stack::start(Deployment::Sentinel);
    let [primary, promoted, returning] = &stack.servers[..] else { unreachable!() };
    returning.kill();
    stack.sentinels.iter().for_each(|sentinel| wait_for_down_replicas(sentinel, 1));
    let client = stack.client();
    acquire_with_wait(&client, "k").await.unlock().await.unwrap();

    promoted.run("REPLICAOF NO ONE");
    wait_until_blocking("no replica is attached", || primary.info("connected_slaves") == "0");
    let call = tokio::spawn(client.lock("k").acquire());
    wait_until("the call waits for a replica", async || primary.info("blocked_clients") != "0")
        .await;
    returning.restart();
    assert_error(call.await.unwrap(), 503, "replicas confirmed");
}
