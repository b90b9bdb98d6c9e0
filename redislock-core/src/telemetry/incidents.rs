//! Rate-limited warnings and errors, and the reporter thread.
//!
//! Incidents of one kind and lock name are merged, so memory stays bounded while a subscriber is
//! blocked. Each log line has the latest key and cause, and the number of incidents it stands for.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;
use std::{mem, thread};

use parking_lot::{Mutex, MutexGuard};

use crate::background::{self, ProcessLocal};
use crate::time::{MonotonicTime, ms};

/// The least time between two lines of one kind and name, and between two lines of one kind.
const NAME_INTERVAL: Duration = ms(1000);
const KIND_INTERVAL: Duration = ms(250);
/// Further names are merged under the empty name.
const MAX_NAMES: usize = 256;
const MAX_DEFERRED: usize = 256;

static REPORTER: ProcessLocal<Reporter> = ProcessLocal::new();

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum IncidentKind {
    Lost,
    RenewalFailed,
    AcquireFailed,
    WaitTimedOut,
    BodyCancelled,
    SingletonFailed,
}

#[derive(Default)]
struct Reporter {
    state: Mutex<ReporterState>,
}

#[derive(Default)]
struct ReporterState {
    series: BTreeMap<(IncidentKind, String), Series>,
    next_line_by_kind: BTreeMap<IncidentKind, MonotonicTime>,
    deferred: Vec<Box<dyn FnOnce() + Send>>,
    thread: Option<thread::Thread>,
}

/// The unreported incidents of one kind and name.
#[derive(Default)]
struct Series {
    key: String,
    cause: String,
    unlogged_count: u64,
    uncounted_count: u64,
    next_line_at: MonotonicTime,
}

/// What is due to be reported for one series.
struct Report {
    kind: IncidentKind,
    name: String,
    counter_increment: u64,
    /// The key, the cause and the number of incidents.
    line: Option<(String, String, u64)>,
}

/// Logs and counts an incident. On a caller's thread the first of a burst is reported at once, in
/// the caller's span. `cause` must be the library's own type.
pub(crate) fn report_incident(kind: IncidentKind, name: &str, key: &str, cause: &dyn Display) {
    let reporter = REPORTER.get_or_init(Reporter::default);
    let (cause, mut state) = (cause.to_string(), reporter.state.lock());
    let id = state.resolve_series_id(kind, name);
    let series = state.series.entry(id.clone()).or_default();
    let was_pending = series.unlogged_count > 0;
    key.clone_into(&mut series.key);
    series.cause = cause;
    series.unlogged_count += 1;
    series.uncounted_count += 1;
    let report = (!background::is_current_thread()).then(|| state.take_report(id));
    // The thread also removes reported series, which would otherwise use up `MAX_NAMES`.
    if !was_pending {
        reporter.wake_thread(&mut state);
    }
    drop(state);
    report.into_iter().for_each(Report::emit);
}

/// Applies the rate limit to a warning that the caller emits by itself.
pub(crate) fn is_warning_due(kind: IncidentKind, name: &str) -> bool {
    let reporter = REPORTER.get_or_init(Reporter::default);
    let mut state = reporter.state.lock();
    let id = state.resolve_series_id(kind, name);
    let is_due = state.reserve_line(id);
    if is_due {
        reporter.wake_thread(&mut state);
    }
    is_due
}

/// Runs `emit` on the reporter thread. It is discarded if that thread is too far behind.
pub(crate) fn defer(emit: impl FnOnce() + Send + 'static) {
    let reporter = REPORTER.get_or_init(Reporter::default);
    let mut state = reporter.state.lock();
    if state.deferred.len() < MAX_DEFERRED {
        state.deferred.push(Box::new(emit));
        reporter.wake_thread(&mut state);
    }
}

impl Reporter {
    fn wake_thread(&'static self, state: &mut ReporterState) {
        match &state.thread {
            Some(thread) => thread.unpark(),
            None => {
                let builder = thread::Builder::new().name("redislock-report".into());
                state.thread =
                    builder.spawn(|| self.run_thread()).ok().map(|it| it.thread().clone());
            }
        }
    }

