//! The one error type.

/// Why a locked call did not run, or was cancelled.
///
/// ```
/// let error = redislock_core::testing::busy("REDIS_LOCK_order_7");
/// assert_eq!((error.http_status(), error.body_started()), (409, false));
/// ```
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LockError {
    /// Another holder has the lock, and the wait, if any, timed out. The body never started.
    #[error("{message}")]
    #[non_exhaustive]
    Busy {
        /// The full Redis key.
        key: String,
        /// The `error` option, or [`Config::default_error`](crate::Config::default_error).
        message: String,
    },
    /// Redis is unreachable or unresponsive, or refuses the call. The body never started.
    #[error("the lock service is unavailable: {reason}")]
    #[non_exhaustive]
    Unavailable {
        /// The server's address and the cause.
        reason: String,
    },
    /// No key could be built. The body never started.
    #[error("invalid lock key: {reason}")]
    #[non_exhaustive]
    InvalidKey {
        /// The argument, path or parameter, and what is wrong with it.
        reason: String,
        /// Whether the cause is the program rather than its input.
        program_fault: bool,
    },
    /// A setting is wrong. The body never started.
    #[error("invalid lock setting: {reason}")]
    #[non_exhaustive]
    Config {
        /// The setting, its value and the fix.
        reason: String,
    },
    /// The lock was lost while held. What the body had sent may have taken effect.
    #[error("the lock {key:?} was lost while it was held")]
    #[non_exhaustive]
    Lost {
        /// The full Redis key.
        key: String,
    },
    /// An earlier `once` call with this key left no usable value. This body never started, but the
    /// earlier one may have had its effect.
    #[error("an earlier call under {key:?} has no stored value: {reason}")]
    #[non_exhaustive]
    Unfinished {
        /// The full Redis key.
        key: String,
        /// What happened to the earlier call.
        reason: String,
    },
    /// An earlier `once` call with this key had another `fingerprint`. The body never started.
    #[error("an earlier call under {key:?} had another fingerprint")]
    #[non_exhaustive]
    Mismatch {
        /// The full Redis key.
        key: String,
    },
}

impl LockError {
    /// Whether the body may have had effects. If not, the call is safe to repeat.
    #[must_use]
    pub fn body_started(&self) -> bool {
        matches!(self, Self::Lost { .. } | Self::Unfinished { .. })
    }

    /// The HTTP status that fits: 409, 503, 400, 422 or 500.
    #[must_use]
    pub fn http_status(&self) -> u16 {
        match self {
            Self::Busy { .. } => 409,
            Self::Unavailable { .. } => 503,
            Self::InvalidKey { program_fault: false, .. } => 400,
            Self::Mismatch { .. } => 422,
            Self::InvalidKey { .. }
            | Self::Config { .. }
            | Self::Lost { .. }
            | Self::Unfinished { .. } => 500,
        }
    }

    /// A message for the service's own clients: it holds no key and no address.
    #[must_use]
    pub fn public_message(&self) -> &str {
        match self {
            Self::Busy { message, .. } => message,
            Self::Unavailable { .. } => "The service is temporarily unavailable.",
            Self::InvalidKey { program_fault: false, .. } => {
                "A value that identifies the resource is missing or invalid."
            }
            Self::InvalidKey { .. } | Self::Config { .. } => "The service is misconfigured.",
            Self::Mismatch { .. } => "This key was already used for a different request.",
            Self::Lost { .. } | Self::Unfinished { .. } => {
                "The operation was interrupted and may have partly taken effect."
            }
        }
    }

    pub(crate) fn unavailable(reason: impl Into<String>) -> Self {
        Self::Unavailable { reason: reason.into() }
    }

    pub(crate) fn unfinished(key: &str, reason: &str) -> Self {
        Self::Unfinished { key: key.to_owned(), reason: reason.to_owned() }
    }

    pub(crate) fn config(reason: impl Into<String>) -> Self {
        Self::Config { reason: reason.into() }
    }

    pub(crate) fn bad_input(reason: impl Into<String>) -> Self {
        Self::InvalidKey { reason: reason.into(), program_fault: false }
    }

    pub(crate) fn bad_program(reason: impl Into<String>) -> Self {
        Self::InvalidKey { reason: reason.into(), program_fault: true }
    }
}

#[cfg(feature = "tonic")]
impl From<LockError> for tonic::Status {
    fn from(error: LockError) -> Self {
        let code = match error.http_status() {
            400 | 422 => tonic::Code::InvalidArgument,
            409 => tonic::Code::Aborted,
            503 => tonic::Code::Unavailable,
            _ => tonic::Code::Internal,
        };
        Self::new(code, error.public_message())
    }
}
