//! Workers contend while a seeded schedule injects faults; then the history is checked.

mod client_faults;
pub mod mixed_versions;
mod schedule;
mod server_faults;
mod testbed;

use std::collections::{BTreeMap, HashMap};
use std::fmt::{self, Write};
use std::mem;
use std::ops::Range;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, UNIX_EPOCH};

use self::schedule::Schedule;
use self::testbed::{FaultLog, HOLD_AT_LEAST, Testbed};
use crate::Deployment;
use crate::checker::{RunConditions, Violation, check_history};
use crate::history::{SECOND, Timestamp, convert_to_micros, now};
use crate::windows::ranges_overlap;
use crate::workload::Kind;

/// The time before the first fault, in which the order of fair callers is checked.
const FAULT_FREE_TIME: Duration = Duration::from_secs(3);
/// How long a fault may affect calls after it is healed.
const RECOVERY_TIME: Timestamp = 5 * SECOND;
const ROUNDS_PER_STUCK_CHECK: usize = 12;

pub struct Plan {
    pub deployment: Deployment,
    pub seed: u64,
    pub fault_count: usize,
    pub worker_program: PathBuf,
}

pub struct Report {
    pub body_count: usize,
    pub fault_counts: BTreeMap<&'static str, usize>,
    /// Faults that were active together with another.
    pub overlapping_fault_count: usize,
    pub lost_count: usize,
    pub once_body_count: usize,
    /// `once` calls that returned a value, and those that returned `Unfinished`.
    pub once_value_count: usize,
    pub unfinished_count: usize,
    pub fenced_increment_count: i64,
    /// The anomalies inside each documented window.
    pub window_counts: BTreeMap<&'static str, usize>,
    pub violations: Vec<String>,
}

pub fn run_plan(plan: &Plan) -> Report {
    let mut testbed = Testbed::start(plan);
    let started_at = now();
    sleep(FAULT_FREE_TIME);
    let mut violations = inject_faults(&testbed, plan);
    let history = testbed.stop_workers();

    let FaultLog { faults, mut windows } = mem::take(testbed.log.get_mut().unwrap());
    windows.has_default_leases = plan.deployment != Deployment::Quorum;
    let intervals = faults.iter().map(|(_, it)| it.start..it.end + RECOVERY_TIME);
    let conditions = RunConditions {
        windows,
        fault_intervals: intervals.chain(Some(0..started_at + SECOND / 2)).collect(),
        hold_at_least: convert_to_micros(HOLD_AT_LEAST),
        clock_offset: measure_clock_offset(),
    };
    let check_result = check_history(&history, &conditions);
    let describe = |violation| describe_violation(violation, &faults, started_at);
    violations.extend(check_result.violations.iter().map(describe));
    let [balances, expected] = ["balances", "expected"]
        .map(|table| testbed.ledger.query::<HashMap<String, i64>>(&format!("HGETALL {table}")));
    if balances != expected {
        violations.push(format!("fenced writes were lost: {balances:?}, not {expected:?}"));
    }

    let mut fault_counts = BTreeMap::new();
    faults.iter().for_each(|(name, _)| *fault_counts.entry(*name).or_default() += 1);
    let is_overlapping = |(_, interval): &&(_, Range<Timestamp>)| {
        faults.iter().any(|(_, other)| other != interval && ranges_overlap(interval, other))
    };
    Report {
        body_count: history.bodies.len(),
        fault_counts,
        overlapping_fault_count: faults.iter().filter(is_overlapping).count(),
        lost_count: history.failures.iter().filter(|status| **status == 500).count(),
        once_body_count: history.bodies.iter().filter(|body| body.kind == Kind::Once).count(),
        once_value_count: history.once_values.len(),
        unfinished_count: history.unfinished_count,
        fenced_increment_count: balances.values().sum(),
        window_counts: check_result.window_counts,
        violations,
    }
}

/// Returns a violation for each key that was found stuck.
fn inject_faults(testbed: &Testbed, plan: &Plan) -> Vec<String> {
    let (mut schedule, mut violations) = (Schedule::new(plan.deployment, plan.seed), Vec::new());
    for round in 1.. {
        let remaining_count = plan.fault_count - testbed.log.lock().unwrap().faults.len();
        if round % ROUNDS_PER_STUCK_CHECK == 0 || remaining_count == 0 {
            let describe = |lock| format!("a lock is stuck before round {round}: {lock}");
            violations.extend(testbed.find_stuck_keys().iter().map(describe));
        }
        if remaining_count == 0 {
            break;
        }
        schedule.run_round(testbed, remaining_count);
    }
    violations
}

/// Returns the Unix time minus a `Timestamp`. A preemption between the two reads lowers a sample.
fn measure_clock_offset() -> Timestamp {
    let samples = (0..10).map(|_| convert_to_micros(UNIX_EPOCH.elapsed().unwrap()) - now());
    samples.max().unwrap()
}

/// Lists the bodies of `violation` and the faults just before it, in seconds since `origin`.
fn describe_violation(
    violation: &Violation,
    faults: &[(&str, Range<Timestamp>)],
    origin: Timestamp,
) -> String {
    let format_time = |time: Timestamp| format!("{:.3}", (time as f64 - origin as f64) / 1e6);
    let mut text = violation.invariant.to_owned();
    for body in &violation.bodies {
        let [requested, started, last_step] =
            [body.requested_at, body.started_at, body.last_step_at].map(format_time);
        let _ = write!(
            text,
            "\n      {started}..{last_step} {:?} {:?}, pid {}, token {}, requested at {requested}",
            body.kind, body.keys, body.pid, body.token
        );
    }
    let starts = || violation.bodies.iter().map(|body| body.started_at);
    let period =
        starts().min().unwrap_or(0).saturating_sub(RECOVERY_TIME)..starts().max().unwrap_or(0);
    for (name, interval) in faults.iter().filter(|(_, it)| ranges_overlap(it, &period)) {
        let [start, end] = [interval.start, interval.end].map(format_time);
        let _ = write!(text, "\n      {start}..{end} fault: {name}");
    }
    text
}

fn format_counts(counts: &BTreeMap<&str, usize>) -> String {
    let items = Vec::from_iter(counts.iter().map(|(name, count)| format!("{name}: {count}")));
    format!("{} ({})", counts.values().sum::<usize>(), items.join(", ")).replace(" ()", "")
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "  bodies: {}", self.body_count)?;
        writeln!(f, "  faults: {}", format_counts(&self.fault_counts))?;
        writeln!(f, "  faults that overlapped another: {}", self.overlapping_fault_count)?;
        writeln!(f, "  bodies cancelled by a loss: {}", self.lost_count)?;
        writeln!(
            f,
            "  once: {} bodies, {} values returned, {} calls refused as unfinished",
            self.once_body_count, self.once_value_count, self.unfinished_count
        )?;
        writeln!(f, "  fenced increments: {}", self.fenced_increment_count)?;
        writeln!(f, "  anomalies in documented windows: {}", format_counts(&self.window_counts))?;
        write!(f, "  violations: {}", self.violations.len())?;
        self.violations.iter().take(10).try_for_each(|violation| write!(f, "\n    {violation}"))
    }
}
