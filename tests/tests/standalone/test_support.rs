//! The `testing` module, which users' tests call without a server.

use std::future::pending;

use redislock_core::{LockError, current, redis_lock, testing};
use redislock_tests::*;

#[redis_lock("order")]
async fn pay(#[lock_param] order: u64, work: impl Future) -> Result<(), LockError> {
    work.await;
    Ok(())
}

#[tokio::test]
async fn tests_with_their_own_clients_are_isolated() {
    let barrier = tokio::sync::Barrier::new(2);
    let test = || testing::client().scope(pay(1, barrier.wait()));
    assert_eq!(tokio::join!(test(), test()), (Ok(()), Ok(())));
}

#[tokio::test]
async fn clients_with_the_same_memory_url_share_their_locks() {
    let _guard = client("memory://shop").lock("order_1").await.unwrap();
    assert_busy(client("memory://shop").scope(pay(1, async {})).await);
    assert_eq!(client("memory://other").scope(pay(1, async {})).await, Ok(()));
}

#[tokio::test]
async fn a_conflict_an_outage_and_a_loss_can_be_injected() {
    let client = testing::client();
    let _guard = client.lock("order_1").await.unwrap();
    assert_error(client.scope(pay(1, async {})).await, 409, "The lock has been occupied.");
    let outage = testing::outage(&client).unwrap();
    assert_error(client.scope(pay(2, async {})).await, 503, "outage");
    drop(outage);
    let evicting_body = async {
        assert_eq!(testing::lose(&client, "order_2"), Ok(true));
        pending::<()>().await;
    };
    assert_error(client.scope(pay(2, evicting_body)).await, 500, "lost");
}

#[tokio::test]
async fn request_values_can_be_mocked() {
    #[redis_lock]
    #[lock_request("a", header = "X-B", path = "c")]
    async fn get_current_key() -> Result<String, LockError> {
        Ok(current().unwrap().key().to_owned())
    }

    let request = testing::Request::new().param("a", "1&2").header("x-b", "3").path("c", "4");
    assert_eq!(
        testing::client().scope(request.scope(get_current_key())).await.unwrap(),
        "REDIS_LOCK_1&2_3_4"
    );
    assert_error(testing::client().scope(get_current_key()).await, 500, "outside a request");
}

#[test]
fn each_error_has_its_status_and_keeps_its_details_private() {
    use tonic::Code;
    let errors = [
        (testing::busy("detail"), 409, Code::Aborted),
        (testing::unavailable("detail"), 503, Code::Unavailable),
        (testing::invalid_key("detail"), 400, Code::InvalidArgument),
        (testing::config("detail"), 500, Code::Internal),
        (testing::lost("detail"), 500, Code::Internal),
    ];
    for (error, http, grpc) in errors {
        assert_eq!(error.http_status(), http);
        assert_eq!(error.body_started(), matches!(error, LockError::Lost { .. }));
        let status = tonic::Status::from(error.clone());
        assert_eq!((status.code(), status.message()), (grpc, error.public_message()));
        assert!(!status.message().contains("detail"));
    }
}
