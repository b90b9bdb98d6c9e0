//! Traces and metrics.
//!
//! Subscribers and recorders are foreign code, so events of the background thread are reported by
//! a thread of their own. Warnings and errors are rate-limited. Metrics are labelled by the lock's
//! name and never by its key, which would create a series for each resource.

mod calls;
mod incidents;

pub(crate) use self::calls::{HoldMetrics, report_acquisition};
pub(crate) use self::incidents::{IncidentKind, defer, is_warning_due, report_incident};
