//! The traces and metrics of each call, which are reported on the caller's thread.

use std::borrow::Cow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use tracing::Span;

use super::incidents::{IncidentKind, report_incident};
use crate::error::LockError;
use crate::time::MonotonicTime;

/// Reads the clock only if a recorder asks for the value.
#[cfg(feature = "metrics")]
struct LazySeconds<F>(F);

#[cfg(feature = "metrics")]
impl<F: FnOnce() -> Duration> metrics::IntoF64 for LazySeconds<F> {
    fn into_f64(self) -> f64 {
        self.0().as_secs_f64()
    }
}

/// Reports how a call's wait ended. `result` has the outcome of a call that did not fail.
#[expect(clippy::ptr_arg, reason = "a borrowed name is cloned without a copy")]
pub(crate) fn report_acquisition(
    name: &Cow<'static, str>,
    key: &str,
    result: Result<&'static str, &LockError>,
    get_wait: &dyn Fn() -> Duration,
) {
    let outcome = result.unwrap_or_else(|error| match error {
        LockError::Busy { .. } => "busy",
        LockError::Unavailable { .. } => "unavailable",
        LockError::InvalidKey { .. } => "invalid_key",
        LockError::Config { .. } => "config",
        LockError::Lost { .. } => "lost",
        LockError::Unfinished { .. } => "unfinished",
        LockError::Mismatch { .. } => "mismatch",
    });
    let lock = &**name;
    match result {
        Ok("acquired") => {
            tracing::debug!(lock, key, outcome, waited = ?get_wait(), "lock acquired")
        }
        Err(error) if error.http_status() >= 500 => {
            report_incident(IncidentKind::AcquireFailed, name, key, error);
        }
        _ => tracing::debug!(lock, key, outcome, waited = ?get_wait(), "lock not acquired"),
    }
    #[cfg(feature = "metrics")]
    {
        metrics::counter!("redislock_calls_total", "value" => name.clone(), "outcome" => outcome)
            .increment(1);
        metrics::histogram!("redislock_wait_seconds", "value" => name.clone())
            .record(LazySeconds(get_wait));
    }
}

/// Measures the time for which one call holds its lock.
pub(crate) struct HoldMetrics {
    name: Cow<'static, str>,
    /// `None` once the hold has been reported.
    started_at: Option<MonotonicTime>,
    #[cfg(feature = "metrics")]
    held_gauge: metrics::Gauge,
}

impl HoldMetrics {
    pub fn begin_hold(name: Cow<'static, str>) -> Self {
        #[cfg(feature = "metrics")]
        let held_gauge = metrics::gauge!("redislock_held", "value" => name.clone());
        #[cfg(feature = "metrics")]
        held_gauge.increment(1);
        Self {
            name,
            started_at: Some(MonotonicTime::now()),
            #[cfg(feature = "metrics")]
            held_gauge,
        }
    }

    pub fn get_name(&self) -> &str {
        &self.name
    }

    pub fn create_span(&self, token: u64) -> Span {
        tracing::info_span!("redis_lock", lock = &*self.name, token)
    }

    /// A panic of a subscriber or recorder is contained, as it would discard a body's result or
    /// abort a thread that is already unwinding.
    pub fn end_hold(&mut self) {
        let Some(started_at) = self.started_at.take() else { return };
        let get_duration = || MonotonicTime::now() - started_at;
        let _ = catch_unwind(AssertUnwindSafe(|| {
            tracing::debug!(lock = &*self.name, held = ?get_duration(), "lock released");
            #[cfg(feature = "metrics")]
            {
                self.held_gauge.decrement(1);
                metrics::histogram!("redislock_hold_seconds", "value" => self.name.clone())
                    .record(LazySeconds(get_duration));
            }
        }));
    }
}

impl Drop for HoldMetrics {
    fn drop(&mut self) {
        self.end_hold();
    }
}
