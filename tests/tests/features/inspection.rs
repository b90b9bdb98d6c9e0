//! Labels, waiting clients, eviction by token, and `once` records.

use redislock_core::{LockClient, LockError};
use redislock_tests::*;
use tokio::task::JoinSet;

#[tokio::test]
async fn inspection_shows_labels_and_waiting_clients_and_evicts_one_holder() {
    let server = Server::start();
    for url in [&*server.url(), "memory://inspection"] {
        let (client, other) = (client(url), client(url));
        let first = client.lock("k").shared().label("request 7\n%s").await.unwrap();
        let second = client.lock("k").shared().await.unwrap();
        let waiters = (0..3).map(|_| other.lock("k").wait(WAIT_TIMEOUT).acquire());
        let _waiters: JoinSet<_> = waiters.collect();
        wait_until("the waiting client reports its callers", async || {
            let waiting = client.inspect("k").await.unwrap().unwrap().waiting;
            waiting.iter().map(|it| (it.pid, it.callers)).eq([(std::process::id(), 3)])
        })
        .await;

        assert_eq!(other.evict_holders("k", Some(5)).await, Ok(None));
        let evicted = other.evict_holders("k", Some(first.token())).await.unwrap().unwrap();
        let [holder] = &evicted.holders[..] else { panic!("{evicted:?}") };
        assert_eq!(holder.label.as_deref(), Some("request 7\n%s"));
        assert!(holder.since_renewal.unwrap() <= holder.age);
        assert!(holder.to_string().contains(r#"(label "request 7\n%s", token "#), "{holder}");
        first.lost().await;
        second.unlock().await.unwrap();
    }
}

async fn run_once(client: &LockClient, key: &str, value: u32) -> Result<u32, LockError> {
    client.lock(key).wait(WAIT_TIMEOUT).once(ms(60_000)).try_run(async { Ok(value) }).await
}

#[tokio::test]
async fn record_is_hidden_from_list_and_forgotten_whatever_braces_the_key_has() {
    let stacks = [Deployment::Standalone, Deployment::Cluster].map(Stack::start);
    for url in [stacks[0].url(), stacks[1].url(), "memory://records".into()] {
        for prefix in ["p:", "{app}:", "a{", "{}"] {
            let [client, other] =
                [(); 2].map(|()| create_client_with(&url, |config| config.prefix = prefix.into()));
            for key in ["k", "{tag}", "}x{"] {
                assert_eq!(run_once(&client, key, 1).await, Ok(1));
                assert_eq!(client.list("*").await, Ok(Vec::new()));
                let guard = other.lock(key).await.unwrap();
                assert_eq!(run_once(&client, key, 2).await, Ok(1));
                guard.unlock().await.unwrap();
                assert_eq!(
                    [client.forget(key).await, client.forget(key).await],
                    [Ok(true), Ok(false)]
                );
                assert_eq!(run_once(&client, key, 3).await, Ok(3));
            }
        }
    }
}

#[tokio::test]
async fn once_on_a_quorum_returns_a_config_error() {
    let stack = Stack::start(Deployment::Quorum);
    assert_error(run_once(&stack.client(), "k", 1).await, 500, "quorum");
}

#[tokio::test]
async fn field_ttls_cover_every_field_of_a_lock_and_a_record() {
    let server = Server::start_with_field_ttl("maxmemory 100mb\nmaxmemory-policy volatile-lru");
    let client = server.client();
    assert_eq!(run_once(&client, "paid", 1).await, Ok(1));
    let request = || client.lock("k").shared().watchdog(false).live_time(ms(2000));
    let _guards =
        (client.lock("alone").await.unwrap(), request().await.unwrap(), request().await.unwrap());
    let keys: Vec<String> = server.query("KEYS *");
    let hashes: Vec<_> = keys
        .iter()
        .filter(|key| server.query::<String>(&format!("TYPE {key}")) == "hash")
        .collect();
    assert_eq!(hashes.len(), 3);
    for key in hashes {
        assert_eq!(server.query::<i64>(&format!("PTTL {key}")), -1);
        for field in server.query::<Vec<String>>(&format!("HKEYS {key}")) {
            assert_ne!(server.query::<Vec<i64>>(&format!("HPTTL {key} FIELDS 1 {field}")), [-1]);
        }
    }
    acquire_with_wait(&client, "k").await.unlock().await.unwrap();
}
