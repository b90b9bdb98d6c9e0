//! Checks a history for violations of each lock kind's invariants.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use crate::history::{BodyRecord, History, Timestamp, convert_to_micros};
use crate::windows::{Windows, ranges_overlap};
use crate::workload::{HOLD_AT_MOST, Kind, PERIOD, PERMITS};

/// Minimum difference between two fair request times that implies their arrival order at Redis.
const ARRIVAL_TOLERANCE: Timestamp = 400_000;
/// Redis rounds times to milliseconds.
const ROUNDING_TOLERANCE: Timestamp = 2000;

/// The faults and options under which a history was recorded.
#[derive(Default)]
pub struct RunConditions {
    pub windows: Windows,
    /// Fault and recovery intervals, during which a fair waiter may lose its queue entry.
    pub fault_intervals: Vec<Range<Timestamp>>,
    pub hold_at_least: Timestamp,
    /// The servers' Unix time minus a `Timestamp`, modulo `PERIOD`.
    pub clock_offset: Timestamp,
}

pub struct Violation {
    pub invariant: &'static str,
    pub bodies: Vec<BodyRecord>,
}

#[derive(Default)]
pub struct CheckResult {
    pub violations: Vec<Violation>,
    /// The anomalies inside each documented window.
    pub window_counts: BTreeMap<&'static str, usize>,
    /// The maximum number of concurrent bodies, by key.
    pub peak_counts: HashMap<String, usize>,
}

impl CheckResult {
    pub fn describe_violations(&self) -> Vec<String> {
        self.violations.iter().map(|it| format!("{}: {:?}", it.invariant, it.bodies)).collect()
    }
}

/// `history.bodies` must be sorted by `started_at`.
pub fn check_history(history: &History, conditions: &RunConditions) -> CheckResult {
    let mut by_key: HashMap<&str, Vec<&BodyRecord>> = HashMap::new();
    for body in &history.bodies {
        body.keys.iter().for_each(|key| by_key.entry(key).or_default().push(body));
    }
    let mut checker = Checker { conditions, check_result: CheckResult::default() };
    for (key, bodies) in &by_key {
        checker.check_exclusion(key, bodies);
        checker.check_tokens(bodies);
        checker.check_durations(bodies);
        bodies.windows(2).for_each(|pair| checker.check_sequence(pair[0], pair[1]));
    }
    for (key, token) in &history.once_values {
        let bodies = by_key.get(key.as_str()).map_or(&[][..], Vec::as_slice);
        if !bodies.iter().any(|body| body.token == *token) {
            checker.record_anomaly("a once call returned a value that no body did", bodies, None);
        }
    }
    checker.check_result.violations.sort_by_key(|it| it.bodies.last().map(|it| it.started_at));
    checker.check_result
}

struct Checker<'a> {
    conditions: &'a RunConditions,
    check_result: CheckResult,
}

