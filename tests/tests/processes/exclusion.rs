//! The exclusive lock.

use nix::sys::signal::Signal;
use redislock_tests::workload::{Kind, LedgerMode, Load};
use redislock_tests::*;

use super::*;

#[test]
fn eight_processes_lose_no_increment() {
    let (server, ledger) = (Server::start(), Server::start());
    let load = Load {
        task_count: 2,
        call_count: 5000,
        ledger_mode: LedgerMode::Unfenced,
        ..Load::new(Kind::Exclusive)
    };
    let config =
        WorkerConfig { ledger: Some(ledger.url()), ..WorkerConfig::new(server.url(), [load]) };
    let (history, _) = join_and_check(&mut start_workers(8, &config));
    assert_eq!((sum_balances(&ledger), history.failures.len()), (80_000, 0));
}

#[test]
fn when_holders_are_killed_the_others_proceed_within_a_lease() {
    let (server, lease) = (Server::start(), ms(1000));
    let load = Load { body_duration: ms(20), ..Load::new(Kind::Exclusive) };
    let config = WorkerConfig { live_time: lease, ..WorkerConfig::new(server.url(), [load]) };
    let (mut workers, mut random) = (start_workers(8, &config), fastrand::Rng::with_seed(1));
    for _ in 0..5 {
        let expected_count = read_history(&workers).bodies.len() + random.usize(2..20);
        wait_until_blocking("more bodies have run", || {
            read_history(&workers).bodies.len() >= expected_count
        });
        let holder = read_history(&workers).bodies.last().unwrap().pid;
        workers.iter_mut().find(|worker| worker.pid() == holder).unwrap().kill();
    }
    let expected_count = read_history(&workers).bodies.len() + 5;
    wait_until_blocking("the other workers proceed", || {
        read_history(&workers).bodies.len() >= expected_count
    });
    let bodies = stop_and_check(&mut workers).0.bodies;
    assert!(bodies.iter().any(|body| !body.ended), "no holder was killed during its body");
    let longest_gap =
        bodies.windows(2).map(|pair| pair[1].started_at - pair[0].last_step_at).max().unwrap();
    assert!(u128::from(longest_gap) < (lease + ms(200)).as_micros(), "{longest_gap} µs");
}

/// Queues `count` processes one by one behind the holder of the key `queue`.
pub async fn enqueue_workers(
    server: &Server,
    count: usize,
    configure: impl Fn(usize, WorkerConfig) -> WorkerConfig,
) -> Vec<Worker> {
    let (client, mut workers) = (server.client(), Vec::new());
    for index in 0..count {
        workers.push(start_worker(&configure(
            index,
            WorkerConfig::new(server.url(), [Load { call_count: 1, ..Load::new(Kind::Fair) }]),
        )));
        wait_for_waiters(&client, "queue", index + 1).await;
    }
    wait_for_subscribers(server, count + 2).await;
    workers
}

#[tokio::test]
async fn killed_waiters_add_no_delay_and_a_frozen_one_only_its_reservation() {
    let server = Server::start();
    let client = server.client();
    for (frozen, limit) in [(0, ms(1000)), (1, ms(4000))] {
        let holder = acquire_with_wait(&client, "queue").await;
        let mut workers = enqueue_workers(&server, 23, |_, config| config).await;
        // Redis can detect a dead waiter only once its queue entry is marked as subscribed.
        wait_until_blocking("no waiter polls", || {
            let entries: Vec<String> = server.query("HVALS REDIS_LOCK_queue");
            !entries.iter().any(|entry| entry.starts_with("p "))
        });
        let mut survivors = vec![workers.remove(22), workers.remove(10), workers.remove(0)];
        workers[..frozen].iter().for_each(|worker| worker.send_signal(Signal::SIGSTOP));
        workers[frozen..].iter_mut().for_each(Worker::kill);
        // A waiter that was active in the last 500 ms would get a whole lease.
        tokio::time::sleep(ms(600)).await;
        let released = history::now();
        holder.unlock().await.unwrap();
        let bodies = join_and_check(&mut survivors).0.bodies;
        assert!(bodies.iter().map(|body| body.pid).eq(survivors.iter().rev().map(Worker::pid)));
        assert!(u128::from(bodies[2].started_at - released) < limit.as_micros(), "{frozen} frozen");
    }
}
