//! One request on a direct connection, which a caller uses on its own runtime or thread to save two
//! thread switches. It only calls the script and `WAIT`: after any failure, the background thread's
//! connections take over, and they classify the error.

use std::ops::Deref;
use std::sync::Arc;

use redis::Value;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::call::{decode_reply, encode_call, encode_wait};
use super::dialer::Progress;
use super::multiplexed::OpenStream;
use super::pool::open_probed_stream;
use super::probe::Routing;
use super::status::ServerStatus;
use crate::protocol::{BackendError, BackendErrorKind, Operation, Outcome, script};

/// A method that returns `None` means that the connection must be closed.
pub(super) struct DirectRequest<B> {
    operations: B,
    /// Those of the calls that have been answered.
    outcomes: Vec<Outcome>,
    /// The most operations in one call.
    max_call_length: usize,
    /// How many replicas the unanswered `WAIT` requires; zero if there is none.
    required_replica_count: u32,
}

impl<B: Deref<Target = [Operation]>> DirectRequest<B> {
    /// Appends the commands to `bytes`, if a connection of `generation` may send them.
    pub fn encode(
        status: &ServerStatus,
        generation: &CancellationToken,
        operations: B,
        bytes: &mut Vec<u8>,
    ) -> Option<Self> {
        let policy = status.get_call_policy();
        status.get_direct_timeouts()?;
        if policy.rejection.is_some() || policy.needs_recount || generation.is_cancelled() {
            return None;
        }
        let max_call_length = if policy.routing == Routing::Single { usize::MAX } else { 1 };
        for call in script::split_into_calls(&operations).flat_map(|it| it.chunks(max_call_length))
        {
            encode_call(status, &policy, call, false).write_packed_command(bytes);
        }
        let mut required_replica_count = 0;
        if policy.required_replica_count > 0 && operations.iter().any(Operation::needs_confirmation)
        {
            encode_wait(status, &policy).write_packed_command(bytes);
            required_replica_count = policy.required_replica_count;
        }
        let outcomes = Vec::with_capacity(operations.len());
        Some(Self { operations, outcomes, max_call_length, required_replica_count })
    }

    /// Fails if `reply` is from another server, is too old to be a sample of its clock, or reports
    /// too few replicas.
    pub fn add_reply(
        &mut self,
        status: &ServerStatus,
        generation: &CancellationToken,
        reply: &Value,
    ) -> Option<()> {
        let age = status.get_time() - self.operations.first()?.sent_at;
        if generation.is_cancelled() || age > status.environment.timeouts.max_direct_stall {
            return None;
        }
        let unanswered = &self.operations[self.outcomes.len()..];
        let unanswered = &unanswered[..unanswered.len().min(self.max_call_length)];
        let Some(call) = script::split_into_calls(unanswered).next() else {
            let required_count = i64::from(std::mem::take(&mut self.required_replica_count));
            return matches!(reply, Value::Int(count) if *count >= required_count).then_some(());
        };
        self.outcomes.extend(decode_reply(status, call, reply).unwrap_or_else(|error| {
            // The retry can load the script, split the call or follow a redirection.
            let error = BackendError { kind: BackendErrorKind::Transient, ..error };
            vec![Outcome::Failed(error); call.len()]
        }));
        Some(())
    }

    pub fn is_answered(&self) -> bool {
        self.outcomes.len() == self.operations.len() && self.required_replica_count == 0
    }

    /// Records the outcomes of an answered request and returns them, unless the server has changed.
    /// That check comes last, since a release that is recorded after a change is not repeated.
    pub fn finish(
        self,
        status: &ServerStatus,
        generation: &CancellationToken,
    ) -> Option<(B, Vec<Outcome>)> {
        status.record_outcomes(&self.operations, &self.outcomes, self.operations.first()?.sent_at);
        (!generation.is_cancelled()).then_some((self.operations, self.outcomes))
    }
}

/// Returns the reply that `bytes` start with, and its length, if it is a whole integer. Every
/// uncontended call gets one, for which the general parser is needlessly slow.
pub(super) fn parse_integer_reply(bytes: &[u8]) -> Option<(Value, usize)> {
    let line = bytes.strip_prefix(b":")?.split_inclusive(|byte| *byte == b'\n').next()?;
    let number = str::from_utf8(line.strip_suffix(b"\r\n")?).ok()?.parse().ok()?;
    Some((Value::Int(number), 1 + line.len()))
}

/// Must run on the background thread: a caller's runtime may be parked between the probe and its
/// reply, which would then describe the server as it was long ago.
pub(super) async fn open_direct_stream(status: Arc<ServerStatus>) -> Option<OpenStream> {
    let (environment, progress) = (&status.environment, Progress::default());
    let opening = async {
        let endpoint = environment.dialer.prepare_endpoint(&status.address, &progress).await?;
        open_probed_stream(&status, &endpoint, &progress).await
    };
    timeout(environment.timeouts.command, opening).await.ok()?.ok()
}
