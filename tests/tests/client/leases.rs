//! A body starts under its whole lease, and a lost one admits no local caller beside it.

use std::sync::mpsc;
use std::thread;

use redislock_core::{LockRequest, current};
use redislock_tests::*;

#[tokio::test]
async fn a_body_starts_with_the_whole_default_lease_after_a_handoff() {
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    let (holder_client, waiter_client) = (server.client(), client(&proxy.url()));
    waiter_client.check().await.unwrap();
    // The first waiter has just polled, and the second has been idle.
    for idle_time in [ms(0), ms(800)] {
        let holder = acquire_with_wait(&holder_client, "k").await;
        wait_for_subscribers(&server, 2).await;
        let body = async {
            proxy.stall_traffic();
            server.query::<u64>("PTTL REDIS_LOCK_k")
        };
        let release = async {
            wait_for_waiters(&holder_client, "k", 1).await;
            tokio::time::sleep(idle_time).await;
            holder.unlock().await.unwrap();
        };
        let request = waiter_client.lock("k").wait(WAIT_TIMEOUT);
        let waiter = request.release(redislock_core::Release::Background).run(body);
        let (ttl_ms, ()) = tokio::join!(waiter, release);
        assert!(ttl_ms.as_ref().unwrap() > &85_000, "{ttl_ms:?}");
        proxy.heal();
    }
}

#[tokio::test]
async fn a_stall_just_after_a_handoff_loses_no_lock() {
    let server = Server::start();
    let (holder_client, waiter_client) = (server.client(), server.client());
    waiter_client.check().await.unwrap();
    let holder = holder_client.lock("k").await.unwrap();
    wait_for_subscribers(&server, 2).await;
    let body = async {
        server.freeze();
        tokio::time::sleep(ms(4000)).await;
        server.resume();
    };
    let release = async {
        wait_for_waiters(&holder_client, "k", 1).await;
        drop(holder);
    };
    let (result, ()) = tokio::join!(waiter_client.lock("k").wait(WAIT_TIMEOUT).run(body), release);
    assert_eq!(result, Ok(()));
}

#[test]
fn a_local_caller_waits_for_a_synchronous_body_that_has_lost_its_lock() {
    type Modifier = fn(LockRequest) -> LockRequest;
    let modifiers: [(Modifier, Modifier); 4] = [
        (|it| it, |it| it),
        (LockRequest::fair, LockRequest::fair),
        (LockRequest::shared, |it| it),
        (|it| it, |it| it.permits(2)),
    ];
    let server = Server::start();
    let (client, operator) = (server.client(), server.client());
    for (modify_first, modify_second) in modifiers {
        let (tracker, (sender, started)) = (ConcurrencyTracker::default(), mpsc::channel());
        let first_body = || {
            let _body = tracker.enter();
            sender.send(()).unwrap();
            assert!(futures_lite::future::block_on(operator.force_unlock("k")).unwrap());
            wait_until_blocking("the loss is known", || !current().unwrap().is_held());
            thread::sleep(ms(400));
        };
        thread::scope(|scope| {
            let request = modify_first(client.lock("k").wait(WAIT_TIMEOUT));
            scope.spawn(|| request.run_blocking(first_body).unwrap());
            started.recv().unwrap();
            let request = modify_second(client.lock("k").wait(WAIT_TIMEOUT));
            request.run_blocking(|| drop(tracker.enter())).unwrap();
        });
        assert_eq!((tracker.get_peak_count(), tracker.get_entry_count()), (1, 2));
    }
}
