//! What a forced unlock may delete, and whom it may evict.

use redislock_tests::*;

#[tokio::test]
async fn values_that_are_not_locks_are_refused_and_kept() {
    let server = Server::start();
    let client = create_client_with(&server.url(), |config| config.prefix = String::new());
    let commands = ["RPUSH k a", "SADD k a", "HSET k mode fast", "HSET k name 1", "SET k text"];
    for (command, has_ttl) in commands.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        server.run("DEL k");
        server.run(command);
        if has_ttl {
            server.run("PEXPIRE k 60000");
        }
        assert_busy(client.lock("k").await);
        let is_lock = has_ttl && command.starts_with("SET");
        if is_lock {
            assert_eq!(client.force_unlock("k").await, Ok(true));
        } else {
            assert_error(client.force_unlock("k").await, 500, "is not a lock");
        }
        assert_eq!(server.query::<bool>("EXISTS k"), !is_lock, "{command}");
    }
}

#[tokio::test]
async fn delayed_and_cancelled_call_does_not_evict_the_next_holder() {
    let server = Server::start();
    let (client, proxy) = (server.client(), Proxy::to(server.port));
    let operator = redislock_tests::client(&proxy.url());
    let first = client.lock("k").await.unwrap();
    let trap = proxy.hold(Flow::ToServer, "\r\nx\r\n");
    tokio::select! {
        result = operator.force_unlock("k") => panic!("{result:?}"),
        () = trap.wait_until_triggered() => {}
    }
    first.unlock().await.unwrap();
    let next = client.lock("k").await.unwrap();
    trap.release().await;
    // This call follows the eviction on its connection.
    let lock = operator.inspect("k").await.unwrap().expect("the next holder has the lock");
    assert_eq!(lock.holders[0].token, next.token());
}
