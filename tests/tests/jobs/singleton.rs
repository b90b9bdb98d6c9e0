//! `singleton`: one active process, and standbys that take over.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::future::pending;
use std::time::Duration;

use redislock_core::{LockClient, LockError, current, testing};
use redislock_tests::*;
use tokio::time::{Instant, sleep, timeout};

use crate::{CapturedLog, DAY, get_unix_time};

/// Reports each activation, and shuts down on the parent's message. The kernel's lock on a file
/// detects an overlap.
async fn run_consumer(url: &str) {
    let (client, lock_path) = (client(url), receive_from_parent().await);
    let consumer = client.singleton("consumer").run(async || {
        let file = File::create(&lock_path)?;
        send_to_parent(if file.try_lock().is_ok() { "active" } else { "overlap" });
        send_to_parent(get_unix_time().as_micros());
        current().unwrap().stopping().await;
        Ok::<_, std::io::Error>(())
    });
    let shutdown = async {
        receive_from_parent().await;
        send_to_parent(get_unix_time().as_micros());
        client.shutdown(SHORT_TIMEOUT).await
    };
    assert_eq!(tokio::join!(consumer, shutdown), (Ok(()), 0));
}

fn receive_time(child: &TestChild) -> Duration {
    Duration::from_micros(child.receive_message().parse().unwrap())
}

/// Removes the standby that becomes active, and returns it with the time of its activation.
fn wait_for_leader(standbys: &mut Vec<TestChild>) -> (TestChild, Duration) {
    let mut leader_index = None;
    wait_until_blocking("a standby is active", || {
        leader_index = standbys.iter().position(|child| {
            child.try_receive_message().inspect(|state| assert_eq!(state, "active")).is_some()
        });
        leader_index.is_some()
    });
    let leader = standbys.remove(leader_index.unwrap());
    let activated_at = receive_time(&leader);
    (leader, activated_at)
}

#[tokio::test]
async fn a_standby_takes_over_within_6_s_of_a_kill_and_100_ms_of_a_shutdown() {
    if let Some(url) = get_child_argument() {
        return run_consumer(&url).await;
    }
    let server = Server::start();
    let observer = server.client();
    let mut standbys: Vec<_> = (0..8).map(|_| TestChild::spawn(&server.url())).collect();
    standbys.iter().for_each(|it| it.send_message(server.file("active").to_str().unwrap()));
    let (killed, _) = wait_for_leader(&mut standbys);
    wait_for_waiters(&observer, "consumer", standbys.len()).await;
    let killed_at = get_unix_time();
    drop(killed);
    let (mut leader, activated_at) = wait_for_leader(&mut standbys);
    let kill_delay = activated_at - killed_at;

    let mut shutdown_delays = Vec::new();
    while standbys.len() > 1 {
        wait_for_waiters(&observer, "consumer", standbys.len()).await;
        leader.send_message("shut down");
        let (successor, activated_at) = wait_for_leader(&mut standbys);
        shutdown_delays.push(activated_at - receive_time(&leader));
        assert!(leader.process.wait().unwrap().success());
        leader = successor;
    }
    shutdown_delays.sort_unstable();
    println!("after a kill: {kill_delay:?}; after a shutdown: {shutdown_delays:?}");
    assert_eq!(standbys[0].try_receive_message(), None);
    assert!(kill_delay < ms(6000));
    // The median, since a loaded machine can delay any process by more than the limit.
    assert!(shutdown_delays[shutdown_delays.len() / 2] < ms(100));
}

#[tokio::test]
async fn a_standby_logs_an_outage_and_becomes_active_after_it() {
    if get_child_argument().is_none() {
        return isolate_in_child(|| unreachable!());
    }
    let (log, server) = (CapturedLog::install(), Server::start());
    server.kill();
    let singleton = server.client().singleton("consumer");
    let standby = tokio::spawn(singleton.run(async || Ok::<_, LockError>(7)));
    log.wait_for_text(&format!("127.0.0.1:{}", server.port)).await;
    assert!(!standby.is_finished());
    server.restart();
    assert_eq!(timeout(WAIT_TIMEOUT, standby).await.unwrap().unwrap(), Ok(7));
}

