//! One client works on any async runtime and without one.

use std::thread;

use redislock_tests::*;
use tokio::runtime::Builder;

#[test]
fn one_client_works_on_successive_runtimes_and_without_a_runtime() {
    let server = Server::start();
    let client = server.client();
    let run_calls = || async {
        for _ in 0..50 {
            client.lock("k").run(async {}).await.unwrap();
        }
    };
    for _ in 0..2 {
        Builder::new_current_thread().enable_all().build().unwrap().block_on(run_calls());
        Builder::new_multi_thread().enable_all().build().unwrap().block_on(run_calls());
        Builder::new_current_thread().build().unwrap().block_on(run_calls());
        futures_lite::future::block_on(run_calls());
        client.lock("k").acquire_blocking().unwrap().unlock_blocking().unwrap();
    }
    assert!(server.list_lock_keys().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_paused_clock_expires_nothing() {
    let server = Server::start();
    let body = tokio::time::sleep(ms(3_600_000));
    assert_eq!(server.client().lock("k").run(body).await, Ok(()));
}

#[test]
fn a_runtime_that_is_no_longer_driven_blocks_no_other_caller() {
    let server = Server::start();
    let client = server.client();
    let parked = Builder::new_current_thread().enable_all().build().unwrap();
    let mut call = Box::pin(client.lock("k").wait(WAIT_TIMEOUT).acquire());
    parked.block_on(async {
        for _ in 0..50 {
            client.lock("warm").run(async {}).await.unwrap();
        }
        assert!(futures_util::poll!(&mut call).is_pending());
    });
    assert_eq!(client.lock("k").wait(SHORT_TIMEOUT).run_blocking(|| ()), Ok(()));
}

#[test]
fn threads_exclude_each_other() {
    let (server, tracker) = (Server::start(), ConcurrencyTracker::default());
    let clients = [server.client(), server.client()];
    thread::scope(|scope| {
        for client in clients.iter().cycle().take(8) {
            scope.spawn(|| {
                for _ in 0..100 {
                    let body = || drop((tracker.enter(), thread::yield_now()));
                    client.lock("k").wait(WAIT_TIMEOUT).run_blocking(body).unwrap();
                }
            });
        }
    });
    assert_eq!((tracker.get_peak_count(), tracker.get_entry_count()), (1, 800));
}

#[test]
fn the_public_types_are_send_and_sync() {
    fn assert_send_sync<T: Send + Sync + 'static>(_: &T) {}
    let client = redislock_core::testing::client();
    let guard = client.lock("k").acquire_blocking().unwrap();
    let held = client.lock("l").run_blocking(redislock_core::current).unwrap().unwrap();
    assert!(!held.is_held());
    assert_send_sync(&(
        client.lock("k").acquire_blocking().unwrap_err(),
        client.lock("k"),
        client,
        guard,
        held,
    ));
}
