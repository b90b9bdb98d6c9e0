//! Every exit from a call releases its lock: return, error, panic and cancellation.

use std::future::{pending, poll_fn};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::Poll;
use std::thread;

use futures_util::FutureExt;
use redislock_core::{LockClient, LockError, redis_lock};
use redislock_tests::*;
use tokio::runtime::Runtime;

#[redis_lock("k", global, blocked, timeout = SHORT_TIMEOUT, client = client)]
async fn yield_under_lock(client: &LockClient) -> Result<(), LockError> {
    tokio::task::yield_now().await;
    Ok(())
}

/// Drops the future when it has been pending `poll_count` times. Returns whether it completed first.
async fn drop_after_polls(poll_count: usize, future: impl Future) -> bool {
    let (mut future, mut remaining_polls) = (Box::pin(future), poll_count);
    poll_fn(|cx| match future.as_mut().poll(cx) {
        Poll::Ready(_) => Poll::Ready(true),
        Poll::Pending if remaining_polls == 0 => Poll::Ready(false),
        Poll::Pending => {
            remaining_polls -= 1;
            Poll::Pending
        }
    })
    .await
}

#[tokio::test]
async fn a_call_dropped_at_any_await_point_releases_the_lock() {
    let server = Server::start();
    let (client, other) = (server.client(), server.client());
    for contended in [false, true] {
        let mut poll_count = 0;
        loop {
            let holder = if contended { Some(acquire_with_wait(&other, "k").await) } else { None };
            let delayed_release = async {
                tokio::time::sleep(ms(10)).await;
                drop(holder);
            };
            let (finished, ()) = tokio::join!(
                drop_after_polls(poll_count, yield_under_lock(&client)),
                delayed_release
            );
            acquire_with_wait(&other, "k").await.unlock().await.unwrap();
            wait_until_idle(&client).await;
            if finished {
                break;
            }
            poll_count += 1;
        }
        assert!(poll_count >= 3, "acquire, body and release each wait");
    }
    wait_until_blocking("no key is left", || server.list_lock_keys().is_empty());
}

#[tokio::test]
async fn an_error_or_a_panic_releases_the_lock() {
    #[redis_lock("k", global, client = client)]
    async fn fail_under_lock(client: &LockClient, panics: bool) -> anyhow::Result<u8> {
        assert!(!panics, "on purpose");
        Ok("x".parse()?)
    }
    #[redis_lock("k", global, client = client)]
    fn panic_under_lock(client: &LockClient) -> Result<(), LockError> {
        panic!("on purpose")
    }

    let server = Server::start();
    let client = server.client();
    assert!(fail_under_lock(&client, false).await.unwrap_err().is::<std::num::ParseIntError>());
    assert!(server.list_lock_keys().is_empty(), "the release is confirmed");
    assert!(AssertUnwindSafe(fail_under_lock(&client, true)).catch_unwind().await.is_err());
    wait_until_blocking("the key is free", || server.list_lock_keys().is_empty());
    assert!(catch_unwind(AssertUnwindSafe(|| panic_under_lock(&client))).is_err());
    wait_until_blocking("the key is free", || server.list_lock_keys().is_empty());
}

#[test]
fn a_guard_dropped_outside_a_runtime_or_with_its_runtime_releases_the_lock() {
    let server = Server::start();
    let (client, runtime) = (server.client(), Runtime::new().unwrap());
    let [moved, parked] =
        ["a", "b"].map(|key| runtime.block_on(client.lock(key).acquire()).unwrap());
    runtime.spawn(async move {
        let _guard = parked;
        pending::<()>().await;
    });
    runtime.spawn(client.lock("c").run(pending::<()>()));
    wait_until_blocking("all are held", || server.list_lock_keys().len() == 3);
    thread::spawn(move || drop(moved)).join().unwrap();
    drop(runtime);
    wait_until_blocking("all are free", || server.list_lock_keys().is_empty());
}

#[test]
fn dropping_the_last_client_clone_waits_for_pending_releases() {
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    proxy.set_round_trip(ms(60));
    drop(client(&proxy.url()).lock("k").acquire_blocking().unwrap());
    assert!(server.list_lock_keys().is_empty());
}

#[tokio::test]
async fn locals_and_arguments_are_dropped_under_the_lock() {
    struct DropProbe<'a>(&'a Server, &'a ConcurrencyTracker);
    impl Drop for DropProbe<'_> {
        fn drop(&mut self) {
            // Lets a premature release reach the server.
            thread::sleep(ms(30));
            if !self.0.list_lock_keys().is_empty() {
                self.1.enter();
            }
        }
    }
    #[redis_lock("k", global, blocked, timeout = SHORT_TIMEOUT, client = client)]
    async fn run_locked(
        client: &LockClient,
        _: DropProbe<'_>,
        named: DropProbe<'_>,
        hangs: bool,
    ) -> Result<(), LockError> {
        let _local = DropProbe(named.0, named.1);
        if hangs {
            named.1.enter();
            pending::<()>().await;
        }
        Ok(())
    }

    let (server, tracker) = (Server::start(), ConcurrencyTracker::default());
    let (client, create_probe) = (server.client(), || DropProbe(&server, &tracker));
    run_locked(&client, create_probe(), create_probe(), false).await.unwrap();
    assert_eq!(tracker.get_entry_count(), 3);
    tokio::select! {
        _ = run_locked(&client, create_probe(), create_probe(), true) => unreachable!(),
        () = wait_until("the body runs", async || tracker.get_entry_count() == 4) => {}
    }
    assert_eq!(tracker.get_entry_count(), 7);
}
