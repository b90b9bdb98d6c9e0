//! A direct connection on a caller's own runtime.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::stream::{self, BoxStream, StreamExt};
use redis::{RedisResult, Value};
use tokio::io::{AsyncBufReadExt, AsyncWrite, BufReader, WriteHalf};
use tokio_util::sync::CancellationToken;

use super::direct_request::{DirectRequest, open_direct_stream, parse_integer_reply};
use super::multiplexed::OpenStream;
use super::status::ServerStatus;
use super::stream::Stream;
use crate::protocol::{Operation, Outcome};

/// One task writes and reads it, since each further task between the socket and a caller makes
/// tokio wake another worker thread.
pub(crate) struct DirectChannel {
    status: Arc<ServerStatus>,
    generation: CancellationToken,
    writer: WriteHalf<Box<dyn Stream>>,
    replies: BoxStream<'static, RedisResult<Value>>,
    write_buffer: Vec<u8>,
    /// Oldest first.
    in_flight: VecDeque<DirectRequest<Batch>>,
}

/// Operations that get their outcomes together, and share one `WAIT`.
pub(crate) type Batch = Arc<[Operation]>;

/// Each method returns `None` if the connection must be closed. The operations in flight then may
/// or may not have run.
impl DirectChannel {
    pub fn enqueue_batch(&mut self, batch: Batch) -> Option<()> {
        let Self { status, generation, write_buffer, in_flight, .. } = self;
        DirectRequest::encode(status, generation, batch, write_buffer)
            .map(|it| in_flight.push_back(it))
    }

    /// Writes as much as the socket accepts, and has the task woken for the rest.
    pub fn write_batches(&mut self, cx: &mut Context<'_>) -> Option<()> {
        while !self.write_buffer.is_empty() {
            match Pin::new(&mut self.writer).poll_write(cx, &self.write_buffer) {
                Poll::Ready(Ok(length @ 1..)) => drop(self.write_buffer.drain(..length)),
                Poll::Ready(_) => return None,
                Poll::Pending => break,
            }
        }
        // TLS buffers its own output.
        (!matches!(Pin::new(&mut self.writer).poll_flush(cx), Poll::Ready(Err(_)))).then_some(())
    }

    pub fn poll_reply(&mut self, cx: &mut Context<'_>) -> Poll<Option<(Batch, Vec<Outcome>)>> {
        loop {
            if let Some(request) = self.in_flight.pop_front_if(|it| it.is_answered()) {
                return Poll::Ready(request.finish(&self.status, &self.generation));
            }
            let reply = ready!(self.replies.poll_next_unpin(cx)).and_then(Result::ok);
            let pair = reply.zip(self.in_flight.front_mut());
            if pair
                .and_then(|(reply, it)| it.add_reply(&self.status, &self.generation, &reply))
                .is_none()
            {
                return Poll::Ready(None);
            }
        }
    }
}

/// Opens a connection on the runtime that polls the future.
pub(super) async fn connect_async(status: Arc<ServerStatus>) -> Option<DirectChannel> {
    let opening = status.environment.runtime.spawn(open_direct_stream(status.clone()));
    let OpenStream { mut stream, generation, .. } = opening.await.ok()??;
    stream.move_to_current_runtime().ok()?;
    let (reader, writer) = tokio::io::split(stream);
    let replies = stream::unfold(
        (Default::default(), BufReader::new(reader), true),
        |(mut decoder, mut reader, is_decoder_empty)| async move {
            if is_decoder_empty
                && let Some((reply, length)) = parse_integer_reply(reader.fill_buf().await.ok()?)
            {
                reader.consume(length);
                return Some((Ok(reply), (decoder, reader, true)));
            }
            let reply = redis::parse_redis_value_async(&mut decoder, &mut reader).await;
            let is_decoder_empty = decoder.buffer().is_empty();
            Some((reply, (decoder, reader, is_decoder_empty)))
        },
    );
    let (replies, write_buffer, in_flight) = (replies.boxed(), Vec::new(), VecDeque::new());
    Some(DirectChannel { status, generation, writer, replies, write_buffer, in_flight })
}
