//! Detects that an address leads to another server process, and times the restart grace period.
//!
//! During the grace period no lock is granted, and holders restore the locks that the previous
//! process granted.

use std::time::Duration;

use super::server_info::ServerInfo;
use crate::config::RestartGrace;
use crate::time::{MonotonicTime, ms};

const AUTO_GRACE: Duration = ms(2000);
/// A cluster primary replies `CLUSTERDOWN` for this long after its start, also to a restore.
const CLUSTER_WRITE_DELAY: Duration = ms(2000);
/// More than the error of `ServerInfo::min_uptime` plus a usual reply latency.
const UPTIME_TOLERANCE: Duration = ms(2000);

#[derive(Default)]
pub(super) struct RestartTracker(Option<Process>);

struct Process {
    run_id: Option<String>,
    /// The latest report of the uptime, and when it arrived.
    min_uptime: Option<(Duration, MonotonicTime)>,
    /// The process started no later than this.
    started_by: MonotonicTime,
    grace_ends_at: MonotonicTime,
}

impl RestartTracker {
    /// Returns whether `info` is from another process than the previous one was.
    pub fn record_info(
        &mut self,
        info: &ServerInfo,
        grace: RestartGrace,
        now: MonotonicTime,
    ) -> bool {
        let has_changed = self.0.take_if(|process| !process.matches_info(info, now)).is_some();
        let uptime = info.min_uptime.unwrap_or_default();
        let auto_grace =
            if info.is_cluster { CLUSTER_WRITE_DELAY + AUTO_GRACE } else { AUTO_GRACE };
        let process = self.0.get_or_insert_with(|| {
            let period = match grace {
                RestartGrace::MinUptime(period) => period,
                RestartGrace::Auto if has_changed || info.has_loaded_data => auto_grace,
                RestartGrace::Auto => Duration::ZERO,
            };
            Process {
                run_id: info.run_id.clone(),
                min_uptime: None,
                started_by: now.checked_sub(uptime).unwrap_or(MonotonicTime::PAST),
                grace_ends_at: now + period.saturating_sub(uptime),
            }
        });
        process.min_uptime = info.min_uptime.map(|uptime| (uptime, now));
        // Uptime includes loading, during which no holder can restore its lock.
        if info.is_loading && grace != RestartGrace::MinUptime(Duration::ZERO) {
            process.grace_ends_at = process.grace_ends_at.max(now + auto_grace);
        }
        has_changed
    }

    /// Returns the grace period that is in progress at `now`.
    pub fn get_grace(&self, now: MonotonicTime) -> Option<Grace> {
        let process = self.0.as_ref().filter(|process| now < process.grace_ends_at)?;
        Some(Grace { started_by: process.started_by, ends_at: process.grace_ends_at })
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Grace {
    /// A lock that was last confirmed before this time may have been lost in the restart.
    pub started_by: MonotonicTime,
    pub ends_at: MonotonicTime,
}

impl Process {
    fn matches_info(&self, info: &ServerInfo, now: MonotonicTime) -> bool {
        match (&self.run_id, &info.run_id, self.min_uptime, info.min_uptime) {
            (Some(previous), Some(current), ..) => previous == current,
            (.., Some((previous, reported_at)), Some(current)) => {
                (previous + (now - reported_at)).saturating_sub(current) <= UPTIME_TOLERANCE
            }
            _ => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: MonotonicTime = MonotonicTime(3_600_000_000);

    /// Records each of `reports`, and returns what remains of the grace period.
    fn get_remaining(grace: RestartGrace, reports: &[&str]) -> Option<Duration> {
        let mut tracker = RestartTracker::default();
        for report in reports {
            tracker.record_info(&ServerInfo::parse(&report.replace(' ', "\n")), grace, NOW);
        }
        tracker.get_grace(NOW).map(|grace| grace.ends_at - NOW)
    }

    #[test]
    fn the_automatic_grace_period_needs_evidence_of_a_restart() {
        let (new, old) = ("run_id:a uptime_in_seconds:0", "run_id:b uptime_in_seconds:99");
        for (reports, expected) in [
            (&[new][..], None),
            (&[new, old], None),
            (&[old, new], Some(AUTO_GRACE)),
            (&["uptime_in_seconds:99", "uptime_in_seconds:0"], Some(AUTO_GRACE)),
            (&["uptime_in_seconds:2 rdb_last_load_keys_loaded:1"], Some(ms(1000))),
            (&["uptime_in_seconds:0 db0:keys=2,expires=1"], Some(AUTO_GRACE)),
            (&["uptime_in_seconds:0 db0:keys=2,expires=1 rdb_changes_since_last_save:2"], None),
            (&["uptime_in_seconds:99 loading:1"], Some(AUTO_GRACE)),
            (&[old, "run_id:a uptime_in_seconds:0 cluster_enabled:1"], Some(ms(4000))),
        ] {
            assert_eq!(get_remaining(RestartGrace::Auto, reports), expected, "{reports:?}");
        }
    }

    #[test]
    fn a_minimum_uptime_assumes_the_latest_possible_start() {
        let report = "uptime_in_seconds:10 server_time_usec:7250000";
        assert_eq!(get_remaining(ms(30_000).into(), &[report]), Some(ms(20_750)));
    }
}
