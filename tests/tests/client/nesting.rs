//! Tokens and results of nested calls.

use std::future::pending;

use redislock_core::{LockClient, LockError, OnLost, current, redis_lock, testing};
use redislock_tests::*;

fn get_token() -> u64 {
    current().unwrap().token()
}

#[tokio::test]
async fn a_nested_call_with_several_keys_makes_no_token_fall() {
    for deployment in [Deployment::Standalone, Deployment::Quorum] {
        let stack = Stack::start(deployment);
        let client = stack.client();
        let body = async {
            let first = get_token();
            let second = client.lock_all(["a", "b"]).run(async { get_token() }).await.unwrap();
            let third = client.lock("a").run(async { get_token() }).await.unwrap();
            [first, second, third, get_token()]
        };
        let tokens = client.lock_all(["a", "c"]).wait(SHORT_TIMEOUT).run(body).await.unwrap();
        assert!(tokens.is_sorted(), "{tokens:?}");
        for key in ["a", "b", "c"] {
            assert!(acquire_with_wait(&client, key).await.token() > tokens[3], "{key}");
        }
    }
}

#[tokio::test]
async fn a_body_under_two_attributes_keeps_its_result_when_the_outer_lock_is_lost() {
    #[redis_lock("outer", global, client = client)]
    #[redis_lock("inner", global, client = client)]
    async fn pay(client: &LockClient, last_step: impl FnOnce()) -> Result<u32, LockError> {
        last_step();
        Ok(7)
    }

    let server = Server::start();
    let proxy = Proxy::to(server.port);
    let (client, operator) = (client(&proxy.url()), server.client());
    client.check().await.unwrap();
    wait_for_subscribers(&server, 1).await;
    let evict = || assert!(futures_lite::future::block_on(operator.force_unlock("outer")).unwrap());
    let last_step = || {
        evict();
        std::thread::sleep(ms(100));
    };
    assert_eq!(pay(&client, last_step).await, Ok(7));
    wait_until_idle(&client).await;

    // Now the loss comes while the inner release is in flight.
    let trap = proxy.hold(Flow::ToServer, Proxy::RELEASE);
    let evict_during_release = async {
        trap.wait_until_triggered().await;
        evict();
        trap.release().await;
    };
    assert_eq!(tokio::join!(pay(&client, || ()), evict_during_release).0, Ok(7));
}

#[tokio::test]
async fn a_body_that_must_finish_outlives_the_loss_of_its_callers_lock() {
    let server = Server::start();
    let (client, tracker) = (server.client(), ConcurrencyTracker::default());
    let outer_body = async {
        let outer = current().unwrap();
        let inner_body = async {
            assert!(server.client().force_unlock("outer").await.unwrap());
            outer.lost().await;
            tokio::time::sleep(ms(20)).await;
            tracker.enter();
        };
        client.lock("inner").on_lost(OnLost::Finish).run(inner_body).await.unwrap();
        pending::<()>().await;
    };
    assert_error(client.lock("outer").run(outer_body).await, 500, "lost");
    assert_eq!(tracker.get_entry_count(), 1);
}

#[tokio::test]
async fn a_body_under_two_attributes_does_not_start_after_the_outer_lock_is_lost() {
    /// The inner attribute evaluates its `client` option under the outer lock.
    fn lose_outer_lock(client: &LockClient) -> &LockClient {
        assert_eq!(testing::lose(client, "outer"), Ok(true));
        client
    }
    #[redis_lock("outer", global, client = client)]
    #[redis_lock("inner", global, client = lose_outer_lock(client))]
    fn pay_blocking(client: &LockClient) -> Result<u32, LockError> {
        Ok(7)
    }
    #[redis_lock("outer", global, client = client, on_lost = "finish")]
    #[redis_lock("inner", global, client = lose_outer_lock(client))]
    async fn pay(client: &LockClient) -> Result<u32, LockError> {
        Ok(7)
    }

    let client = testing::client();
    assert_error(pay_blocking(&client), 503, "outer");
    assert_error(pay(&client).await, 503, "outer");
}
