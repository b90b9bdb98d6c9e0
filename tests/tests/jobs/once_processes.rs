//! `once` across real processes.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures_util::future::try_join_all;
use redislock_core::{LockError, OnUnfinished};
use redislock_tests::*;
use tokio::task::JoinSet;

use crate::{DAY, get_unix_time};

#[tokio::test]
async fn a_thousand_duplicates_run_once_and_get_the_value_within_a_few_round_trips() {
    const PROCESS_COUNT: usize = 4;
    const CALLS_PER_PROCESS: usize = 250;
    const ROUND_TRIP_MS: u64 = 100;
    if let Some(url) = get_child_argument() {
        let (client, mut calls) = (client(&url), JoinSet::new());
        let run_count = Arc::new(AtomicUsize::new(0));
        for _ in 0..CALLS_PER_PROCESS {
            let run_count = run_count.clone();
            calls.spawn(client.lock("k").wait(WAIT_TIMEOUT).once(DAY).try_run(async move {
                run_count.fetch_add(1, SeqCst);
                receive_from_parent().await;
                Ok::<_, LockError>(get_unix_time())
            }));
        }
        let mut values: Vec<_> = calls.join_all().await.into_iter().map(Result::unwrap).collect();
        values.dedup();
        let [body_end] = values[..] else { panic!("different values: {values:?}") };
        let report = (run_count.load(SeqCst), body_end, get_unix_time() - body_end);
        return send_to_parent(serde_json::to_string(&report).unwrap());
    }
    let server = Server::start();
    let (proxy, observer) = (Proxy::to(server.port), server.client());
    let children = [(); PROCESS_COUNT].map(|()| TestChild::spawn(&proxy.url()));
    wait_until("three processes wait with all their calls", async || {
        let waiting = observer.inspect("k").await.unwrap().map(|it| it.waiting).unwrap_or_default();
        waiting.iter().filter(|it| it.callers == CALLS_PER_PROCESS).count() == PROCESS_COUNT - 1
    })
    .await;
    proxy.set_round_trip(ms(ROUND_TRIP_MS));
    children.iter().for_each(|child| child.send_message("finish"));
    let reports: [(usize, std::time::Duration, std::time::Duration); PROCESS_COUNT] =
        children.each_ref().map(|child| serde_json::from_str(&child.receive_message()).unwrap());
    println!("runs, value and latency of each process: {reports:?}");
    assert_eq!(reports.iter().map(|(run_count, ..)| run_count).sum::<usize>(), 1);
    for (_, value, latency) in reports {
        assert_eq!(value, reports[0].1);
        // Two round trips are needed, and the rest allows for a loaded machine.
        assert!(latency < ms(6 * ROUND_TRIP_MS), "{latency:?}");
    }
}

#[tokio::test]
async fn a_replay_costs_one_round_trip() {
    let run_call = |client: &redislock_core::LockClient| {
        client.lock("payment").once(DAY).try_run(async { Ok::<_, LockError>(std::process::id()) })
    };
    if let Some(url) = get_child_argument() {
        return send_to_parent(run_call(&client(&url)).await.unwrap());
    }
    let server = Server::start();
    let child = TestChild::spawn(&server.url());
    assert_eq!(child.receive_message(), child.process.id().to_string());
    let command_count = Arc::new(AtomicUsize::new(0));
    let counter = command_count.clone();
    let proxy = CommandProxy::start(&[server.port], move |command, forward| {
        let is_counted = command.iter().any(|it| it.contains("payment"));
        counter.fetch_add(is_counted.into(), SeqCst);
        forward(0)
    });
    // A long timeout keeps a slow machine from causing resends.
    let client = create_client_with(&proxy.url(), |config| config.command_timeout = WAIT_TIMEOUT);
    try_join_all([run_call(&client), run_call(&client)]).await.unwrap();
    command_count.store(0, SeqCst);
    for _ in 0..100 {
        assert_eq!(run_call(&client).await, Ok(child.process.id()));
    }
    wait_until_idle(&client).await;
    assert_eq!(command_count.load(SeqCst), 100);
}

#[tokio::test]
async fn a_killed_process_leaves_its_call_unfinished() {
    let build_request = |url: &str| client(url).lock("k").live_time(ms(900)).once(DAY);
    if let Some(url) = get_child_argument() {
        let call = build_request(&url).try_run(async {
            send_to_parent("started");
            receive_from_parent().await;
            pending::<Result<u32, LockError>>().await
        });
        panic!("the call returned {:?}", call.await);
    }
    let server = Server::start();
    let child = TestChild::spawn(&server.url());
    assert_eq!(child.receive_message(), "started");
    let request = || build_request(&server.url()).wait(WAIT_TIMEOUT);
    let waiter = tokio::spawn(request().try_run(async { Ok(1) }));
    wait_for_waiters(&server.client(), "k", 1).await;
    drop(child);
    assert_error(waiter.await.unwrap(), 500, "did not return");
    let rerun = request().on_unfinished(OnUnfinished::Rerun).try_run(async { Ok(2) });
    assert_eq!(rerun.await, Ok::<_, LockError>(2));
}