impl Checker<'_> {
    fn check_exclusion(&mut self, key: &str, bodies: &[&BodyRecord]) {
        let (mut active, mut peak_count) = (Vec::<&BodyRecord>::new(), 0);
        for body in bodies {
            active.retain(|earlier| earlier.last_step_at > body.started_at);
            active.push(body);
            peak_count = peak_count.max(active.len());
            while !may_coexist(&active) {
                let stale = self.find_stale_body(&active);
                self.record_anomaly("bodies overlap", &active, stale.map(|(_, window)| window));
                match stale {
                    Some((index, _)) => drop(active.remove(index)),
                    None => active = vec![body],
                }
            }
        }
        self.check_result.peak_counts.insert(key.to_owned(), peak_count);
    }

    /// Returns the index of a body whose lock may have ended inside a window, and that window.
    fn find_stale_body(&self, active: &[&BodyRecord]) -> Option<(usize, &'static str)> {
        active.iter().enumerate().find_map(|(index, stale)| {
            let mut successors = active.iter().filter(|other| other.token > stale.token);
            let window =
                successors.find_map(|it| self.conditions.windows.explain_overlap(stale, it))?;
            Some((index, window))
        })
    }

    fn check_tokens(&mut self, bodies: &[&BodyRecord]) {
        let mut highest: Option<&BodyRecord> = None;
        for body in bodies {
            match highest {
                Some(earlier) if body.token <= earlier.token => {
                    let window = self.find_stale_body(&[earlier, body]).map(|(_, window)| window);
                    self.record_anomaly("a token did not increase", &[earlier, body], window);
                }
                _ if body.kind.is_exclusive() => highest = Some(body),
                _ => {}
            }
        }
    }

    fn check_durations(&mut self, bodies: &[&BodyRecord]) {
        for body in bodies.iter().filter(|body| body.kind == Kind::Bounded) {
            if body.last_step_at - body.started_at > convert_to_micros(HOLD_AT_MOST) {
                self.record_anomaly("a body exceeded hold_at_most", &[body], None);
            }
        }
    }

    /// `first` and `second` are consecutive bodies of one key.
    fn check_sequence(&mut self, first: &BodyRecord, second: &BodyRecord) {
        let conditions = self.conditions;
        // Both grants were made in this interval.
        let grants = first.requested_at.min(second.requested_at)..second.started_at;
        let earliest = grants.start.saturating_sub(ROUNDING_TOLERANCE);
        let latest = grants.end + ROUNDING_TOLERANCE;
        let invariant = match first.kind {
            Kind::Once => "a once body ran twice",
            Kind::Job if latest - grants.start < conditions.hold_at_least => {
                "a job ran twice within hold_at_least"
            }
            Kind::Periodic if self.get_period_index(earliest) == self.get_period_index(latest) => {
                "a job ran twice in one period"
            }
            Kind::Fair if second.requested_at + ARRIVAL_TOLERANCE < first.requested_at => {
                if !conditions.fault_intervals.iter().any(|fault| ranges_overlap(fault, &grants)) {
                    self.record_anomaly("a fair caller ran out of order", &[first, second], None);
                }
                return;
            }
            _ => return,
        };
        let window = conditions.windows.explain_repeat(first, second);
        self.record_anomaly(invariant, &[first, second], window);
    }

    /// A call in the last 5% of a period counts for the next.
    fn get_period_index(&self, time: Timestamp) -> u64 {
        let period = convert_to_micros(PERIOD);
        (time + self.conditions.clock_offset + period / 20) / period
    }

    /// Counts the anomaly under `window`, or else records a violation of `invariant`.
    fn record_anomaly(
        &mut self,
        invariant: &'static str,
        bodies: &[&BodyRecord],
        window: Option<&'static str>,
    ) {
        match window {
            Some(window) => *self.check_result.window_counts.entry(window).or_default() += 1,
            None => {
                let bodies = bodies.iter().copied().cloned().collect();
                self.check_result.violations.push(Violation { invariant, bodies });
            }
        }
    }
}

