//! The stored form of a single holder, and the rules of the fencing counter.

use std::sync::Mutex;

use futures_util::future::try_join_all;
use redislock_core::current;
use redislock_tests::*;

#[tokio::test]
async fn a_single_holder_is_written_as_documented() {
    let server = Server::start();
    let guard = server.client().lock("k").await.unwrap();
    let value: String = server.query("HGET REDIS_LOCK_k mode");
    let fields: Vec<_> = value.split(' ').collect();
    let ["RL2", id, "1", "90000", _attempt, "1", "", "h", token, _since] = fields[..] else {
        panic!("{value}")
    };
    assert!(id.contains(&format!(":{}:", std::process::id())));
    assert_eq!(token, guard.token().to_string());
}

#[tokio::test]
async fn tokens_rise_while_the_clock_is_behind_the_counter() {
    let server = Server::start();
    server.run("SET REDIS_LOCK_~redislock~fence 9000000000000000");
    let client = server.client();
    let first = client.lock("k").await.unwrap().token();
    assert!(9_000_000_000_000_000 < first && first < client.lock("k").await.unwrap().token());
}

/// After a loss of data only the clock keeps tokens rising, so the counter must not run away.
#[tokio::test]
async fn a_counter_that_leads_the_clock_reserves_no_tokens() {
    let server = Server::start();
    let clients = [server.client(), server.client()];
    for client in &clients {
        client.lock("k").run(async {}).await.unwrap();
    }
    wait_for_subscribers(&server, 2).await;
    let clock = || {
        let (seconds, micros): (u64, u64) = server.query("TIME");
        seconds * 1_000_000 + micros
    };
    let start = clock() + 990_000;
    server.run(&format!("SET REDIS_LOCK_~redislock~fence {start}"));
    let tokens = Mutex::new(Vec::new());
    let calls = clients.iter().cycle().take(4).map(|client| {
        let body = async { tokens.lock().unwrap().push(current().unwrap().token()) };
        client.lock("other").wait(WAIT_TIMEOUT).run(body)
    });
    try_join_all(calls).await.unwrap();
    let tokens = tokens.into_inner().unwrap();
    assert!(start < tokens[0] && tokens.is_sorted_by(|a, b| a < b), "{tokens:?}");
    let counter: u64 = server.query("GET REDIS_LOCK_~redislock~fence");
    let has_caught_up = counter < clock() + 2100;
    assert!(counter == tokens[3] || has_caught_up, "{counter} {tokens:?}");
}
