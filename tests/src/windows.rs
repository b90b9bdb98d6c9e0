//! The windows in which `docs/guarantees.md` promises less. Each rule names the bodies that one
//! incident can affect, so that any other anomaly remains a violation.

use std::collections::HashMap;
use std::ops::Range;

use crate::history::{BodyRecord, SECOND, Timestamp};
use crate::workload::Kind;

/// The automatic restart grace period, and the time in which a holder detects a clock step.
pub const DETECTION_TIME: Timestamp = 2 * SECOND;
/// A body starts with a third of its lease left, which is nearly 100 ms for `Kind::Bounded`.
const MIN_REMAINING_LEASE: Timestamp = 90_000;
/// A default lease always has more than this left during a run.
const MIN_REMAINING_DEFAULT_LEASE: Timestamp = 60 * SECOND;
/// The time after its first body in which a worker has connected to every server.
const CONNECT_TIME: Timestamp = SECOND / 2;

pub const PAUSED_STEP: &str = "a pause past the lease within one step";
pub const CLOCK_STEP: &str = "a forward clock step";
pub const NEW_CLIENT_AT_RESTART: &str = "a new client during a restart without data";
pub const LATE_RESTORE: &str = "a holder unreachable during the restart grace period";
pub const LOST_RECORD: &str = "a record lost in a restart";
pub const NEW_CLIENT_AT_PROMOTION: &str = "a new client between a promotion and the name's move";

#[derive(Clone, Debug)]
pub enum Incident {
    /// A primary was down for `downtime`, and restarted with its data of `snapshot_at`, or with none.
    DataLoss { snapshot_at: Option<Timestamp>, downtime: Range<Timestamp> },
    /// Server clocks stepped forward by `step` during `interval`.
    ClockStep { interval: Range<Timestamp>, step: Timestamp },
    /// Two servers were primaries during `interval`. The name moved at `moved_at`.
    Promotion { interval: Range<Timestamp>, moved_at: Timestamp },
}

#[derive(Default)]
pub struct Windows {
    pub incidents: Vec<Incident>,
    /// When the worker with this pid, or every worker, was frozen or cut off from a server.
    pub outages: Vec<(Option<u32>, Range<Timestamp>)>,
    /// From each worker's spawn to its first body, by pid.
    pub startups: HashMap<u32, Range<Timestamp>>,
    /// Whether `Kind::LongLease` has the default lease.
    pub has_default_leases: bool,
}

impl Windows {
    /// Returns the window that explains why `stale` ran beside or after `successor`, whose token
    /// is greater.
    pub fn explain_overlap(
        &self,
        stale: &BodyRecord,
        successor: &BodyRecord,
    ) -> Option<&'static str> {
        let has_default_lease = self.has_default_leases && stale.kind == Kind::LongLease;
        if stale.start_delay > MIN_REMAINING_LEASE && !has_default_lease {
            return Some(PAUSED_STEP);
        }
        let is_undetected = |interval: &Range<Timestamp>| {
            spans_interval(stale, successor, interval)
                && stale.last_step_at <= self.get_detection_deadline(stale.pid, interval.end)
        };
        self.incidents.iter().find_map(|incident| match incident {
            Incident::ClockStep { interval, step } => {
                let ends_lease = !has_default_lease || *step > MIN_REMAINING_DEFAULT_LEASE;
                (ends_lease && is_undetected(interval)).then_some(CLOCK_STEP)
            }
            Incident::DataLoss { snapshot_at, downtime } if is_undetected(downtime) => {
                let until_grace_ends = downtime.start..downtime.end + DETECTION_TIME;
                // A holder that is reachable for either half of the grace period must restore.
                let midpoint = downtime.end + DETECTION_TIME / 2;
                if snapshot_at.is_none() && self.is_new_client(successor.pid, &until_grace_ends) {
                    Some(NEW_CLIENT_AT_RESTART)
                } else {
                    let mut outages = self.list_outages(stale.pid);
                    outages.any(|outage| outage.contains(&midpoint)).then_some(LATE_RESTORE)
                }
            }
            _ => self.explain_split(incident, [stale, successor]),
        })
    }

    /// Returns the window that explains why `second` ran although `hold_at_least`, `every` or
    /// `once` recorded `first`.
    pub fn explain_repeat(&self, first: &BodyRecord, second: &BodyRecord) -> Option<&'static str> {
        self.incidents.iter().find_map(|incident| match incident {
            Incident::ClockStep { interval, .. } => {
                let may_expire = first.kind != Kind::Once;
                (may_expire && spans_interval(first, second, interval)).then_some(CLOCK_STEP)
            }
            Incident::DataLoss { snapshot_at, downtime } => {
                let is_lost = snapshot_at.is_none_or(|it| it < first.started_at);
                (is_lost && spans_interval(first, second, downtime)).then_some(LOST_RECORD)
            }
            Incident::Promotion { .. } => self.explain_split(incident, [first, second]),
        })
    }

    /// A client that never saw the replica attached gets grants from the old primary.
    fn explain_split(&self, incident: &Incident, bodies: [&BodyRecord; 2]) -> Option<&'static str> {
        let Incident::Promotion { interval, moved_at } = incident else { return None };
        let uses_old_primary = |body: &&BodyRecord| {
            self.is_new_client(body.pid, &(interval.start..*moved_at))
                && ranges_overlap(&(body.requested_at..body.started_at), interval)
        };
        bodies.iter().any(uses_old_primary).then_some(NEW_CLIENT_AT_PROMOTION)
    }

    /// Returns when the worker `pid` has been reachable for `DETECTION_TIME` after `incident_at`.
    fn get_detection_deadline(&self, pid: u32, incident_at: Timestamp) -> Timestamp {
        let mut outages = Vec::from_iter(self.list_outages(pid));
        outages.sort_by_key(|outage| outage.start);
        outages.iter().fold(incident_at + DETECTION_TIME, |deadline, outage| {
            if outage.start < deadline {
                deadline.max(outage.end + DETECTION_TIME)
            } else {
                deadline
            }
        })
    }

    fn list_outages(&self, pid: u32) -> impl Iterator<Item = &Range<Timestamp>> {
        let outages = self.outages.iter();
        outages.filter(move |(target, _)| target.is_none_or(|it| it == pid)).map(|(_, it)| it)
    }

    fn is_new_client(&self, pid: u32, interval: &Range<Timestamp>) -> bool {
        let startup = self.startups.get(&pid);
        startup.is_some_and(|it| ranges_overlap(&(it.start..it.end + CONNECT_TIME), interval))
    }
}

/// Whether `earlier` may have been granted before an incident during `interval`, and `later` after it.
fn spans_interval(earlier: &BodyRecord, later: &BodyRecord, interval: &Range<Timestamp>) -> bool {
    earlier.requested_at < interval.end && interval.start < later.started_at
}

pub fn ranges_overlap(a: &Range<Timestamp>, b: &Range<Timestamp>) -> bool {
    a.start < b.end && b.start < a.end
}
