//! Workers of version 0.1 and of this version share keys, as in a rolling upgrade.

use std::collections::HashSet;
use std::path::Path;
use std::time::Duration;

use redislock_core::HolderKind;
use serde_json::json;

use crate::checker::{RunConditions, check_history};
use crate::workload::{Kind, LedgerMode, Load, Worker, WorkerConfig, read_history};
use crate::{Server, ms};

const WORKERS_PER_VERSION: usize = 2;
const CALLS_PER_WORKER: usize = 2000;
/// With fewer, the versions ran one after the other and the run shows little.
const MIN_VERSION_CHANGE_COUNT: usize = 200;
const HOLD_AT_LEAST: Duration = ms(4000);

/// The worker programs of the two versions.
pub struct Programs<'a> {
    pub released: &'a Path,
    pub current: &'a Path,
}

/// Prints what was measured, and returns the violations.
pub fn check_mixed_versions(programs: &Programs<'_>) -> Vec<String> {
    [check_counter(programs), check_hold_at_least(programs)].concat()
}

/// Both versions increment one counter that only the lock protects.
fn check_counter(programs: &Programs<'_>) -> Vec<String> {
    let (server, ledger) = (Server::start(), Server::start());
    let load = Load {
        call_count: CALLS_PER_WORKER as u64,
        // Each version hands the lock to its own waiters, so the other needs a gap.
        pause: ms(5),
        ledger_mode: LedgerMode::Unfenced,
        ..Load::new(Kind::Exclusive)
    };
    let config =
        WorkerConfig { ledger: Some(ledger.url()), ..WorkerConfig::new(server.url(), [load]) };
    let mut workers = Vec::from_iter(
        (0..WORKERS_PER_VERSION).map(|_| start_released_worker(programs.released, &config)),
    );
    let released_pids: HashSet<u32> = workers.iter().map(Worker::pid).collect();
    workers.extend((0..WORKERS_PER_VERSION).map(|_| Worker::start(programs.current, &config)));
    workers.iter_mut().for_each(Worker::join);

    let history = read_history(&workers);
    let is_released =
        Vec::from_iter(history.bodies.iter().map(|it| released_pids.contains(&it.pid)));
    let change_count = is_released.windows(2).filter(|pair| pair[0] != pair[1]).count();
    let (counter, expected) =
        (ledger.query::<usize>("HGET balances 0"), workers.len() * CALLS_PER_WORKER);
    println!("  counter: {counter} of {expected}; the lock changed version {change_count} times");
    let mut violations = check_history(&history, &RunConditions::default()).describe_violations();
    if counter != expected {
        violations.push(format!("the counter is {counter}, not {expected}"));
    }
    if change_count < MIN_VERSION_CHANGE_COUNT {
        violations.push(format!("fewer than {MIN_VERSION_CHANGE_COUNT} changes of version"));
    }
    violations
}

/// A released worker runs a job and exits. A current one retries until it runs the job too.
fn check_hold_at_least(programs: &Programs<'_>) -> Vec<String> {
    let server = Server::start();
    let create_config = |load| WorkerConfig {
        hold_at_least: HOLD_AT_LEAST,
        ..WorkerConfig::new(server.url(), [load])
    };
    let single_call = Load { call_count: 1, ..Load::new(Kind::Job) };
    let mut released = start_released_worker(programs.released, &create_config(single_call));
    released.join();
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let lock = runtime.block_on(server.client().inspect("job")).unwrap();
    let retries = Load { pause: ms(20), ..Load::new(Kind::Job) };
    let current = Worker::start(programs.current, &create_config(retries));
    current.wait_for_body_start(Kind::Job, 2 * HOLD_AT_LEAST);

    let history = read_history([&released, &current]);
    let [first, second, ..] = &history.bodies[..] else {
        return vec![format!("expected two runs of the job: {:?}", history.bodies)];
    };
    let mut violations = Vec::new();
    let gap = Duration::from_micros(second.started_at - first.requested_at);
    println!("  hold_at_least={HOLD_AT_LEAST:?}: the next run came after {gap:.2?}");
    if gap < HOLD_AT_LEAST || history.skipped_count == 0 {
        violations.push(format!("hold_at_least was not honoured: {first:?}, {second:?}"));
    }
    let holders = lock.map(|lock| lock.holders).unwrap_or_default();
    println!("  inspect: {holders:?}");
    let expected = (HolderKind::Kept, released.pid(), first.token);
    if !holders.iter().map(|it| (it.kind, it.pid, it.token)).eq([expected]) {
        violations.push(format!("inspect does not show {expected:?}"));
    }
    violations
}

/// Starts `program` with `config` under the field names of version 0.1.
fn start_released_worker(program: &Path, config: &WorkerConfig) -> Worker {
    let convert_load = |load: &Load| {
        let ledger_mode = match load.ledger_mode {
            LedgerMode::Off => "Off",
            LedgerMode::Unfenced => "Unguarded",
            LedgerMode::Fenced => "Fenced",
        };
        json!({
            "kind": load.kind, "tasks": load.task_count, "calls": load.call_count,
            "keys": load.key_count, "body": load.body_duration, "pause": load.pause,
            "bookkeeping": ledger_mode,
        })
    };
    let mut argument = json!(config);
    argument["loads"] = config.loads.iter().map(convert_load).collect();
    Worker::start_with_argument(program, config, &argument.to_string())
}