fn may_coexist(active: &[&BodyRecord]) -> bool {
    let all = |kind| active.iter().all(|body| body.kind == kind);
    active.len() <= 1 || all(Kind::Read) || (all(Kind::Permit) && active.len() <= PERMITS as usize)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::windows::{self, Incident};

    const MS: Timestamp = 1000;

    /// Its pid is `token`, and it starts as soon as it is requested.
    fn create_body(kind: Kind, token: u32, interval_ms: Range<u64>) -> BodyRecord {
        BodyRecord {
            pid: token,
            kind,
            keys: vec!["k".to_owned()],
            token: token.into(),
            requested_at: interval_ms.start * MS,
            started_at: interval_ms.start * MS,
            start_delay: 0,
            last_step_at: interval_ms.end * MS,
            ended: true,
        }
    }

    fn create_pair(kind: Kind, first_ms: Range<u64>, second_ms: Range<u64>) -> Vec<BodyRecord> {
        vec![create_body(kind, 1, first_ms), create_body(kind, 2, second_ms)]
    }

    /// Returns the invariants that `bodies` violate, and the windows that they fall into.
    fn list_anomalies(bodies: Vec<BodyRecord>, windows: Windows) -> Vec<&'static str> {
        let conditions =
            RunConditions { windows, hold_at_least: 100 * MS, ..RunConditions::default() };
        let result = check_history(&History { bodies, ..History::default() }, &conditions);
        let invariants = result.violations.iter().map(|violation| violation.invariant);
        invariants.chain(result.window_counts.into_keys()).collect()
    }

    fn create_windows(incident: Incident) -> Windows {
        Windows { incidents: vec![incident], has_default_leases: true, ..Windows::default() }
    }

    #[test]
    fn each_invariant_violation_is_reported() {
        let overtaken = BodyRecord { requested_at: 0, ..create_body(Kind::Fair, 2, 600..601) };
        let cases = [
            ("overlap", create_pair(Kind::Exclusive, 0..10, 5..15)),
            ("overlap", vec![create_body(Kind::Read, 1, 0..9), create_body(Kind::Write, 2, 5..9)]),
            ("overlap", (0..=PERMITS).map(|n| create_body(Kind::Permit, n, n.into()..9)).collect()),
            ("did not increase", [0..1, 5..6].map(|it| create_body(Kind::Write, 2, it)).into()),
            ("hold_at_least", create_pair(Kind::Job, 0..1, 50..51)),
            ("hold_at_most", vec![create_body(Kind::Bounded, 1, 0..9000)]),
            ("out of order", vec![create_body(Kind::Fair, 1, 500..501), overtaken]),
            ("once body", create_pair(Kind::Once, 0..1, 9000..9001)),
            ("one period", create_pair(Kind::Periodic, 480..481, 900..901)),
        ];
        for (invariant, bodies) in cases {
            let anomalies = list_anomalies(bodies, Windows::default());
            assert!(matches!(anomalies[..], [it] if it.contains(invariant)), "{invariant}");
        }
        let adjacent_periods = create_pair(Kind::Periodic, 460..461, 480..481);
        assert_eq!(list_anomalies(adjacent_periods, Windows::default()), [""; 0]);
    }

    #[test]
    fn a_once_value_must_come_from_a_body_of_its_key() {
        for (token, expected_count) in [(1, 0), (2, 1)] {
            let history = History {
                bodies: vec![create_body(Kind::Once, 1, 0..1)],
                once_values: vec![("k".to_owned(), token)],
                ..History::default()
            };
            let violations = check_history(&history, &RunConditions::default()).violations;
            assert_eq!(violations.len(), expected_count);
        }
    }

    #[test]
    fn a_pause_explains_only_the_body_with_the_lower_token() {
        for (paused_index, expected) in [(0, windows::PAUSED_STEP), (1, "bodies overlap")] {
            let mut bodies = create_pair(Kind::Exclusive, 0..10, 5..15);
            bodies[paused_index].start_delay = 500 * MS;
            assert_eq!(list_anomalies(bodies, Windows::default()), [expected]);
        }
    }

    #[test]
    fn a_clock_step_explains_only_a_lease_that_it_ends_and_only_for_two_seconds() {
        for (step_ms, stale_ms, expected) in [
            (120_000, 0..2900, windows::CLOCK_STEP),
            (120_000, 0..3100, "bodies overlap"),
            (120_000, 1100..2900, "bodies overlap"),
            (2000, 0..2900, "bodies overlap"),
        ] {
            let step = Incident::ClockStep { interval: 999 * MS..1000 * MS, step: step_ms * MS };
            let bodies = create_pair(Kind::LongLease, stale_ms, 1200..1300);
            assert_eq!(list_anomalies(bodies, create_windows(step)), [expected]);
        }
    }

    #[test]
    fn a_restart_explains_an_overlap_only_with_a_new_client_or_an_unreachable_holder() {
        for (snapshot_at, new_pid, unreachable_pid, expected) in [
            (None, 9, 9, "bodies overlap"),
            (None, 2, 9, windows::NEW_CLIENT_AT_RESTART),
            (Some(0), 2, 9, "bodies overlap"),
            (Some(0), 9, 1, windows::LATE_RESTORE),
            (Some(0), 9, 2, "bodies overlap"),
        ] {
            let downtime = 900 * MS..1000 * MS;
            let mut windows = create_windows(Incident::DataLoss { snapshot_at, downtime });
            windows.startups.insert(new_pid, 950 * MS..1100 * MS);
            windows.outages.push((Some(unreachable_pid), 0..3000 * MS));
            let bodies = create_pair(Kind::LongLease, 0..2000, 1200..1300);
            assert_eq!(list_anomalies(bodies, windows), [expected]);
        }
    }

    #[test]
    fn a_restart_explains_only_a_once_record_that_its_snapshot_lacks() {
        let twice = "a once body ran twice";
        for (first_ms, expected) in [(400, twice), (600, windows::LOST_RECORD), (1100, twice)] {
            let downtime = 900 * MS..1000 * MS;
            let restart = Incident::DataLoss { snapshot_at: Some(500 * MS), downtime };
            let bodies = create_pair(Kind::Once, first_ms..first_ms + 1, 4000..4001);
            assert_eq!(list_anomalies(bodies, create_windows(restart)), [expected]);
        }
    }

    #[test]
    fn a_promotion_explains_only_a_client_that_started_before_the_name_moved() {
        for (spawned_ms, expected) in
            [(100, windows::NEW_CLIENT_AT_PROMOTION), (300, "bodies overlap")]
        {
            let promotion = Incident::Promotion { interval: 0..3000 * MS, moved_at: 200 * MS };
            let mut windows = create_windows(promotion);
            windows.startups.insert(2, spawned_ms * MS..400 * MS);
            let bodies = create_pair(Kind::Exclusive, 1000..1100, 1050..1150);
            assert_eq!(list_anomalies(bodies, windows), [expected]);
        }
    }
}
