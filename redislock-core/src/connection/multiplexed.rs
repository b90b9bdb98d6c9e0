//! One open connection that concurrent requests share, and its stall detection.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, FromRedisValue, Pipeline, RedisConnectionInfo, Value};
use tokio::sync::{Notify, Semaphore};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::stream::Stream;
use crate::protocol::{BackendError, BackendErrorKind, Timeouts};
use crate::time::{Clock, MonotonicTime};

pub(super) struct Connection {
    label: Arc<str>,
    requests: MultiplexedConnection,
    driver: JoinHandle<()>,
    /// Cancelled when the address leads to another server than this connection does.
    pub generation: CancellationToken,
    reply_timeout: Duration,
    health: Arc<Health>,
}

/// A stream after its handshake.
pub(super) struct OpenStream {
    pub stream: Box<dyn Stream>,
    pub generation: CancellationToken,
    pub round_trip: Duration,
}

struct Health {
    counters: Mutex<Counters>,
    replied: Notify,
    clock: Clock,
}

struct Counters {
    in_flight_count: usize,
    /// The requests in flight that have exceeded `Timeouts::command`.
    overdue_count: usize,
    last_progress_at: MonotonicTime,
    min_round_trip: Duration,
}

/// Counts a request as in flight until its reply arrives or it is dropped.
struct InFlightGuard {
    health: Arc<Health>,
    sent_at: MonotonicTime,
    is_overdue: bool,
}

impl Connection {
    /// Calls `handle_close` if the peer closes the stream or its generation ends.
    pub async fn start(
        label: Arc<str>,
        open: OpenStream,
        timeouts: &Timeouts,
        clock: Clock,
        handle_close: impl FnOnce() + Send + 'static,
    ) -> Result<Self, BackendError> {
        let (requests, driver) = multiplex_stream(&label, open.stream).await?;
        let driver = open.generation.clone().run_until_cancelled_owned(driver);
        let driver = tokio::spawn(async {
            driver.await;
            handle_close();
        });
        let counters = Mutex::new(Counters {
            in_flight_count: 0,
            overdue_count: 0,
            last_progress_at: clock.now(),
            min_round_trip: open.round_trip,
        });
        let health = Arc::new(Health { counters, replied: Notify::new(), clock });
        let (generation, reply_timeout) = (open.generation, timeouts.command);
        Ok(Self { label, requests, driver, generation, reply_timeout, health })
    }

    /// Returns one value for each command of `pipeline`. An error reply is a value.
    pub async fn send_pipeline(&self, pipeline: Pipeline) -> Result<Vec<Value>, BackendError> {
        let (mut guard, mut requests) = (InFlightGuard::new(&self.health), self.requests.clone());
        let mut request =
            Box::pin(
                async move { requests.send_packed_commands(&pipeline, 0, pipeline.len()).await },
            );
        let cause = match timeout(self.reply_timeout, &mut request).await {
            _ if self.generation.is_cancelled() => "the address leads to another server".to_owned(),
            Ok(Ok(replies)) => {
                guard.record_reply();
                return Ok(replies);
            }
            Ok(Err(error)) => {
                self.driver.abort();
                format!("the connection was closed ({error})")
            }
            Err(_) => {
                // A late reply shows that the connection works. The task ends with the driver.
                guard.mark_overdue();
                tokio::spawn(async move { request.await.inspect(|_| guard.record_reply()) });
                format!("no reply within command_timeout = {:?}", self.reply_timeout)
            }
        };
        Err(BackendError::unanswered(&self.label, cause))
    }

    pub fn is_open(&self) -> bool {
        !self.driver.is_finished() && !self.generation.is_cancelled()
    }

    /// Whether a request is overdue, or no reply has come for `stall_timeout`. On a slow link the
    /// threshold is two round trips instead.
    pub fn is_stalled(&self, stall_timeout: Duration) -> bool {
        let counters = self.health.counters.lock();
        let threshold = stall_timeout.max(counters.min_round_trip * 2);
        counters.overdue_count > 0
            || (counters.in_flight_count > 0
                && counters.last_progress_at + threshold <= self.health.clock.now())
    }

    pub fn get_in_flight_count(&self) -> usize {
        self.health.counters.lock().in_flight_count
    }

    /// Waits until replies arrive and the connection is no longer stalled.
    pub async fn wait_for_recovery(&self, stall_timeout: Duration) {
        loop {
            let replied = self.health.replied.notified();
            if !self.is_stalled(stall_timeout) && self.is_open() {
                return;
            }
            replied.await;
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

impl InFlightGuard {
    fn new(health: &Arc<Health>) -> Self {
        let (mut counters, sent_at) = (health.counters.lock(), health.clock.now());
        if counters.in_flight_count == 0 {
            counters.last_progress_at = sent_at;
        }
        counters.in_flight_count += 1;
        Self { health: health.clone(), sent_at, is_overdue: false }
    }

    fn mark_overdue(&mut self) {
        self.is_overdue = true;
        self.health.counters.lock().overdue_count += 1;
    }

    fn record_reply(self) {
        let (mut counters, now) = (self.health.counters.lock(), self.health.clock.now());
        counters.last_progress_at = now;
        counters.min_round_trip = counters.min_round_trip.min(now - self.sent_at);
    }
}

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        let mut counters = self.health.counters.lock();
        counters.in_flight_count -= 1;
        counters.overdue_count -= usize::from(self.is_overdue);
        drop(counters);
        self.health.replied.notify_waiters();
    }
}

/// Connection options for a stream whose handshake is complete.
pub(super) fn get_empty_login() -> RedisConnectionInfo {
    RedisConnectionInfo::default().set_skip_set_lib_name()
}

/// Returns the sender and the future that drives `stream`. Neither uses a timer, since a caller's
/// runtime may have none.
pub(super) async fn multiplex_stream(
    label: &str,
    stream: Box<dyn Stream>,
) -> Result<(MultiplexedConnection, BoxFuture<'static, ()>), BackendError> {
    let config =
        AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    // A request that waited for buffer space could be overtaken by a later one.
    let config = config.set_pipeline_buffer_size(Semaphore::MAX_PERMITS);
    let (requests, driver) =
        MultiplexedConnection::new_with_config(&get_empty_login(), stream, config)
            .await
            .map_err(|error| BackendError::new(BackendErrorKind::Unreachable, label, error))?;
    Ok((requests, Box::pin(driver)))
}

/// Converts `reply`, or returns the error that it is.
pub(crate) fn parse_reply<T: FromRedisValue>(label: &str, reply: Value) -> Result<T, BackendError> {
    if let Value::ServerError(error) = &reply {
        return Err(BackendError::from_server_error(label, error));
    }
    redis::from_redis_value(reply)
        .map_err(|error| BackendError::new(BackendErrorKind::Refused, label, error))
}
