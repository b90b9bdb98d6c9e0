//! The direct connections of callers that block their thread.

use std::io::{BufRead, BufReader, Write};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use redis::Parser;
use tokio_util::sync::CancellationToken;

use super::direct_request::{DirectRequest, open_direct_stream, parse_integer_reply};
use super::status::ServerStatus;
use super::stream::BlockingStream;
use crate::protocol::script::MAX_BATCH;
use crate::protocol::{BackendError, Operation, Outcome};
use crate::time::{MonotonicTime, ms};

/// Further threads share batches on the background thread.
const MAX_BLOCKING_CONNECTIONS: usize = 2;
const RECONNECT_DELAY: Duration = ms(1000);

#[derive(Default)]
pub(super) struct BlockingPool(Mutex<PoolState>);

#[derive(Default)]
struct PoolState {
    idle: Vec<BlockingConnection>,
    /// Idle, in use or being opened.
    connection_count: usize,
    reconnect_at: MonotonicTime,
}

struct BlockingConnection {
    stream: BufReader<Box<dyn BlockingStream>>,
    parser: Box<Parser>,
    generation: CancellationToken,
}

impl BlockingPool {
    /// Returns `None` if nothing was sent, as when no connection is idle.
    pub fn execute(
        self: &Arc<Self>,
        status: &Arc<ServerStatus>,
        operations: &[Operation],
    ) -> Option<Vec<Outcome>> {
        let mut connection = (operations.len() <= MAX_BATCH).then(|| self.take_idle(status))??;
        let mut bytes = Vec::new();
        let request = DirectRequest::encode(status, &connection.generation, operations, &mut bytes);
        let outcomes = request.map(|request| connection.execute(status, request, &bytes));
        self.put_back(status, matches!(outcomes, Some(Some(_))).then_some(connection));
        Some(outcomes?.unwrap_or_else(|| {
            let error =
                BackendError::unanswered(&status.label, "a direct connection failed or stalled");
            vec![Outcome::Failed(error); operations.len()]
        }))
    }

    /// Starts to open a connection for later calls if none is idle.
    fn take_idle(self: &Arc<Self>, status: &Arc<ServerStatus>) -> Option<BlockingConnection> {
        let mut state = self.0.lock();
        let idle = state.idle.pop();
        if idle.is_none()
            && state.connection_count < MAX_BLOCKING_CONNECTIONS
            && state.reconnect_at <= status.get_time()
        {
            state.connection_count += 1;
            let (pool, owned_status) = (self.clone(), status.clone());
            status.environment.runtime.spawn(async move {
                pool.put_back(&owned_status, BlockingConnection::connect(&owned_status).await);
            });
        }
        idle
    }

    /// `None` stands for a connection that has failed.
    fn put_back(&self, status: &ServerStatus, connection: Option<BlockingConnection>) {
        let mut state = self.0.lock();
        match connection {
            Some(connection) => state.idle.push(connection),
            None => {
                state.connection_count -= 1;
                state.reconnect_at = status.get_time() + RECONNECT_DELAY;
            }
        }
    }
}

impl BlockingConnection {
    async fn connect(status: &Arc<ServerStatus>) -> Option<Self> {
        let open = open_direct_stream(status.clone()).await?;
        let timeouts = status.get_direct_timeouts()?;
        let timeout = timeouts.confirmation.unwrap_or(timeouts.stall);
        let stream = BufReader::new(open.stream.into_blocking(timeout).ok()?);
        Some(Self { stream, parser: Box::default(), generation: open.generation })
    }

    fn execute(
        &mut self,
        status: &ServerStatus,
        mut request: DirectRequest<&[Operation]>,
        bytes: &[u8],
    ) -> Option<Vec<Outcome>> {
        let writer = self.stream.get_mut();
        writer.write_all(bytes).and_then(|()| writer.flush()).ok()?;
        // The parser reads ahead, so once it is used it gets all of the request's replies.
        let mut uses_parser = false;
        while !request.is_answered() {
            let reply = if !uses_parser
                && let Some((reply, length)) = parse_integer_reply(self.stream.fill_buf().ok()?)
            {
                self.stream.consume(length);
                reply
            } else {
                uses_parser = true;
                self.parser.parse_value(&mut self.stream).ok()?
            };
            request.add_reply(status, &self.generation, &reply)?;
        }
        request.finish(status, &self.generation).map(|(_, outcomes)| outcomes)
    }
}