    fn run_thread(&self) {
        let mut state = self.state.lock();
        loop {
            let now = MonotonicTime::now();
            state.series.retain(|_, it| it.unlogged_count > 0 || now < it.next_line_at);
            // The series that has waited longest gets its kind's next line.
            let mut ids: Vec<_> = state.series.keys().cloned().collect();
            ids.sort_by_key(|id| state.series[id].next_line_at);
            let reports: Vec<_> = ids.into_iter().map(|id| state.take_report(id)).collect();
            let deferred = mem::take(&mut state.deferred);
            MutexGuard::unlocked(&mut state, || {
                reports.into_iter().for_each(Report::emit);
                deferred.into_iter().for_each(|emit| drop(catch_unwind(AssertUnwindSafe(emit))));
            });
            let is_idle = state.series.is_empty() && state.deferred.is_empty();
            let wait =
                || if is_idle { thread::park() } else { thread::park_timeout(KIND_INTERVAL) };
            MutexGuard::unlocked(&mut state, wait);
        }
    }
}

impl ReporterState {
    fn resolve_series_id(&self, kind: IncidentKind, name: &str) -> (IncidentKind, String) {
        let id = (kind, name.to_owned());
        let has_room = self.series.len() < MAX_NAMES || self.series.contains_key(&id);
        if has_room { id } else { (kind, String::new()) }
    }

    fn reserve_line(&mut self, id: (IncidentKind, String)) -> bool {
        let (now, next_line_at) =
            (MonotonicTime::now(), self.next_line_by_kind.entry(id.0).or_default());
        if now < *next_line_at {
            return false;
        }
        let series = self.series.entry(id).or_default();
        let is_due = series.next_line_at <= now;
        if is_due {
            (*next_line_at, series.next_line_at) = (now + KIND_INTERVAL, now + NAME_INTERVAL);
        }
        is_due
    }

    fn take_report(&mut self, id: (IncidentKind, String)) -> Report {
        let has_incident = self.series.get(&id).is_some_and(|series| series.unlogged_count > 0);
        let has_line = has_incident && self.reserve_line(id.clone());
        let series = self.series.entry(id.clone()).or_default();
        let Series { key, cause, unlogged_count, uncounted_count, .. } = series;
        Report {
            kind: id.0,
            name: id.1,
            counter_increment: mem::take(uncounted_count),
            line: has_line.then(|| (mem::take(key), mem::take(cause), mem::take(unlogged_count))),
        }
    }
}

impl Report {
    fn emit(self) {
        let _ = catch_unwind(AssertUnwindSafe(|| self.increment_counter()));
        let _ = catch_unwind(AssertUnwindSafe(|| self.log_line()));
    }

    fn increment_counter(&self) {
        let _counter = match self.kind {
            _ if self.counter_increment == 0 => return,
            IncidentKind::Lost => "redislock_lost_total",
            IncidentKind::RenewalFailed => "redislock_renewal_failures_total",
            IncidentKind::BodyCancelled => "redislock_cancelled_total",
            _ => return,
        };
        #[cfg(feature = "metrics")]
        metrics::counter!(_counter, "value" => self.name.clone()).increment(self.counter_increment);
    }

    fn log_line(&self) {
        let Some((key, cause, count)) = &self.line else { return };
        let lock = &*self.name;
        let message = match self.kind {
            IncidentKind::Lost => return tracing::error!(lock, key, cause, count, "lock lost"),
            IncidentKind::RenewalFailed => "lock renewal failed; retrying",
            IncidentKind::AcquireFailed | IncidentKind::WaitTimedOut => "lock not acquired",
            IncidentKind::BodyCancelled => "locked body cancelled",
            IncidentKind::SingletonFailed => "singleton body failed; competing again",
        };
        tracing::warn!(lock, key, cause, count, "{message}");
    }
}
