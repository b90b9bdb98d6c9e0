//! Real processes contend through the attribute, and the checker verifies their history.

mod chaos;
mod exclusion;
mod kinds;

use std::collections::HashMap;

use redislock_tests::checker::{CheckResult, RunConditions, check_history};
use redislock_tests::history::History;
use redislock_tests::workload::{Worker, WorkerConfig, read_history};
use redislock_tests::{Server, wait_until_blocking};

const WORKER: &str = env!("CARGO_BIN_EXE_worker");

fn start_worker(config: &WorkerConfig) -> Worker {
    Worker::start(WORKER, config)
}

fn start_workers(count: u64, config: &WorkerConfig) -> Vec<Worker> {
    (0..count).map(|seed| start_worker(&WorkerConfig { seed, ..config.clone() })).collect()
}

fn wait_for_bodies(worker: &Worker, count: usize) {
    wait_until_blocking("the worker has run its bodies", || {
        read_history([worker]).bodies.len() >= count
    });
}

/// Waits for `workers` to exit, and asserts that their history has no violation.
fn join_and_check(workers: &mut [Worker]) -> (History, CheckResult) {
    workers.iter_mut().for_each(Worker::join);
    let history = read_history(&*workers);
    // Disables the fairness check: arrival order is known only when callers are queued one by one.
    let fault_intervals = Vec::from_iter(Some(0..u64::MAX));
    let check_result =
        check_history(&history, &RunConditions { fault_intervals, ..RunConditions::default() });
    assert_eq!(check_result.describe_violations(), [""; 0]);
    (history, check_result)
}

fn stop_and_check(workers: &mut [Worker]) -> (History, CheckResult) {
    workers.iter_mut().for_each(Worker::stop);
    join_and_check(workers)
}

/// Returns the sum of all balances, and asserts that each equals the sum of its changes.
fn sum_balances(ledger: &Server) -> i64 {
    let balances: HashMap<String, i64> = ledger.query("HGETALL balances");
    assert_eq!(balances, ledger.query("HGETALL expected"));
    balances.values().sum()
}
