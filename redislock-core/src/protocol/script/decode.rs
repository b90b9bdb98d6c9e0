//! Decodes the script's reply into outcomes.

use redis::Value;

use super::source::*;
use super::stored::{StoredValue, decode_lock};
use crate::protocol::rules::{DEADLINE_PASSED, describe_entry_limit, describe_restart_grace};
use crate::protocol::{
    Action, BackendError, BackendErrorKind, Grant, OnceRecord, Operation, Outcome,
};
use crate::time::ms;

/// The commands that locking needs, as ACL rules.
pub(crate) const REQUIRED_COMMANDS: &str = "+eval +evalsha +time +get +set +del +exists +pttl \
    +pexpire +hget +hset +hsetnx +hdel +hlen +hkeys +hgetall";
/// The further commands that `Context::field_ttl` needs.
pub(crate) const FIELD_TTL_COMMANDS: &str = "+hpexpire +hpttl +persist";

const EXACT_NUMBER_LIMIT: u64 = 1 << 53;

pub(crate) struct Reply {
    /// The server's clock in microseconds; zero if the call did not read it.
    pub server_time: u64,
    pub outcomes: Vec<Outcome>,
}

/// Returns `None` for a reply that the script cannot have sent.
pub(crate) fn decode(operations: &[Operation], reply: &Value, address: &str) -> Option<Reply> {
    let (server_time, results) = match reply {
        Value::Array(values) => values.split_first()?,
        time => (time, &[][..]),
    };
    let (server_time, token) = match get_text(server_time).and_then(|it| it.split_once(' ')) {
        Some((time, token)) => (parse_digits(time)?, parse_digits(token)?),
        None => parse_number(server_time).map(|time| (time, time))?,
    };
    if server_time == 0 && operations.iter().any(Operation::is_acquire) {
        return None;
    }
    let get_default_outcome = |operation: &Operation| match operation.action {
        Action::Acquire { reserve_tokens, .. } => Outcome::Granted(Grant { token, reserve_tokens }),
        _ => Outcome::Done,
    };
    let mut outcomes: Vec<_> = operations.iter().map(get_default_outcome).collect();
    for result in results.chunks(3) {
        let [index, code, value] = result else { return None };
        let index = usize::try_from(parse_number(index)?).ok()?;
        let key = &operations.get(index)?.key;
        outcomes[index] = decode_result(key, parse_number(code)?, value, server_time, address)?;
    }
    Some(Reply { server_time, outcomes })
}

fn decode_result(
    key: &str,
    code: u64,
    value: &Value,
    server_time: u64,
    address: &str,
) -> Option<Outcome> {
    use BackendErrorKind::{Misconfigured, MissingQuorumMark, Refused, Transient, Unreachable};

    let fail = |kind, cause: &str| Outcome::Failed(BackendError::new(kind, address, cause));
    Some(match code {
        GRANTED | GRANTED_RESERVING => Outcome::Granted(Grant {
            token: parse_number(value)?,
            reserve_tokens: code == GRANTED_RESERVING,
        }),
        BUSY => Outcome::Busy { retry_in: ms(parse_number(value)?) },
        ABSENT => Outcome::Absent,
        FOUND => decode_inspection(key, value, server_time / 1000)?,
        RECORDED => Outcome::Recorded(decode_record(get_text(value)?)?),
        FAILED => Outcome::Failed(classify_script_error(address, get_text(value)?)),
        LATE => fail(Transient, DEADLINE_PASSED),
        IN_GRACE => fail(Transient, &describe_restart_grace(parse_number(value)?)),
        ENTRY_LIMIT => fail(Refused, &describe_entry_limit()),
        MISCONFIGURED => fail(Misconfigured, get_text(value)?),
        NOT_A_LOCK => fail(
            Misconfigured,
            &format!(
                "the key {key:?} is not a lock and was not deleted; a lock is this library's, \
                 Redisson's, or a string with a TTL. Check the name and `prefix`"
            ),
        ),
        MISSING_MARK => fail(
            MissingQuorumMark,
            "the server is new or restarted, and joins the quorum once the others answer",
        ),
        EXCLUDED => fail(
            Unreachable,
            &format!(
                "server excluded from the quorum for {} ms after possible data loss",
                parse_number(value)?
            ),
        ),
        _ => return None,
    })
}

/// Inside a script an ACL denial has no error code, and its text depends on the server version.
fn classify_script_error(address: &str, text: &str) -> BackendError {
    if !["can't run this command", "no permissions to run"].iter().any(|it| text.contains(it)) {
        return BackendError::from_reply(address, text);
    }
    let cause = format!(
        "the user's ACL denies a command that locks need; add `{REQUIRED_COMMANDS}`, and under a \
         volatile-* eviction policy `{FIELD_TTL_COMMANDS}` ({text})"
    );
    BackendError::new(BackendErrorKind::Misconfigured, address, cause)
}

fn decode_inspection(key: &str, value: &Value, now_ms: u64) -> Option<Outcome> {
    let [ttl, content] = value.as_sequence()? else { return None };
    let stored = match content.as_sequence() {
        Some(fields) => {
            let pairs = fields.as_chunks().0.iter();
            let pairs = pairs.filter_map(|[field, value]| get_text(field).zip(get_text(value)));
            StoredValue::Hash(pairs.collect())
        }
        None => StoredValue::Text(get_text(content).unwrap_or_default()),
    };
    let info = decode_lock(key, &stored, parse_number(ttl), now_ms);
    Some(info.map_or(Outcome::Absent, |info| Outcome::Found(Box::new(info))))
}

fn decode_record(content: &str) -> Option<OnceRecord> {
    Some(match content.split_at_checked(1)? {
        (RECORD_VALUE, json) => OnceRecord::Value(json.into()),
        (RECORD_UNSTORABLE, reason) => OnceRecord::Unstorable(reason.into()),
        (RECORD_UNFINISHED, _) => OnceRecord::Unfinished,
        (RECORD_MISMATCH, _) => OnceRecord::Mismatch,
        _ => return None,
    })
}

/// Accepts only what a Lua number represents exactly.
fn parse_number(value: &Value) -> Option<u64> {
    match value {
        Value::Int(number) => u64::try_from(*number).ok().filter(|it| *it < EXACT_NUMBER_LIMIT),
        digits => parse_digits(get_text(digits)?),
    }
}

fn parse_digits(digits: &str) -> Option<u64> {
    digits.parse().ok().filter(|number| *number < EXACT_NUMBER_LIMIT)
}

fn get_text(value: &Value) -> Option<&str> {
    let Value::BulkString(bytes) = value else { return None };
    str::from_utf8(bytes).ok()
}
