//! Sharing a key with redis-py's real `Lock`, and with a model of Redisson.

use std::cell::{Cell, RefCell};
use std::process::Command;

use futures_util::StreamExt;
use futures_util::future::join_all;
use redis::TypedCommands;
use redislock_core::{HolderKind, Interop, LockClient, LockError};
use redislock_tests::*;

use crate::redisson_model;

const BOTH: [Interop; 2] = [Interop::Setnx, Interop::Redisson];

fn create_client(url: &str, interop: Interop) -> LockClient {
    create_client_with(url, |config| config.interop = Some(interop))
}

/// Returns the attempt count, the grant count and the duration in seconds.
fn run_redis_py_peer(port: u16) -> [f64; 3] {
    let output = Command::new("python3")
        .args(["-c", include_str!("redis_py_peer.py"), &port.to_string()])
        .env("PYTHONPATH", concat!(env!("CARGO_MANIFEST_DIR"), "/../target/python"))
        .output()
        .expect("python3 is installed; scripts/test installs it");
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "scripts/test installs redis-py: {errors}");
    let text = String::from_utf8(output.stdout).unwrap();
    Vec::from_iter(text.split_whitespace().map(|word| word.parse().unwrap())).try_into().unwrap()
}

#[tokio::test]
async fn redis_py_gets_its_share_of_a_saturated_key_and_no_increment_is_lost() {
    for interop in BOTH {
        let server = Server::start();
        server.run("SET counter 0");
        let clients = [(); 2].map(|()| create_client(&server.url(), interop));
        let connection =
            RefCell::new(redis::Client::open(server.url()).unwrap().get_connection().unwrap());
        let (port, our_count) = (server.port, Cell::new(0));
        let peer = tokio::task::spawn_blocking(move || run_redis_py_peer(port));
        let increment = async || {
            let value = connection.borrow_mut().get_int("counter").unwrap().unwrap();
            tokio::time::sleep(ms(1)).await;
            connection.borrow_mut().set("counter", value + 1).unwrap();
            our_count.update(|count| count + 1);
        };
        join_all(clients.iter().cycle().take(8).map(async |client| {
            while !peer.is_finished() {
                client.lock("k").wait(WAIT_TIMEOUT).run(increment()).await.unwrap();
            }
        }))
        .await;
        let [attempt_count, grant_count, seconds] = peer.await.unwrap();
        let our_count = f64::from(our_count.get());
        println!(
            "{interop:?}: {grant_count} of {attempt_count} in {seconds} s, and {our_count} ours"
        );
        // At 100 attempts a second, this is 15 grants a second.
        assert!(grant_count >= 0.15 * attempt_count && our_count >= grant_count);
        assert_eq!(server.query::<String>("GET counter"), (grant_count + our_count).to_string());
    }
}

#[tokio::test]
async fn redisson_model_sees_every_kind_as_busy_by_default() {
    let server = Server::start();
    let client = server.client();
    let requests = [client.lock("alone"), client.lock("k").shared(), client.lock("k").shared()];
    let _guards = join_all(requests.map(|request| request.acquire())).await;
    for key in ["REDIS_LOCK_alone", "REDIS_LOCK_k"] {
        for mode in ["", "read", "write"] {
            assert!(redisson_model::try_acquire(&server, key, mode).is_some_and(|ttl| ttl > 0));
        }
    }
}

#[tokio::test]
async fn redisson_model_excludes_us_until_a_forced_unlock() {
    let server = Server::start();
    let clients = [server.client(), create_client(&server.url(), Interop::Redisson)];
    for (client, mode) in clients.iter().flat_map(|it| ["", "read", "write"].map(|mode| (it, mode)))
    {
        assert_eq!(redisson_model::try_acquire(&server, "REDIS_LOCK_k", mode), None);
        assert_busy(client.lock("k").wait(ms(30)).await);
        assert_eq!(server.query::<usize>("HLEN REDIS_LOCK_k"), 1 + usize::from(!mode.is_empty()));
        assert!(client.evict_holders("k", None).await.unwrap().unwrap().foreign);
        assert_eq!(server.list_lock_keys(), [""; 0]);
    }
}

#[tokio::test]
async fn release_wakes_a_waiter_of_the_redisson_model() {
    let server = Server::start();
    let client = create_client(&server.url(), Interop::Redisson);
    for name in ["k", "{tag}k"] {
        let (key, guard) = (format!("REDIS_LOCK_{name}"), client.lock(name).await.unwrap());
        assert!(redisson_model::try_acquire(&server, &key, "").is_some_and(|ttl| ttl > 0));
        let mut waiter =
            redis::Client::open(server.url()).unwrap().get_async_pubsub().await.unwrap();
        waiter.subscribe(redisson_model::get_unlock_channel(&key)).await.unwrap();
        guard.unlock().await.unwrap();
        let message = tokio::time::timeout(SHORT_TIMEOUT, waiter.on_message().next()).await;
        assert_eq!(message.unwrap().unwrap().get_payload::<String>().unwrap(), "0");
        assert_eq!(redisson_model::try_acquire(&server, &key, ""), None);
    }
}

#[tokio::test]
async fn exclusive_lock_is_renewed_kept_inspected_and_evicted_on_every_deployment() {
    let deployments = [Deployment::Standalone, Deployment::Cluster, Deployment::Quorum];
    for stack in deployments.map(Stack::start) {
        for interop in BOTH {
            let (client, name) = (create_client(&stack.url(), interop), format!("{interop:?}"));
            let get_holder =
                async || client.inspect(&name).await.unwrap().unwrap().holders.remove(0);
            let request = client.lock(&name).label("a b").hold_at_least(ms(60_000));
            request.wait(WAIT_TIMEOUT).await.unwrap().unlock().await.unwrap();
            wait_until("it is kept", async || get_holder().await.kind == HolderKind::Kept).await;
            assert_eq!(get_holder().await.label.as_deref(), Some("a b"));
            assert_busy(client.lock(&name).await);
            assert_eq!(client.force_unlock(&name).await, Ok(true));

            let guard = client.lock(&name).live_time(ms(1500)).wait(WAIT_TIMEOUT).await.unwrap();
            wait_until("it is renewed", async || {
                let holder = get_holder().await;
                holder.age + holder.remaining > ms(1700)
            })
            .await;
            guard.unlock().await.unwrap();
        }
    }
}

#[tokio::test]
async fn setnx_stores_a_string_with_a_ttl() {
    let server = Server::start();
    let _guard = create_client(&server.url(), Interop::Setnx).lock("k").await.unwrap();
    assert!(server.query::<String>("GET REDIS_LOCK_k").starts_with("RL2 "));
    assert!(server.query::<i64>("PTTL REDIS_LOCK_k") > 0);
    assert_busy(server.client().lock("k").wait(ms(30)).await);
}

#[tokio::test]
async fn other_kinds_give_a_config_error() {
    let server = Server::start();
    for url in [&*server.url(), "memory://"] {
        for client in BOTH.map(|interop| create_client(url, interop)) {
            let create_request = || client.lock("k");
            for request in
                [create_request().shared(), create_request().permits(2), create_request().fair()]
            {
                assert_error(request.await, 500, "interop");
            }
            let once = create_request().once(ms(1000)).try_run(async { Ok::<_, LockError>(1) });
            assert_error(once.await, 500, "interop");
        }
    }
    assert_eq!(server.list_lock_keys(), [""; 0]);
}
