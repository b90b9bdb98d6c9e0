//! Servers that evict keys, with and without field TTLs.

use redis::Value;
use redislock_tests::*;

/// Imitates a service whose `INFO` has no memory limit or policy.
fn hide_eviction_policy(server: &Server, has_field_ttl: bool) -> CommandProxy {
    CommandProxy::start(&[server.port], move |command, forward| match (&*command[0], forward(0)) {
        ("INFO", Value::BulkString(text)) => {
            let lines = str::from_utf8(&text).unwrap().split_inclusive('\n');
            Value::BulkString(
                String::from_iter(lines.filter(|it| !it.starts_with("maxmemory"))).into(),
            )
        }
        ("HPEXPIRE", _) if !has_field_ttl => CommandProxy::build_error("ERR unknown command"),
        (_, reply) => reply,
    })
}

/// Writes cache keys until the server has evicted many times its capacity.
fn overfill_cache(server: &Server) {
    let script = "for index = 1, 20 do
        redis.call('SET', ARGV[1] .. ':' .. index, string.rep('x', 20000), 'EX', 3600) end";
    for _ in 0..100 {
        server.try_call::<()>(&["EVAL", script, "0", &fastrand::u64(..).to_string()]).unwrap();
    }
    assert!(server.info("evicted_keys").parse::<u32>().unwrap() > 1000);
}

#[tokio::test]
async fn a_full_server_with_a_volatile_policy_evicts_no_lock() {
    for policy in ["volatile-lru", "volatile-ttl"] {
        let server =
            Server::start_with_field_ttl(&format!("maxmemory 6mb\nmaxmemory-policy {policy}"));
        let (holder, rival) = (server.client(), server.client());
        let guard = holder.lock_all((0..100).map(|index| format!("k{index}"))).await.unwrap();
        let reader = holder.lock("shared").shared().await.unwrap();
        let waiter = tokio::spawn(rival.lock("k0").wait(WAIT_TIMEOUT).acquire());
        wait_for_waiters(&holder, "k0", 1).await;

        overfill_cache(&server);
        assert_eq!(server.query::<Vec<String>>("KEYS REDIS_LOCK_[ks]*").len(), 101, "{policy}");
        assert_busy(rival.lock("k99").await);
        assert!(!waiter.is_finished());
        assert_eq!((guard.unlock().await, reader.unlock().await), (Ok(()), Ok(())));
        drop(waiter.await.unwrap().unwrap());
    }
}

#[tokio::test]
async fn the_key_of_an_unreachable_holder_expires_by_its_field_ttls() {
    let server = Server::start_with_field_ttl("maxmemory 6mb\nmaxmemory-policy volatile-lru");
    overfill_cache(&server);
    let route = Proxy::to(server.port);
    let holder = client(&route.url());
    let guard = holder.lock("k").live_time(ms(3000)).wait(SHORT_TIMEOUT).await.unwrap();
    route.stall_traffic();
    assert_eq!(server.query::<i64>(&format!("PTTL {}", guard.key())), -1);
    wait_until_blocking("the key expires", || !server.query::<bool>("EXISTS REDIS_LOCK_k"));
}

#[tokio::test]
async fn a_held_lock_moves_to_field_ttls_when_the_policy_changes() {
    let server = Server::start_with_field_ttl("maxmemory 6mb");
    let guard = server.client().lock("k").await.unwrap();
    server.run("CONFIG SET maxmemory-policy volatile-lru");
    let (_, elapsed) = measure_duration(wait_until("the key has no TTL", async || {
        server.query::<i64>("PTTL REDIS_LOCK_k") == -1
    }))
    .await;
    assert!(elapsed < ms(5000), "{elapsed:?}");
    overfill_cache(&server);
    guard.unlock().await.unwrap();
}

#[tokio::test]
async fn an_unknown_policy_needs_field_ttls_and_allkeys_is_always_refused() {
    let server = Server::start_with_field_ttl("maxmemory 6mb\nmaxmemory-policy volatile-lru");
    let (without, with) =
        (hide_eviction_policy(&server, false), hide_eviction_policy(&server, true));
    assert_error(client(&without.url()).lock("k").await, 500, "does not report maxmemory-policy");
    let guard = client(&with.url()).lock("k").await.unwrap();
    overfill_cache(&server);
    guard.unlock().await.unwrap();

    server.run("ACL SETUSER app on >pw ~* &* +@all -hpexpire");
    let restricted = client(&format!("redis://app:pw@127.0.0.1:{}", server.port));
    assert_error(restricted.lock("k").await, 500, "HPEXPIRE");
    server.run("CONFIG SET maxmemory-policy allkeys-lru");
    assert_error(server.client().lock("k").await, 500, "allkeys-lru");
}
