//! The background thread's connections to one server, and the choice between them.

use std::sync::Arc;
use std::time::Duration;

use super::dialer::{Endpoint, Progress};
use super::multiplexed::{Connection, OpenStream, parse_reply};
use super::reconnect::{ReconnectingConnection, WaitLimits, limit_attempt};
use super::status::{Role, ServerStatus};
use crate::protocol::{BackendError, Operation};

/// A stalled connection takes no further request beyond this many, which bounds its memory.
const MAX_STALLED_REQUESTS: usize = 256;

pub(super) struct ConnectionPool {
    pub status: Arc<ServerStatus>,
    general: ReconnectingConnection,
    /// Keeps renewals and probes from queueing behind callers.
    renewal: ReconnectingConnection,
    /// `WAIT` blocks its connection, so operations that need it are spread over several.
    confirming: [ReconnectingConnection; 4],
}

impl ConnectionPool {
    pub fn new(status: Arc<ServerStatus>) -> Self {
        let (general, renewal, confirming) = Default::default();
        Self { status, general, renewal, confirming }
    }

    /// Returns a connection for commands other than lock operations.
    pub async fn get_general(&self) -> Result<Arc<Connection>, BackendError> {
        let retry = self.status.environment.timeouts.retry;
        self.get_working(&self.general, WaitLimits { stall: retry, connect: retry }, true).await
    }

    /// `blocks` is true if `WAIT` will follow `operations`.
    pub async fn get_for_operations(
        &self,
        operations: &[Operation],
        blocks: bool,
    ) -> Result<Arc<Connection>, BackendError> {
        let timeouts = &self.status.environment.timeouts;
        // Slightly below the resend interval, so that a resend finds the connection stalled.
        let renewals = operations.iter().filter(|operation| operation.is_renewal());
        let resend_intervals = renewals.map(|operation| operation.lock_options.get_lease() / 6);
        let limit = resend_intervals.fold(timeouts.retry, Duration::min) * 9 / 10;
        let (preferred, stall) = if operations.iter().all(Operation::is_renewal) {
            (&self.renewal, limit)
        } else if blocks {
            let count_in_flight = |candidate: &&ReconnectingConnection| {
                candidate.get_open().map_or(0, |connection| connection.get_in_flight_count())
            };
            let least_loaded = self.confirming.iter().min_by_key(count_in_flight);
            (least_loaded.unwrap_or(&self.general), limit + timeouts.replica_confirmation)
        } else {
            (&self.general, limit)
        };
        let accepts_stalled = !operations.iter().any(Operation::is_acquire);
        self.get_working(preferred, WaitLimits { stall, connect: limit }, accepts_stalled).await
    }

    /// Returns `preferred` or its replacement. Failing that, it returns any open connection.
    async fn get_working(
        &self,
        preferred: &ReconnectingConnection,
        limits: WaitLimits,
        accepts_stalled: bool,
    ) -> Result<Arc<Connection>, BackendError> {
        let ServerStatus { environment, label, .. } = &*self.status;
        let connect = |progress| open_connection(self.status.clone(), progress);
        preferred.get_or_connect(environment, label, limits, connect).await.or_else(|error| {
            let all = [&self.general, &self.renewal].into_iter().chain(&self.confirming);
            let candidates = all.filter_map(ReconnectingConnection::get_open).map(|connection| {
                (
                    (connection.is_stalled(limits.stall), connection.get_in_flight_count()),
                    connection,
                )
            });
            match candidates.min_by_key(|(load, _)| *load) {
                Some(((false, _), connection)) => Ok(connection),
                Some(((true, ..MAX_STALLED_REQUESTS), connection)) if accepts_stalled => {
                    Ok(connection)
                }
                _ => Err(error),
            }
        })
    }

    /// Refreshes the status. After a suspected failover it also asks through a new connection,
    /// since the open ones would stay on the old primary.
    pub async fn probe_server(&self) -> Result<(), BackendError> {
        let status = &self.status;
        let timeouts = &status.environment.timeouts;
        if status.suspects_failover() {
            let progress = Progress::default();
            let attempt = open_connection(status.clone(), progress.clone());
            if limit_attempt(status.label.clone(), timeouts.command, progress, attempt)
                .await
                .is_ok()
            {
                return Ok(());
            }
        }
        let result = async {
            let limits = WaitLimits { stall: timeouts.retry, connect: timeouts.retry };
            let connection = self.get_working(&self.renewal, limits, true).await?;
            let (probe, sent_at) = (status.plan_probe(false), status.get_time());
            let pipeline = probe.build_pipeline(&status.environment.identity);
            let replies = connection.send_pipeline(pipeline).await?;
            let report = probe.parse_replies(&status.label, replies, sent_at, status.get_time())?;
            status.apply_probe(report, Some(&connection.generation));
            Ok(())
        };
        result.await.inspect_err(|_| status.mark_unreachable())
    }
}

/// Connects on the current runtime, and identifies the server before the stream is used.
pub(super) async fn open_probed_stream(
    status: &ServerStatus,
    endpoint: &Endpoint,
    progress: &Progress,
) -> Result<OpenStream, BackendError> {
    let (probe, sent_at) = (status.plan_probe(true), status.get_time());
    let pipeline = probe.build_pipeline(&status.environment.identity);
    let (stream, replies) = endpoint.open_stream(&pipeline, progress).await?;
    let report = probe.parse_replies(&status.label, replies, sent_at, status.get_time())?;
    let round_trip = report.round_trip;
    Ok(OpenStream { stream, round_trip, generation: status.apply_probe(report, None) })
}

async fn open_connection(
    status: Arc<ServerStatus>,
    progress: Progress,
) -> Result<Connection, BackendError> {
    let environment = &status.environment;
    let endpoint = environment.dialer.prepare_endpoint(&status.address, &progress).await?;
    let open = open_probed_stream(&status, &endpoint, &progress).await?;
    let (observer, generation) = (status.clone(), open.generation.clone());
    let handle_close = move || {
        if !generation.is_cancelled() {
            observer.mark_unreachable();
        }
        observer.probe_request.notify_one();
    };
    let (label, clock) = (status.label.clone(), environment.clock.clone());
    let connection =
        Connection::start(label, open, &environment.timeouts, clock, handle_close).await?;
    if let Role::QuorumMember(build_command) = status.role {
        let command = build_command(&environment.identity, &status.get_info());
        for reply in connection.send_pipeline(redis::pipe().add_command(command).clone()).await? {
            parse_reply::<redis::Value>(&status.label, reply)?;
        }
    }
    Ok(connection)
}