#[tokio::test(start_paused = true)]
async fn a_standby_waits_without_limit_and_a_leader_survives_an_outage_by_restarting() {
    let client = testing::client();
    let (holder, run_count) = (client.lock("k").await.unwrap(), Cell::new(0));
    let singleton = client.singleton("k").run(async || {
        run_count.update(|count| count + 1);
        if run_count.get() == 1 { pending().await } else { Ok::<_, LockError>(7) }
    });
    let faults = async {
        sleep(DAY / 24).await;
        assert_eq!(run_count.get(), 0);
        drop(holder);
        sleep(ms(1)).await;
        assert_eq!(run_count.get(), 1);
        let _outage = testing::outage(&client).unwrap();
        sleep(ms(60_000)).await;
        assert_eq!(run_count.get(), 1);
    };
    assert_eq!(tokio::join!(singleton, faults).0, Ok(7));
}

#[tokio::test(start_paused = true)]
async fn errors_and_losses_restart_the_body_with_a_growing_bounded_backoff() {
    let (client, start_times) = (testing::client(), RefCell::new(Vec::new()));
    let singleton = client.singleton("k").run(async || {
        start_times.borrow_mut().push(Instant::now());
        let run_count = start_times.borrow().len();
        match run_count {
            1 if testing::lose(&client, "k").unwrap() => pending().await,
            ..10 => Err("the broker is unreachable"),
            _ => Ok(run_count),
        }
    });
    assert_eq!(singleton.await, Ok(10));
    let start_times = start_times.into_inner();
    let delays =
        start_times.array_windows().map(|[earlier, later]| (*later - *earlier).as_millis());
    let expected = [100, 200, 400, 800, 1600, 3200, 5000, 5000, 5000];
    assert_eq!(delays.collect::<Vec<_>>(), expected);
}

async fn run_idle_singleton(client: &LockClient) -> Result<(), LockError> {
    client.singleton("k").run(pending::<Result<(), LockError>>).await
}

#[tokio::test(start_paused = true)]
async fn shutdown_ends_a_standby_at_once_and_drops_the_leader_after_the_grace_period() {
    let (client, started_at) = (testing::client(), Instant::now());
    let measure_singleton = async || {
        assert_error(run_idle_singleton(&client).await, 503, "shutting down");
        started_at.elapsed().as_secs()
    };
    let shutdown = async {
        sleep(ms(1000)).await;
        client.shutdown(ms(20_000)).await
    };
    assert_eq!(
        tokio::join!(biased; measure_singleton(), measure_singleton(), shutdown),
        (21, 1, 0)
    );
    assert_eq!(testing::footprint(&client), 0);
}

#[tokio::test(start_paused = true)]
async fn shutdown_ends_a_standby_inside_another_locked_body() {
    let client = testing::client();
    let _holder = client.lock("k").await.unwrap();
    let nested = client.lock("outer").try_run(run_idle_singleton(&client));
    let shutdown = async {
        sleep(ms(1000)).await;
        client.shutdown(ms(20_000)).await
    };
    let (result, _) = tokio::join!(timeout(ms(1001), nested), shutdown);
    let result = result.expect("the standby returns when the shutdown begins");
    assert_error(result, 503, "shutting down");
}

#[test]
fn a_blocking_singleton_retries_and_sees_the_shutdown() {
    let server = Server::start();
    let (client, mut run_count) = (server.client(), 0);
    std::thread::scope(|scope| {
        let result = client.singleton("k").run_blocking(|| {
            run_count += 1;
            if run_count == 1 {
                return Err("the broker is unreachable");
            }
            let held = current().unwrap();
            assert!(!held.is_stopping());
            scope.spawn(|| assert_eq!(client.shutdown_blocking(WAIT_TIMEOUT), 0));
            wait_until_blocking("the shutdown has begun", || held.is_stopping());
            Ok(held.is_held())
        });
        assert_eq!((result, run_count), (Ok(true), 2));
    });
    assert_eq!(server.list_lock_keys(), [""; 0]);
}

#[tokio::test]
async fn an_invalid_option_is_returned_and_not_retried() {
    let client = testing::client();
    let body = async || Ok::<_, LockError>(());
    assert_error(client.singleton("").run(body).await, 400, "key");
    assert_error(client.singleton("k").live_time(ms(0)).run(body).await, 500, "live_time");
    assert_error(client.singleton("k").label("x".repeat(257)).run(body).await, 500, "label");
}
