//! One script call: its command for a given server, and the outcomes in its reply.

use redis::{Cmd, Value};

use super::probe::Routing;
use super::status::{CallPolicy, ServerStatus};
use crate::protocol::script::{self, Context};
use crate::protocol::{BackendError, Operation, Outcome};
use crate::time::to_millis;

/// `operations` are one of [`script::split_into_calls`].
pub(super) fn encode_call(
    status: &ServerStatus,
    policy: &CallPolicy,
    operations: &[Operation],
    includes_source: bool,
) -> Cmd {
    let environment = &status.environment;
    let earliest = operations.iter().filter(|it| it.has_deadline()).map(|it| it.sent_at).min();
    let deadline = earliest.map(|sent_at| sent_at + environment.timeouts.command);
    let slot_counter =
        (policy.routing == Routing::BySlot).then(|| find_slot_counter(status, operations));
    let context = Context {
        identity: &environment.identity,
        internal_keys: match &slot_counter {
            Some(counter) => counter.as_slice(),
            None if status.is_quorum_member() => &status.internal_keys,
            None => &status.internal_keys[..1],
        },
        waiting: policy.waiting,
        deadline: deadline.map_or(0, |deadline| status.to_server_time(deadline)),
        grace_until: policy.grace.map_or(0, |grace| status.to_server_time(grace.ends_at)),
        field_ttl: policy.uses_field_ttl,
        interop: environment.interop,
        includes_source,
    };
    script::encode(operations, &context)
}

/// The command that waits until the required replicas have the connection's writes.
pub(super) fn encode_wait(status: &ServerStatus, policy: &CallPolicy) -> Cmd {
    let timeout = status.environment.timeouts.replica_confirmation;
    redis::cmd("WAIT").arg(policy.required_replica_count).arg(to_millis(timeout)).take()
}

/// Names the counter only where it is needed: while a slot migrates, a call with two keys fails.
fn find_slot_counter(status: &ServerStatus, operations: &[Operation]) -> Option<String> {
    let uses_counter = |it: &&Operation| it.is_acquire() || it.get_raised_token() > 0;
    let key = &operations.iter().find(uses_counter)?.key;
    Some(status.environment.slot_counters.get_counter_key(&status.internal_keys[0], key))
}

/// Returns one outcome for each of `operations`, or the error of the whole call.
pub(super) fn decode_reply(
    status: &ServerStatus,
    operations: &[Operation],
    reply: &Value,
) -> Result<Vec<Outcome>, BackendError> {
    if let Value::ServerError(error) = reply {
        return Err(BackendError::from_server_error(&status.label, error));
    }
    let reply = script::decode(operations, reply, &status.label).ok_or_else(|| {
        BackendError::unanswered(&status.label, "the script's reply is malformed")
    })?;
    if reply.server_time > 0 {
        status.record_server_time(reply.server_time);
    }
    Ok(reply.outcomes)
}
