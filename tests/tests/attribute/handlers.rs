//! `on_error` handlers that await or use the arguments.

use std::error::Error;

use futures_lite::future::{pending, yield_now};
use redislock_core::{LockError, default_client, redis_lock};
use tokio::sync::oneshot;

use super::{assert_send, run_async};

/// Evicts the running body's lock, and waits to be cancelled.
async fn lose_lock() {
    default_client().unwrap().force_unlock("k").await.unwrap();
    pending::<()>().await;
}

#[test]
fn an_async_handler_uses_the_arguments_after_any_error() {
    #[redis_lock("k", global, on_error = async |error| {
        yield_now().await;
        log.push(format!("{name} {id} {}", error.http_status()));
        Err(error.into())
    })]
    async fn call(
        mut name: String,
        (id, _): (u8, u8),
        log: &mut Vec<String>,
    ) -> Result<(), Box<dyn Error>> {
        name.push('!');
        log.push(format!("started {name} {id}"));
        lose_lock().await;
        Ok(())
    }
    let mut log = Vec::new();
    run_async(async {
        assert_send(call("a".into(), (1, 0), &mut log)).await.unwrap_err();
        let _guard = default_client().unwrap().lock("k").await.unwrap();
        call("b".into(), (2, 0), &mut log).await.unwrap_err();
    });
    assert_eq!(log, ["started a! 1", "a 1 500", "b 2 409"]);
}

#[test]
fn a_handler_uses_a_mutable_receiver() {
    struct Worker(Vec<u16>);

    impl Worker {
        #[redis_lock("k", global, on_error = |error| async move { self.record(error.http_status() + offset) })]
        async fn call(&mut self, offset: u16) {
            self.record(offset);
            lose_lock().await;
        }

        fn record(&mut self, status: u16) {
            self.0.push(status);
        }
    }
    let mut worker = Worker(Vec::new());
    run_async(assert_send(worker.call(1)));
    assert_eq!(worker.0, [1, 501]);
}

#[test]
fn a_handler_takes_an_argument_without_clone_if_the_body_cannot_be_cancelled() {
    type Reply = oneshot::Sender<Result<(), LockError>>;
    #[redis_lock("k", global, on_lost = "finish", on_error = async |error| reply.send(Err(error)).unwrap())]
    async fn call_async(reply: Reply) {
        default_client().unwrap().force_unlock("k").await.unwrap();
        yield_now().await;
        reply.send(Ok(())).unwrap();
    }
    #[redis_lock("k", global, on_error = |error| reply.send(Err(error)).unwrap())]
    fn call_blocking(reply: Reply) {
        reply.send(Ok(())).unwrap();
    }
    async fn get_results() -> [Result<(), u16>; 2] {
        let [(first, first_result), (second, second_result)] = [(); 2].map(|()| oneshot::channel());
        call_async(first).await;
        call_blocking(second);
        [first_result.await, second_result.await]
            .map(|result| result.unwrap().map_err(|error| error.http_status()))
    }
    run_async(async {
        assert_eq!(get_results().await, [Ok(()), Ok(())]);
        let _guard = default_client().unwrap().lock("k").await.unwrap();
        assert_eq!(get_results().await, [Err(409), Err(409)]);
    });
}

#[test]
fn a_name_that_the_handler_binds_is_not_an_argument() {
    struct Message;
    #[redis_lock("k", global, error = "busy", on_error = |error| match error {
        LockError::Busy { message, .. } => message,
        other => other.to_string(),
    })]
    async fn call(message: Message, error: Message) -> String {
        String::new()
    }
    run_async(async {
        let _guard = default_client().unwrap().lock("k").await.unwrap();
        assert_eq!(call(Message, Message).await, "busy");
    });
}
