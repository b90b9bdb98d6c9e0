//! The connections that callers use on their own runtime or thread, on servers with replicas.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;

use redislock_core::{LockClient, LockError, LockGuard};
use redislock_tests::*;
use tokio::time::sleep;

const KEY: &str = "REDIS_LOCK_k";

#[derive(Clone, Copy, Debug)]
enum Caller {
    Task,
    Thread,
}

const CALLERS: [Caller; 2] = [Caller::Task, Caller::Thread];

impl Caller {
    async fn lock_key(self, client: &LockClient) -> Result<LockGuard, LockError> {
        match self {
            Self::Task => client.lock("k").await,
            Self::Thread => client.lock("k").acquire_blocking(),
        }
    }

    async fn unlock_guard(self, guard: LockGuard) -> Result<(), LockError> {
        match self {
            Self::Task => guard.unlock().await,
            Self::Thread => guard.unlock_blocking(),
        }
    }

    /// Locks until a direct connection has sent `WAIT`. One caller needs only one such connection
    /// on the background thread, so a second is direct.
    async fn open_direct_connection(self, client: &LockClient, primary: &Server) {
        let (earlier_ids, mut ids) = (list_waiting_ids(primary), Vec::new());
        wait_until("two connections have sent WAIT", async || {
            let Ok(guard) = self.lock_key(client).await else { return false };
            let is_new = |id: &String| !earlier_ids.contains(id) && !ids.contains(id);
            ids.extend(list_waiting_ids(primary).into_iter().filter(is_new).collect::<Vec<_>>());
            self.unlock_guard(guard).await.unwrap();
            ids.len() >= 2
        })
        .await;
    }
}

/// The ids of the connections whose latest command is `WAIT`.
fn list_waiting_ids(primary: &Server) -> Vec<String> {
    let clients: String = primary.query("CLIENT LIST");
    let lines = clients.lines().filter(|line| line.contains(" cmd=wait "));
    lines.map(|line| line.split(['=', ' ']).nth(1).unwrap().to_owned()).collect()
}

async fn assert_grants_need_confirmation(url: &str, primary: &Server, replicas: &[&Server]) {
    for caller in CALLERS {
        // A fixed number, since Sentinel and the cluster would soon report the replicas as down.
        let client = create_client_with(url, |config| config.replicas = 1.into());
        caller.open_direct_connection(&client, primary).await;
        replicas.iter().for_each(|replica| replica.freeze());
        assert_error(caller.lock_key(&client).await, 503, "0 of 1 replicas");
        replicas.iter().for_each(|replica| replica.resume());
        wait_until_idle(&client).await;
        assert_eq!(primary.list_lock_keys(), [""; 0], "{caller:?}");
    }
}

#[tokio::test]
async fn a_grant_needs_confirmation_by_a_replica() {
    let pair = Pair::start();
    assert_grants_need_confirmation(&pair.primary.url(), &pair.primary, &[&pair.replica]).await;
}

/// A direct connection stalls before its `WAIT` times out, so only an early reply tests the count.
#[tokio::test]
async fn a_wait_that_ends_early_without_a_replica_confirms_nothing() {
    for caller in CALLERS {
        let pair = Arc::new(Pair::start());
        let client = create_client_with(&pair.primary.url(), |config| config.replicas = 1.into());
        caller.open_direct_connection(&client, &pair.primary).await;
        pair.replica.freeze();
        let (stop_sender, stop_receiver) = mpsc::channel::<()>();
        let unblocking = thread::spawn({
            let pair = pair.clone();
            move || {
                while stop_receiver.recv_timeout(ms(10)) == Err(RecvTimeoutError::Timeout) {
                    for id in list_waiting_ids(&pair.primary) {
                        pair.primary.run(&format!("CLIENT UNBLOCK {id}"));
                    }
                }
            }
        });
        let result = caller.lock_key(&client).await;
        drop(stop_sender);
        unblocking.join().unwrap();
        assert_error(result, 503, "0 of 1 replicas");
    }
}

#[tokio::test]
async fn a_grant_needs_confirmation_with_sentinel_and_on_a_cluster() {
    for deployment in [Deployment::Sentinel, Deployment::Cluster] {
        let stack = Stack::start(deployment);
        let primary = stack.find_primary(KEY);
        let replicas = stack.find_replicas(primary).into_iter().map(|index| &stack.servers[index]);
        let replicas: Vec<_> = replicas.collect();
        assert_grants_need_confirmation(&stack.url(), &stack.servers[primary], &replicas).await;
    }
}

