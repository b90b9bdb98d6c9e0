//! `testing::client()` follows tokio's clock.

use std::future::pending;
use std::sync::mpsc;
use std::time::Duration;

use redislock_core::{LockError, testing};
use redislock_tests::*;
use tokio::runtime::Builder;
use tokio::time::{Instant, advance, sleep};

use crate::DAY;

const HOUR: Duration = Duration::from_secs(3600);

/// Fails if `scenario` hangs, which no timer of a paused runtime could detect.
fn run_with_paused_clock(scenario: impl AsyncFnOnce() + Send + 'static) {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        let mut builder = Builder::new_current_thread();
        builder.enable_all().start_paused(true).build().unwrap().block_on(scenario());
        sender.send(())
    });
    receiver.recv_timeout(WAIT_TIMEOUT).expect("the scenario finishes");
}

#[tokio::test(start_paused = true)]
async fn a_wait_times_out_on_the_paused_clock_while_the_holder_is_renewed() {
    let (client, started_at) = (testing::client(), Instant::now());
    let holder = client.lock("k").await.unwrap();
    assert_busy(client.lock("k").wait(HOUR).await);
    assert_eq!(started_at.elapsed(), HOUR);
    assert_eq!(holder.unlock().await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn advance_ends_a_wait_and_a_lease() {
    let client = testing::client();
    let holder = client.lock("k").live_time(HOUR).watchdog(false).await.unwrap();
    let waiter = tokio::spawn(client.lock("k").wait(HOUR / 4).acquire());
    tokio::task::yield_now().await;
    advance(HOUR / 2).await;
    let advanced_at = Instant::now();
    assert_busy(waiter.await.unwrap());
    assert!(holder.is_held() && advanced_at.elapsed().is_zero());
    advance(HOUR / 2 + ms(1)).await;
    assert!(!holder.is_held());
    client.lock("k").run(async {}).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn hold_at_most_and_an_outage_cancel_a_body_on_the_paused_clock() {
    let (client, started_at) = (testing::client(), Instant::now());
    assert_error(client.lock("k").hold_at_most(HOUR).run(pending::<()>()).await, 500, "lost");
    // The client allows 2% for clock drift.
    assert!((HOUR - HOUR / 50 - ms(2)..HOUR).contains(&started_at.elapsed()));
    let disconnected = client.lock("j").run(async {
        let _outage = testing::outage(&client);
        sleep(HOUR).await;
    });
    assert_error(disconnected.await, 500, "lost");
}

#[tokio::test(start_paused = true)]
async fn advance_moves_periods_with_their_early_window() {
    let client = testing::client();
    // A call may be early by 5% of the period, and by 30 s at most.
    for (key, period, window) in [("hourly", HOUR, ms(30_000)), ("minutely", ms(60_000), ms(3000))]
    {
        let run_job = async || client.try_lock(key).every(period).run(async {}).await.unwrap();
        assert_eq!([run_job().await, run_job().await], [Some(()), None]);
        advance(period - window - ms(2)).await;
        assert_eq!(run_job().await, None);
        advance(ms(4)).await;
        assert_eq!(run_job().await, Some(()));
        advance(window - ms(2)).await;
        assert_eq!(run_job().await, None);
    }
}

#[tokio::test(start_paused = true)]
async fn advance_expires_a_once_record() {
    let client = testing::client();
    let run_call = |value| client.lock("k").once(DAY).try_run(async move { Ok(value) });
    assert_eq!(run_call(1).await, Ok::<_, LockError>(1));
    advance(DAY - ms(1)).await;
    assert_eq!(run_call(2).await, Ok(1));
    advance(ms(2)).await;
    assert_eq!(run_call(3).await, Ok(3));
}

#[tokio::test(start_paused = true)]
async fn operator_calls_do_not_move_the_paused_clock() {
    let (client, started_at) = (testing::client(), Instant::now());
    let _holder = client.lock("k").await.unwrap();
    for _ in 0..20 {
        assert_eq!(client.inspect("k").await.unwrap().unwrap().holders[0].age, ms(0));
        assert_eq!(client.list("*").await.unwrap().len(), 1);
        assert_eq!(client.forget("k").await, Ok(false));
        assert_eq!(client.force_unlock("j").await, Ok(false));
        client.check().await.unwrap();
    }
    assert_eq!(started_at.elapsed(), ms(0));
    let _outage = testing::outage(&client).unwrap();
    assert_error(client.inspect("k").await, 503, "outage");
}

#[tokio::test]
async fn a_blocking_wait_times_out_inside_a_runtime() {
    let client = testing::client();
    let holder = client.lock("k").live_time(ms(900)).await.unwrap();
    assert_busy(client.lock("k").wait(ms(1200)).acquire_blocking());
    assert_eq!(holder.unlock_blocking(), Ok(()));
}

#[test]
fn blocking_waits_time_out_while_the_clock_is_paused() {
    run_with_paused_clock(async || {
        let client = testing::client();
        let holder = client.lock("k").live_time(ms(300)).await.unwrap();
        let request = || client.lock("k").wait(ms(400));
        assert_busy(request().acquire_blocking());
        let moved_request = request();
        assert_busy(
            tokio::task::spawn_blocking(|| moved_request.acquire_blocking()).await.unwrap(),
        );
        let mut results = [Err("the first run fails"), Ok(7)].into_iter();
        assert_eq!(client.singleton("j").run_blocking(|| results.next().unwrap()), Ok(7));
        assert_eq!(client.shutdown_blocking(ms(50)), 1);
        sleep(ms(3000)).await;
        assert!(holder.is_held());
    });
}

#[test]
fn a_client_outlives_the_paused_runtime_that_created_it() {
    let runtime = Builder::new_current_thread().enable_all().start_paused(true).build().unwrap();
    let client = runtime.block_on(async { testing::client() });
    drop(runtime);
    run_with_paused_clock(async move || {
        let _holder = client.lock("k").await.unwrap();
        assert_busy(client.lock("k").wait(ms(50)).await);
    });
}
