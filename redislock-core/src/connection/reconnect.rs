//! A connection that is replaced when it closes or stalls. A stalled connection is kept until its
//! replacement exists, since the server may accept no other.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use redis::{Pipeline, Value};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::dialer::{Dialer, Progress};
use super::environment::Environment;
use super::multiplexed::{Connection, OpenStream};
use crate::config::Address;
use crate::protocol::{BackendError, BackendErrorKind};
use crate::time::{MonotonicTime, ms};

/// How long a failed attempt is reported to later callers, so that an outage is no busy loop.
const RECONNECT_DELAY: Duration = ms(50);

#[derive(Default)]
pub(crate) struct ReconnectingConnection(Arc<watch::Sender<State>>);

#[derive(Default)]
struct State {
    current: Option<Arc<Connection>>,
    /// The attempt in flight.
    attempt: Option<Progress>,
    /// The error of the latest completed attempt, and when the next may start.
    failure: Option<(BackendError, MonotonicTime)>,
}

/// The timeouts of one [`ReconnectingConnection::get_or_connect`].
#[derive(Clone, Copy)]
pub(super) struct WaitLimits {
    /// How long the connection may make no progress before it is replaced.
    pub stall: Duration,
    /// How long to wait for a new connection. The attempt continues afterwards.
    pub connect: Duration,
}

impl ReconnectingConnection {
    /// Sends `commands` to a server that stores none of this client's locks, such as a Sentinel.
    pub async fn query(
        &self,
        environment: &Arc<Environment>,
        dialer: &Arc<Dialer>,
        address: &Address,
        commands: Pipeline,
    ) -> Result<Vec<Value>, BackendError> {
        let label: Arc<str> = address.to_string().into();
        let connect = |progress| {
            let (environment, dialer) = (environment.clone(), dialer.clone());
            let (address, label) = (address.clone(), label.clone());
            async move {
                let Environment { clock, timeouts, .. } = &*environment;
                let endpoint = dialer.prepare_endpoint(&address, &progress).await?;
                // Any reply shows whether the server accepts the connection.
                let (ping, started_at) = (redis::pipe().cmd("PING").clone(), clock.now());
                let (stream, _) = endpoint.open_stream(&ping, &progress).await?;
                let (generation, round_trip) = (CancellationToken::new(), clock.now() - started_at);
                let open = OpenStream { stream, generation, round_trip };
                Connection::start(label, open, timeouts, clock.clone(), || ()).await
            }
        };
        let timeouts = &environment.timeouts;
        let limits = WaitLimits { stall: timeouts.retry, connect: timeouts.reply };
        let connection = self.get_or_connect(environment, &label, limits, connect).await?;
        connection.send_pipeline(commands).await
    }

    /// Makes the next request open a new connection.
    pub fn disconnect(&self) {
        self.0.send_modify(|state| state.current = None);
    }

    /// Returns the open connection, even if it is stalled.
    pub(super) fn get_open(&self) -> Option<Arc<Connection>> {
        self.0.borrow().current.clone().filter(|connection| connection.is_open())
    }

    /// Returns a connection that is not stalled, and calls `connect` if that takes a new one.
    pub(super) async fn get_or_connect<F>(
        &self,
        environment: &Environment,
        label: &Arc<str>,
        limits: WaitLimits,
        connect: impl FnOnce(Progress) -> F,
    ) -> Result<Arc<Connection>, BackendError>
    where
        F: Future<Output = Result<Connection, BackendError>> + Send + 'static,
    {
        let stalled = match self.get_open() {
            Some(connection) if !connection.is_stalled(limits.stall) => return Ok(connection),
            stalled => stalled,
        };
        let progress = self.start_attempt(environment, label, connect)?;
        let mut states = self.0.subscribe();
        let attempt = async {
            let _ = states.wait_for(|state| state.attempt.is_none()).await;
        };
        let recovery = async {
            let Some(connection) = stalled else { return pending().await };
            connection.wait_for_recovery(limits.stall).await;
            connection
        };
        let transient = |cause| BackendError::new(BackendErrorKind::Transient, label, cause);
        tokio::select! {
            biased;
            () = attempt => {}
            connection = recovery => return Ok(connection),
            () = sleep(limits.connect) => return Err(transient(progress.describe_stall())),
        }
        if let Some((error, _)) = &self.0.borrow().failure {
            return Err(error.clone());
        }
        self.get_open().ok_or_else(|| transient("a new connection was closed".to_owned()))
    }

    /// Joins the attempt in flight if there is one.
    fn start_attempt<F>(
        &self,
        environment: &Environment,
        label: &Arc<str>,
        connect: impl FnOnce(Progress) -> F,
    ) -> Result<Progress, BackendError>
    where
        F: Future<Output = Result<Connection, BackendError>> + Send + 'static,
    {
        // Only the background thread gets here, so the state cannot change before `send_modify`.
        match &*self.0.borrow() {
            State { attempt: Some(progress), .. } => return Ok(progress.clone()),
            State { failure: Some((error, retry_at)), .. }
                if environment.clock.now() < *retry_at =>
            {
                return Err(error.clone());
            }
            _ => {}
        }
        let progress = Progress::default();
        self.0.send_modify(|state| state.attempt = Some(progress.clone()));
        let (limit, clock) = (environment.timeouts.command, environment.clock.clone());
        let attempt =
            limit_attempt(label.clone(), limit, progress.clone(), connect(progress.clone()));
        let state = self.0.clone();
        environment.runtime.spawn(async move {
            let result = attempt.await.map_err(|error| (error, clock.now() + RECONNECT_DELAY));
            state.send_modify(|state| {
                state.attempt = None;
                state.failure = result.map(|it| state.current = Some(Arc::new(it))).err();
            });
        });
        Ok(progress)
    }
}

/// Fails `attempt` after `limit`, with an error that names the step in `progress`.
pub(super) async fn limit_attempt<T>(
    label: Arc<str>,
    limit: Duration,
    progress: Progress,
    attempt: impl Future<Output = Result<T, BackendError>>,
) -> Result<T, BackendError> {
    timeout(limit, attempt).await.unwrap_or_else(|_| {
        Err(BackendError::new(BackendErrorKind::Unreachable, &label, progress.describe_stall()))
    })
}
