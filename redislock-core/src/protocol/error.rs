//! The failure of an operation, classified by what to do next.

use std::fmt::Display;
use std::sync::Arc;

use redis::{RedisError, ServerError, ServerErrorKind};

use crate::LockError;

/// Error codes that precede any write by the command or script, and whether each is transient.
/// The `redis` crate has a kind for only some of them.
const CODES_WITHOUT_EFFECT: [(&str, bool); 12] = [
    ("BUSY", true),
    ("CLUSTERDOWN", true),
    ("CROSSSLOT", true),
    ("LOADING", true),
    ("MASTERDOWN", true),
    ("NOREPLICAS", true),
    ("NOSCRIPT", true),
    ("READONLY", true),
    ("TRYAGAIN", true),
    ("MISCONF", false),
    ("NOAUTH", false),
    ("OOM", false),
];

const MIGRATION_HINT: &str =
    "the key's cluster slot is migrating, and grants no new lock until that migration ends";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum BackendErrorKind {
    /// Likely to end soon: retry for as long as the caller may wait for a reply.
    Transient,
    /// No connection could be made: only callers with wait time left retry.
    Unreachable,
    /// The server rejected the command.
    Refused,
    /// The server cannot be used with this configuration.
    Misconfigured,
    /// A cluster serves the key at `address`; with `once`, for this request only.
    Redirected { address: Arc<str>, once: bool },
    /// A quorum member has no record of its membership.
    MissingQuorumMark,
}

#[derive(Clone, Debug)]
pub(crate) struct BackendError {
    pub kind: BackendErrorKind,
    /// Whether the operation may have taken effect, or still may.
    pub in_doubt: bool,
    /// Whether the server replied `READONLY`, as a demoted primary does.
    pub is_read_only: bool,
    pub reason: Arc<str>,
}

impl BackendError {
    pub fn new(kind: BackendErrorKind, address: &str, cause: impl Display) -> Self {
        let reason = format!("{address}: {cause}").into();
        Self { kind, in_doubt: false, is_read_only: false, reason }
    }

    /// The request was sent and no usable reply arrived.
    pub fn unanswered(address: &str, cause: impl Display) -> Self {
        Self { in_doubt: true, ..Self::new(BackendErrorKind::Transient, address, cause) }
    }

    /// Classifies an error reply by its code.
    pub fn from_server_error(address: &str, error: &ServerError) -> Self {
        let text = format!("{} {}", error.code(), error.details().unwrap_or_default());
        let is_from_script = text.contains("user_script");
        if let Some((target, _slot)) = RedisError::from(error.clone()).redirect_node() {
            let once = error.kind() == Some(ServerErrorKind::Ask);
            let kind = BackendErrorKind::Redirected { address: target.into(), once };
            return Self::new(kind, address, text);
        }
        match error.kind() {
            _ if is_from_script => Self::from_reply(address, &text),
            Some(ServerErrorKind::NoPerm) => Self::new(BackendErrorKind::Refused, address, text),
            Some(ServerErrorKind::TryAgain) => {
                Self::from_codes(address, &text, [error.code()]).with_remedy(MIGRATION_HINT)
            }
            // A failover ends a blocked WAIT.
            _ if error.code() == "UNBLOCKED" => Self::unanswered(address, text),
            _ => Self::from_codes(address, &text, [error.code()]),
        }
    }

    /// Classifies the error of a command inside a script. Server versions wrap it differently, so
    /// its code may be any word of `text`.
    pub fn from_reply(address: &str, text: &str) -> Self {
        // Inside a script, a key of a migrating slot returns this instead of a redirection.
        if text.contains("non local key") {
            return Self::unanswered(address, text).with_remedy(MIGRATION_HINT);
        }
        Self::from_codes(address, text, text.split([' ', '-']))
    }

    fn from_codes<'a>(address: &str, text: &str, words: impl IntoIterator<Item = &'a str>) -> Self {
        let find_code = |word| CODES_WITHOUT_EFFECT.into_iter().find(|(code, _)| *code == word);
        let found = words.into_iter().find_map(find_code);
        let kind = match found {
            Some((_, true)) => BackendErrorKind::Transient,
            _ => BackendErrorKind::Refused,
        };
        Self {
            // A script that fails half way keeps its earlier writes.
            in_doubt: found.is_none(),
            is_read_only: matches!(found, Some(("READONLY", _))),
            ..Self::new(kind, address, text)
        }
    }

    /// Appends what the user can change.
    pub fn with_remedy(self, remedy: impl Display) -> Self {
        Self {
            reason: format!("{}; {remedy}", self.reason.trim_end_matches(['.', ' '])).into(),
            ..self
        }
    }

    /// Whether an immediate retry is pointless.
    pub fn is_final(&self) -> bool {
        matches!(self.kind, BackendErrorKind::Refused | BackendErrorKind::Misconfigured)
    }
}

impl From<BackendError> for LockError {
    fn from(error: BackendError) -> Self {
        match error.kind {
            BackendErrorKind::Misconfigured => Self::config(&*error.reason),
            _ => Self::unavailable(&*error.reason),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::BackendErrorKind::{Redirected, Refused, Transient};
    use super::*;

    #[test]
    fn only_an_error_that_can_follow_a_write_is_in_doubt() {
        for (text, kind, in_doubt) in [
            ("CLUSTERDOWN The cluster is down", Transient, false),
            ("BUSY Redis is busy", Transient, false),
            ("LOADING Redis is loading", Transient, false),
            ("NOREPLICAS Not enough good replicas", Transient, false),
            ("NOPERM no permissions for the 'BUSY' key", Refused, false),
            ("OOM command not allowed script: 1f, on @user_script:7.", Refused, false),
            ("ERR Error running script: @user_script:7: -READONLY You can't", Transient, false),
            ("ERR ACL failure in script: 1f, on @user_script:7.", Refused, true),
            ("ASK 7 host:1", Redirected { address: "host:1".into(), once: true }, false),
        ] {
            let reply = redis::parse_redis_value(format!("-{text}\r\n").as_bytes());
            let Ok(redis::Value::ServerError(reply)) = reply else { panic!("{reply:?}") };
            let error = BackendError::from_server_error("server", &reply);
            assert_eq!((error.kind, error.in_doubt), (kind, in_doubt), "{text}");
        }
    }
}