#[tokio::test]
async fn a_release_that_the_replica_missed_is_repeated() {
    for caller in CALLERS {
        let pair = Pair::start();
        let client = client(&pair.address.url());
        caller.open_direct_connection(&client, &pair.primary).await;
        let guard = caller.lock_key(&client).await.unwrap();
        pair.link.stall_traffic();
        caller.unlock_guard(guard).await.unwrap();
        assert_eq!(pair.replica.list_lock_keys(), [KEY], "{caller:?}");
        pair.fail_over();
        wait_until_blocking("the key is free", || pair.replica.list_lock_keys().is_empty());
    }
}

#[tokio::test]
async fn calls_follow_a_promotion() {
    for deployment in [Deployment::Sentinel, Deployment::Cluster] {
        let stack = Stack::start(deployment);
        let clients = CALLERS.map(|caller| (caller, stack.client()));
        let primary = stack.find_primary(KEY);
        let replicas = stack.find_replicas(primary);
        for (caller, client) in &clients {
            caller.open_direct_connection(client, &stack.servers[primary]).await;
        }
        match stack.sentinels.first() {
            Some(sentinel) => sentinel.run("SENTINEL FAILOVER main"),
            None => stack.servers[replicas[0]].run("CLUSTER FAILOVER"),
        }
        let find_promoted = || replicas.iter().find(|replica| stack.is_primary(**replica));
        wait_until("a replica is promoted", async || find_promoted().is_some()).await;
        for (caller, client) in &clients {
            caller.open_direct_connection(client, &stack.servers[*find_promoted().unwrap()]).await;
        }
    }
}

#[tokio::test]
async fn a_call_without_a_wait_follows_a_migrated_slot() {
    let stack = Stack::start(Deployment::Cluster);
    for caller in CALLERS {
        let client = stack.client();
        caller.open_direct_connection(&client, &stack.servers[stack.find_primary(KEY)]).await;
        stack.migrate(KEY, || {});
        let guard = caller.lock_key(&client).await.unwrap();
        assert_busy(stack.client().lock("k").await);
        caller.unlock_guard(guard).await.unwrap();
    }
}

#[tokio::test]
async fn a_redirected_release_reports_a_lost_lock() {
    let stack = Stack::start(Deployment::Cluster);
    for caller in CALLERS {
        let (client, primary) = (stack.client(), &stack.servers[stack.find_primary(KEY)]);
        caller.open_direct_connection(&client, primary).await;
        let guard = caller.lock_key(&client).await.unwrap();
        primary.run(&format!("DEL {KEY}"));
        stack.migrate(KEY, || {});
        let result = caller.unlock_guard(guard).await;
        assert!(matches!(result, Err(LockError::Lost { .. })), "{caller:?}: {result:?}");
    }
}

/// The connection's task reads two replies, delivers the first and delays the second. The caller of
/// the first then blocks the runtime while the primary restarts without its data.
#[tokio::test]
async fn a_grant_that_is_delivered_after_a_restart_excludes_other_clients() {
    let pair = Arc::new(Pair::start());
    let client =
        create_client_with(&pair.primary.url(), |config| config.command_timeout = WAIT_TIMEOUT);
    Caller::Task.open_direct_connection(&client, &pair.primary).await;
    let restarting_call = tokio::spawn({
        let (call, pair) = (client.lock_all(["a", "b", "c"]), pair.clone());
        async move {
            let _guard = call.await.unwrap();
            pair.primary.restart();
            wait_until_blocking("the locks are restored", || {
                !pair.primary.list_lock_keys().is_empty()
            });
        }
    });
    // One thread runs these tasks, so the sleeps order the two requests and their replies.
    pair.primary.freeze();
    sleep(ms(3)).await;
    let delayed_call = tokio::spawn(client.lock("k").acquire());
    sleep(ms(3)).await;
    pair.primary.resume();
    thread::sleep(ms(100));

    restarting_call.await.unwrap();
    let guard = delayed_call.await.unwrap().unwrap();
    let competitor = pair.primary.client();
    drop(acquire_with_wait(&competitor, "after_the_grace_period").await);
    assert_busy(competitor.lock("k").await);
    guard.unlock().await.unwrap();
}
