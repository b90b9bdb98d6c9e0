//! How many commands each deployment gets from a busy and from an idle client.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use futures_util::future::join_all;
use redislock_core::LockClient;
use redislock_tests::*;
use tokio::time::sleep;

use crate::quorum::wait_for_all_members;

const IDLE_SECONDS: usize = 8;

/// Counts the calls since `CONFIG RESETSTAT` of the commands whose names satisfy `is_counted`.
fn count_commands(server: &Server, is_counted: impl Fn(&str) -> bool) -> usize {
    let parse_line = |line: &str| {
        let (name, rest) = line.strip_prefix("cmdstat_")?.split_once(":calls=")?;
        rest.split(',').next()?.parse::<usize>().ok().filter(|_| is_counted(name))
    };
    server.query::<String>("INFO commandstats").lines().filter_map(parse_line).sum()
}

/// On a busy machine the default timeout would add resends to the counts.
fn create_client_without_resends(stack: &Stack) -> LockClient {
    stack.create_client_with(|config| config.command_timeout = 2 * WAIT_TIMEOUT)
}

fn reset_statistics(stack: &Stack) {
    stack.servers.iter().for_each(|server| server.run("CONFIG RESETSTAT"));
}

/// Each of `caller_count` concurrent callers locks `call_count` fresh keys in sequence.
async fn lock_fresh_keys(client: &LockClient, caller_count: usize, call_count: usize) {
    join_all((0..caller_count).map(async |caller| {
        for call in 0..call_count {
            client.lock(format!("{caller}-{call}")).run(async {}).await.unwrap();
        }
    }))
    .await;
}

#[tokio::test]
async fn a_fresh_key_on_a_quorum_takes_two_script_calls_even_if_a_counter_leads() {
    let stack = Stack::start(Deployment::Quorum);
    let client = create_client_without_resends(&stack);
    wait_for_all_members(&stack, &client).await;
    stack.servers[0].run("SET REDIS_LOCK_~redislock~fence 9000000000000000");
    reset_statistics(&stack);
    lock_fresh_keys(&client, 1, 200).await;
    for server in &stack.servers {
        let count = count_commands(server, |name| name.starts_with("eval"));
        assert!(count <= 410, "{count} script calls for 200 locks");
    }
}

#[tokio::test]
async fn concurrent_callers_on_a_quorum_share_script_calls_without_write_backs() {
    let stack = Stack::start(Deployment::Quorum);
    let client = create_client_without_resends(&stack);
    wait_for_all_members(&stack, &client).await;
    reset_statistics(&stack);
    lock_fresh_keys(&client, 500, 10).await;
    for server in &stack.servers {
        let count = count_commands(server, |name| name.starts_with("eval"));
        assert!(count <= 1000, "{count} script calls for 5,000 locks");
        // Two to acquire and two to release; a write-back would add at least three.
        let count = count_commands(server, |_| true);
        assert!(count <= 30_000, "{count} commands for 5,000 locks");
    }
}

#[tokio::test]
async fn releases_that_a_quorum_member_rejects_are_repeated_only_when_it_recovers() {
    let stack = Stack::start(Deployment::Quorum);
    let (client, faulty) = (stack.client(), &stack.servers[0]);
    wait_for_all_members(&stack, &client).await;
    let guards = client.lock_all((0..500).map(|index| format!("k{index}"))).await.unwrap();
    wait_until_blocking("the member has every lock", || faulty.list_lock_keys().len() == 500);
    faulty.run("CONFIG SET min-replicas-to-write 1");
    guards.unlock().await.unwrap();
    wait_until_blocking("the others have no lock", || {
        stack.servers[1..].iter().all(|server| server.list_lock_keys().is_empty())
    });
    reset_statistics(&stack);
    // Longer than two probe intervals.
    sleep(ms(3000)).await;
    let count = count_commands(&stack.servers[1], |name| name == "hget");
    assert!(count < 500, "{count} reads for repeated releases");
    faulty.run("CONFIG SET min-replicas-to-write 0");
    wait_until_blocking("the member has no lock", || faulty.list_lock_keys().is_empty());
}

#[tokio::test]
async fn concurrent_callers_on_a_cluster_share_their_confirmations() {
    let stack = Stack::start(Deployment::Cluster);
    let client = create_client_without_resends(&stack);
    lock_fresh_keys(&client, 20, 2).await;
    reset_statistics(&stack);
    lock_fresh_keys(&client, 500, 4).await;
    let [script_count, wait_count] = ["evalsha", "wait"].map(|command| {
        let counts = stack.servers[..3].iter().map(|it| count_commands(it, |name| name == command));
        counts.sum::<usize>()
    });
    // Keys of different slots cannot share a script call.
    assert!(script_count <= 4400, "{script_count} script calls for 2,000 locks");
    assert!((1..=1000).contains(&wait_count), "{wait_count} WAIT commands for 2,000 locks");
}

async fn assert_idle_command_rate(deployment: Deployment) {
    let stack = Stack::start(deployment);
    let client = stack.client();
    lock_fresh_keys(&client, 1, 20).await;
    sleep(ms(3500)).await;
    let started_at = Instant::now();
    reset_statistics(&stack);
    sleep(ms(1000) * u32::try_from(IDLE_SECONDS).unwrap()).await;
    // Replication sends REPLCONF, and a PING to each replica.
    let is_from_client = |name: &str| !["replconf", "config"].iter().any(|it| name.starts_with(it));
    for (index, server) in stack.servers.iter().enumerate() {
        let count = count_commands(server, |it| is_from_client(it) && (index < 3 || it != "ping"));
        assert!(count as u64 <= started_at.elapsed().as_secs(), "server {index}: {count}");
    }
}

#[tokio::test]
async fn an_idle_client_sends_each_cluster_node_at_most_one_command_a_second() {
    assert_idle_command_rate(Deployment::Cluster).await;
}

#[tokio::test]
async fn an_idle_client_sends_each_quorum_member_at_most_one_command_a_second() {
    assert_idle_command_rate(Deployment::Quorum).await;
}

#[tokio::test]
async fn an_idle_client_sends_a_sentinel_at_most_one_command_a_second_and_follows_a_failover() {
    let (stack, count) = (Stack::start(Deployment::Sentinel), Arc::new(AtomicUsize::new(0)));
    let counter = count.clone();
    let proxy = CommandProxy::start(&[stack.sentinels[0].port], move |_, forward| {
        counter.fetch_add(1, SeqCst);
        forward(0)
    });
    let client = client(&format!("redis+sentinel://127.0.0.1:{}/main", proxy.port));
    lock_fresh_keys(&client, 1, 1).await;
    sleep(ms(1000)).await;
    count.store(0, SeqCst);
    sleep(ms(1000) * u32::try_from(IDLE_SECONDS).unwrap()).await;
    assert!(count.load(SeqCst) <= IDLE_SECONDS, "{count:?}");

    stack.servers[0].kill();
    wait_until_blocking("a replica is promoted", || (1..3).any(|index| stack.is_primary(index)));
    acquire_with_wait(&client, "k").await.unlock().await.unwrap();
}
