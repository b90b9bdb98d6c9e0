//! Several keys, readers, permits, fair queues and timed holds.

use std::thread::sleep;

use redislock_tests::workload::{Kind, LedgerMode, Load, PERMITS};
use redislock_tests::*;

use super::exclusion::enqueue_workers;
use super::*;

fn assert_transfers_keep_total(deployment: Deployment) {
    let (stack, ledger) = (Stack::start(deployment), Server::start());
    let load = Load {
        task_count: 4,
        call_count: 150,
        key_count: 10,
        ledger_mode: LedgerMode::Unfenced,
        ..Load::new(Kind::Transfer)
    };
    let config =
        WorkerConfig { ledger: Some(ledger.url()), ..WorkerConfig::new(stack.url(), [load]) };
    let (history, _) = join_and_check(&mut start_workers(4, &config));
    assert_eq!((history.bodies.len(), sum_balances(&ledger)), (2400, 0));
    assert!(history.bodies.iter().any(|body| body.keys.len() == 1), "no transfer had from == to");
}

#[test]
fn transfers_keep_the_total_on_a_standalone_server() {
    assert_transfers_keep_total(Deployment::Standalone);
}

#[test]
fn transfers_keep_the_total_on_a_cluster() {
    assert_transfers_keep_total(Deployment::Cluster);
}

#[test]
fn transfers_keep_the_total_on_a_quorum() {
    assert_transfers_keep_total(Deployment::Quorum);
}

#[test]
fn a_writer_waits_only_for_active_readers() {
    let server = Server::start();
    let read_load = Load { task_count: 4, body_duration: ms(30), ..Load::new(Kind::Read) };
    let mut workers = start_workers(3, &WorkerConfig::new(server.url(), [read_load]));
    workers.iter().for_each(|reader| wait_for_bodies(reader, 8));
    workers.push(start_worker(&WorkerConfig::new(
        server.url(),
        [Load { pause: ms(100), ..Load::new(Kind::Write) }],
    )));
    wait_for_bodies(&workers[3], 10);
    let (history, check_result) = stop_and_check(&mut workers);
    assert!(
        check_result.peak_counts["REDIS_LOCK_document"] > 4,
        "readers of several processes overlap"
    );
    for writer in history.bodies.iter().filter(|body| body.kind == Kind::Write).skip(1) {
        let ran_out_of_order = |body: &&history::BodyRecord| {
            body.requested_at > writer.requested_at + 50_000 && body.started_at < writer.started_at
        };
        assert_eq!(history.bodies.iter().filter(ran_out_of_order).count(), 0, "{writer:?}");
    }
}

#[tokio::test]
async fn a_killed_readers_lease_expires_while_another_renews() {
    let server = Server::start();
    let client = server.client();
    let start_reader = |live_time| {
        start_worker(&WorkerConfig {
            live_time,
            ..WorkerConfig::new(server.url(), [Load::hold_until_stopped(Kind::Read)])
        })
    };
    let mut readers = [start_reader(ms(900)), start_reader(ms(900)), start_reader(ms(90_000))];
    readers.iter().for_each(|reader| wait_for_bodies(reader, 1));
    let get_holders = async || client.inspect("document").await.unwrap().unwrap().holders;
    readers[0].kill();
    let ((), elapsed) =
        measure_duration(wait_until("its lease expires", async || get_holders().await.len() == 2))
            .await;
    assert!(elapsed < ms(1200), "{elapsed:?}");
    readers[1].kill();
    wait_until("the other short lease expires", async || get_holders().await.len() == 1).await;
    assert!(get_holders().await[0].remaining > ms(80_000), "short leases shortened the long lease");
    assert_busy(client.lock("document").await);
}

#[test]
fn five_permits_limit_fifty_callers_to_five_concurrent_bodies() {
    let server = Server::start();
    let load =
        Load { task_count: 10, call_count: 10, body_duration: ms(10), ..Load::new(Kind::Permit) };
    let (history, check_result) =
        join_and_check(&mut start_workers(5, &WorkerConfig::new(server.url(), [load])));
    assert_eq!((history.bodies.len(), check_result.peak_counts["REDIS_LOCK_pool"]), (500, 5));
}

#[tokio::test]
async fn a_killed_holders_permit_returns_within_its_lease() {
    let server = Server::start();
    let config = WorkerConfig {
        live_time: ms(1000),
        ..WorkerConfig::new(server.url(), [Load::hold_until_stopped(Kind::Permit)])
    };
    let mut holders = start_workers(PERMITS.into(), &config);
    holders.iter().for_each(|holder| wait_for_bodies(holder, 1));
    let request_permit = || server.client().lock("pool").permits(PERMITS);
    assert_busy(request_permit().wait(ms(1500)).await);
    holders[2].kill();
    let _sixth = request_permit().wait(ms(1200)).await.unwrap();
    assert_busy(request_permit().await);
}

#[tokio::test]
async fn fair_keeps_its_order_when_waiters_time_out_are_cancelled_or_are_killed() {
    let server = Server::start();
    let client = server.client();
    let holder = client.lock("queue").await.unwrap();
    let cancelled = tokio::spawn(client.lock("queue").fair().wait(WAIT_TIMEOUT).acquire());
    wait_for_waiters(&client, "queue", 1).await;
    cancelled.abort();
    wait_for_waiters(&client, "queue", 0).await;
    let shorten_second_timeout = |index, config| {
        if index == 1 { WorkerConfig { timeout: ms(4000), ..config } } else { config }
    };
    let mut workers = enqueue_workers(&server, 8, shorten_second_timeout).await;
    workers.remove(4).kill();
    assert_eq!(join_and_check(&mut [workers.remove(1)]).0.failures, [409]);
    holder.unlock().await.unwrap();
    let bodies = join_and_check(&mut workers).0.bodies;
    assert!(bodies.iter().map(|body| body.pid).eq(workers.iter().map(Worker::pid)));
}

#[test]
fn replicas_triggered_within_a_second_run_a_job_once() {
    let server = Server::start();
    let once = Load { call_count: 1, ..Load::new(Kind::Job) };
    let config =
        WorkerConfig { hold_at_least: ms(60_000), ..WorkerConfig::new(server.url(), [once]) };
    let trigger_replicas = || {
        join_and_check(&mut [0, 500, 500].map(|skew| (sleep(ms(skew)), start_worker(&config)).1)).0
    };
    let history = trigger_replicas();
    assert_eq!((history.bodies.len(), history.skipped_count, history.failures), (1, 2, vec![]));
    server.kill();
    let history = trigger_replicas();
    assert_eq!(
        (history.bodies.len(), history.skipped_count, history.failures),
        (0, 0, vec![503; 3])
    );
}

#[tokio::test]
async fn a_job_stays_locked_after_a_crash() {
    let server = Server::start();
    let config = WorkerConfig::new(server.url(), [Load::hold_until_stopped(Kind::Job)]);
    let mut job =
        start_worker(&WorkerConfig { live_time: ms(300), hold_at_least: ms(60_000), ..config });
    wait_for_bodies(&job, 1);
    job.kill();
    assert_busy(server.client().lock("job").wait(ms(1000)).await);
}

#[test]
fn hold_at_most_releases_the_lock_of_a_hung_job() {
    let server = Server::start();
    let (history, _) = join_and_check(&mut start_workers(
        3,
        &WorkerConfig::new(server.url(), [Load::hold_until_stopped(Kind::Bounded)]),
    ));
    assert_eq!((history.bodies.len(), history.failures), (3, vec![500; 3]));
}
