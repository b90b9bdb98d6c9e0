//! Inspection, forced unlocks and shutdown.

use std::future::pending;

use futures_util::future::try_join_all;
use redislock_tests::*;
use tokio::sync::oneshot;

#[tokio::test]
async fn only_star_and_question_mark_are_special_in_a_pattern() {
    let server = Server::start();
    let client = create_client_with(&server.url(), |config| config.prefix = "[a]*\\".into());
    let _guards = try_join_all(["[x]", "x", "订单", "a\\b"].map(|key| client.lock(key).acquire()))
        .await
        .unwrap();
    let _other = server.client().lock("x").await.unwrap();
    for (pattern, count) in [("*", 4), ("[x]", 1), ("x", 1), ("??", 1), ("a\\b", 1), ("", 0)] {
        assert_eq!(client.list(pattern).await.unwrap().len(), count, "{pattern}");
    }
}

#[tokio::test]
async fn a_forced_unlock_cancels_the_body_long_before_its_renewal() {
    let server = Server::start();
    let body = tokio::spawn(server.client().lock("k").run(pending::<()>()));
    wait_for_subscribers(&server, 1).await;
    wait_until("it is held", async || !server.list_lock_keys().is_empty()).await;
    assert!(server.client().force_unlock("k").await.unwrap());
    assert_error(tokio::time::timeout(ms(1000), body).await.unwrap().unwrap(), 500, "lost");
}

#[tokio::test]
async fn shutdown_wakes_waiters_and_lets_bodies_finish() {
    let server = Server::start();
    let (client, other) = (server.client(), server.client());
    let (finish_sender, finish_receiver) = oneshot::channel();
    let inner = client.lock("inner");
    let body = async move {
        finish_receiver.await.unwrap();
        inner.run(async { 7 }).await
    };
    let holder = tokio::spawn(client.lock("k").live_time(ms(900)).try_run(body));
    let _foreign = other.lock("theirs").await.unwrap();
    let waiters =
        ["k", "theirs"].map(|key| tokio::spawn(client.lock(key).wait(WAIT_TIMEOUT).acquire()));
    wait_for_waiters(&other, "theirs", 1).await;

    assert_eq!(client.shutdown(ms(100)).await, 1, "the running body keeps its lock");
    for waiter in waiters {
        assert_error(waiter.await.unwrap(), 503, "shutting down");
    }
    assert_error(client.lock("new").await, 503, "shutting down");
    assert_busy(other.lock("k").wait(ms(1800)).await);
    finish_sender.send(()).unwrap();
    assert_eq!(client.shutdown(WAIT_TIMEOUT).await, 0);
    assert_eq!(server.list_lock_keys(), ["REDIS_LOCK_theirs"]);
    assert_eq!(holder.await.unwrap(), Ok(7));
}
