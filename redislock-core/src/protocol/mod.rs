//! The operations that the state machine sends to a backend, and their outcomes.
//!
//! Every operation is safe to repeat and to reorder, provided that the state machine never runs a
//! body under an id whose release it has sent. `docs/stored-format.md` describes the server side.

mod error;
pub(crate) mod rules;
pub(crate) mod script;
pub(crate) mod slot;
mod timeouts;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use error::{BackendError, BackendErrorKind};
pub(crate) use timeouts::Timeouts;

use crate::key::RESERVED_MARKER;
use crate::lock_info::{HolderKind, LockInfo};
use crate::time::{MonotonicTime, ms};

/// The most local handoffs of one grant, and so the number of tokens that a grant can reserve.
/// It is part of the stored format, since one client's script reserves them for another.
pub(crate) const MAX_LOCAL_HANDOFFS: u64 = 64;

/// Which other holders are compatible with a holder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Shared,
    /// At most this many holders, none of them shared. One is the exclusive lock.
    Permits(u32),
}

impl Mode {
    pub const EXCLUSIVE: Self = Self::Permits(1);

    /// The stored form of the mode, in which a reader has zero permits.
    pub fn get_permits(self) -> u32 {
        if let Self::Permits(permits) = self { permits } else { 0 }
    }
}

/// The options that affect the stored lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LockOptions {
    pub mode: Mode,
    pub fair: bool,
    pub watchdog: bool,
    pub lease_ms: u64,
    /// Zero if unset.
    pub hold_at_least_ms: u64,
    /// Zero if unset.
    pub hold_at_most_ms: u64,
    /// The period of `every`; zero if unset.
    pub period_ms: u64,
}

impl LockOptions {
    pub fn get_lease(&self) -> Duration {
        ms(self.lease_ms)
    }

    /// Whether no option depends on the time of the grant, so that a pushed grant or a local
    /// handoff can replace an acquire.
    pub fn is_open_ended(&self) -> bool {
        self.watchdog
            && self.hold_at_least_ms == 0
            && self.hold_at_most_ms == 0
            && self.period_ms == 0
    }

    /// The TTL of a new grant, which `period_ms` can extend.
    pub fn get_stored_lease_ms(&self) -> u64 {
        let ttl_ms = self.lease_ms.max(self.hold_at_least_ms);
        if self.hold_at_most_ms == 0 { ttl_ms } else { ttl_ms.min(self.hold_at_most_ms) }
    }

    /// How long a failed release is retried: until the lock expires, but at most an hour.
    pub fn get_release_retry_period(&self) -> Duration {
        ms(self.get_stored_lease_ms().max(self.period_ms)).min(Duration::from_secs(3600))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Acquires the lock. If it is busy, `queue` creates or refreshes the queue entry, and its
    /// absence removes it. `reserve_tokens` requests tokens for local handoffs.
    Acquire {
        queue: bool,
        reserve_tokens: bool,
        /// The number of local callers behind this queue entry, for `inspect`.
        waiter_count: u32,
        /// The token that a quorum member grants for a free key, if it exceeds the member's
        /// counter. Zero stands for the member's clock.
        proposed_token: u64,
    },
    /// Confirms ownership and, with the watchdog on, extends the lease. A nonzero `token` becomes
    /// the holder's, and later tokens of the key exceed it.
    Renew {
        token: u64,
        /// Lets a backend send [`Action::Restore`] instead. Without it the lock is never restored.
        grant: Option<GrantRecord>,
    },
    /// Renews the lock, or recreates it on a server that has lost it. Like an acquire, it expires
    /// `Timeouts::command` after `sent_at`. Backends derive it from `Renew`.
    Restore(GrantRecord),
    /// Removes the holder or queue entry. `used` means that a body ran, so `hold_at_least`,
    /// `every` and the `once` result apply.
    Release {
        used: bool,
    },
    Inspect,
    /// Removes the holder that has `token`, or all holders. Another library's lock has token zero.
    Evict {
        token: Option<u64>,
    },
    /// Deletes the key's `once` record.
    Forget,
}

/// What a client knows about a lock that it holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct GrantRecord {
    /// The greatest token that the acquisition has used or reserved.
    pub token: u64,
    pub granted_at: MonotonicTime,
    /// The `sent_at` of the latest acquire or renewal that succeeded.
    pub confirmed_at: MonotonicTime,
}

/// The options that few calls use, kept out of [`LockOptions`] so that it stays small.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Details {
    /// Arbitrary text of at most 256 bytes, stored with the holder.
    pub label: Option<String>,
    pub once: Option<OnceOptions>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct OnceOptions {
    pub ttl_ms: u64,
    /// A hexadecimal digest; empty if the call has no fingerprint.
    pub fingerprint: String,
    pub reruns_unfinished: bool,
    /// What a release with `used` records. Acquires and renewals ignore it.
    pub result: OnceResult,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum OnceResult {
    /// The body started and did not return. The record stays as the grant wrote it.
    Unfinished,
    /// The body returned `Err`. The record is deleted.
    Failed,
    /// The body's `Ok` value as JSON.
    Value(Arc<str>),
    /// The body succeeded, and its value cannot be stored for this reason.
    Unstorable(Arc<str>),
}

/// A `once` record that answers an acquire instead of a grant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum OnceRecord {
    Value(Arc<str>),
    Unstorable(Arc<str>),
    /// An earlier body started and never returned.
    Unfinished,
    /// The record has another fingerprint.
    Mismatch,
}

#[derive(Clone, Debug)]
pub(crate) struct Operation {
    pub key: Arc<str>,
    /// Identifies the acquisition within its client.
    pub id: u64,
    pub attempt: u32,
    /// At or before the time of sending. Leases and deadlines count from it.
    pub sent_at: MonotonicTime,
    pub lock_options: LockOptions,
    pub details: Option<Arc<Details>>,
    pub action: Action,
}

impl Operation {
    /// An operator's operation, which belongs to no acquisition.
    pub fn unowned(key: Arc<str>, action: Action) -> Self {
        let lock_options = LockOptions {
            mode: Mode::EXCLUSIVE,
            fair: false,
            watchdog: false,
            lease_ms: 0,
            hold_at_least_ms: 0,
            hold_at_most_ms: 0,
            period_ms: 0,
        };
        Self {
            key,
            id: 0,
            attempt: 0,
            sent_at: MonotonicTime::now(),
            lock_options,
            details: None,
            action,
        }
    }

    /// When retrying a release can stop, because the lock has expired.
    pub fn get_release_deadline(&self) -> MonotonicTime {
        self.sent_at + self.lock_options.get_release_retry_period()
    }

    /// The token to which a renewal or restore raises the fencing counter; zero if none.
    pub fn get_raised_token(&self) -> u64 {
        match self.action {
            Action::Renew { token, .. } | Action::Restore(GrantRecord { token, .. }) => token,
            _ => 0,
        }
    }

    /// Whether the server ignores the operation from `Timeouts::command` after `sent_at`.
    pub fn has_deadline(&self) -> bool {
        !matches!(self.action, Action::Renew { .. } | Action::Release { .. } | Action::Inspect)
    }

    /// Whether its success counts only once the required replicas have confirmed it.
    pub fn needs_confirmation(&self) -> bool {
        match self.action {
            Action::Acquire { .. } | Action::Renew { .. } | Action::Restore(_) => true,
            Action::Release { .. } => self.get_once().is_some(),
            Action::Inspect | Action::Evict { .. } | Action::Forget => false,
        }
    }

    pub fn get_once(&self) -> Option<&OnceOptions> {
        self.details.as_ref()?.once.as_ref()
    }

    /// The label to store with the holder; empty if none.
    pub fn get_label(&self) -> &str {
        self.details.as_ref().and_then(|details| details.label.as_deref()).unwrap_or_default()
    }

    pub fn is_acquire(&self) -> bool {
        matches!(self.action, Action::Acquire { .. })
    }

    pub fn is_renewal(&self) -> bool {
        matches!(self.action, Action::Renew { .. })
    }

    pub fn is_release(&self) -> bool {
        matches!(self.action, Action::Release { .. })
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Grant {
    pub token: u64,
    /// Whether the next [`MAX_LOCAL_HANDOFFS`] tokens are reserved too.
    pub reserve_tokens: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Outcome {
    Granted(Grant),
    /// The waiter repeats its acquire after `retry_in`, unless a push arrives first.
    Busy {
        retry_in: Duration,
    },
    /// No majority of a quorum granted the lock. With `split`, a minority did.
    Outvoted {
        split: bool,
    },
    Done,
    /// The holder, queue entry, lock or record that the operation addresses does not exist.
    Absent,
    Found(Box<LockInfo>),
    /// Answers an acquire with `once`. The acquisition has neither a lock nor a queue entry.
    Recorded(OnceRecord),
    Failed(BackendError),
}

/// How a client's waiters can be notified.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Waiting {
    /// A push can carry the grant.
    Handoff,
    /// A push only reserves the lock, because a grant needs replica confirmation or a counter.
    Reservation,
    /// The client has no subscription.
    Poll,
    /// The server is a quorum member, which stores writer intents instead of a queue.
    Unqueued,
}

/// A message on a client's channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Push {
    /// The server stored the whole lease for the waiter whose latest recorded acquire is `attempt`.
    Granted {
        id: u64,
        attempt: u32,
        token: u64,
    },
    /// The waiter must repeat its acquire now, usually to claim a reservation.
    Reserved {
        id: u64,
    },
    Evicted {
        id: u64,
    },
}

impl Push {
    pub fn parse(text: &str) -> Option<Self> {
        let mut words = text.split(' ');
        let (verb, id) = (words.next()?, words.next()?.parse().ok()?);
        Some(match verb {
            "g" => Self::Granted {
                id,
                attempt: words.next()?.parse().ok()?,
                token: words.next()?.parse().ok()?,
            },
            "r" => Self::Reserved { id },
            "x" => Self::Evicted { id },
            _ => return None,
        })
    }
}

/// A client's name in stored values and in its channel.
#[derive(Debug)]
pub(crate) struct ClientIdentity {
    pub prefix: String,
    /// `host:pid:random`.
    pub name: String,
}

impl ClientIdentity {
    pub fn new(prefix: &str) -> Result<Self, getrandom::Error> {
        let host = gethostname::gethostname();
        let is_allowed = |c: &char| c.is_ascii_alphanumeric() || "-._".contains(*c);
        let host: String = host.to_string_lossy().chars().filter(is_allowed).take(64).collect();
        let name = format!("{host}:{}:{:016x}", std::process::id(), getrandom::u64()?);
        Ok(Self { prefix: prefix.to_owned(), name })
    }

    pub fn get_channel_name(&self) -> String {
        format!("{}{}", self.prefix, self.name)
    }

    /// The name of one of the library's own keys.
    pub fn get_internal_key(&self, name: &str) -> String {
        format!("{}{RESERVED_MARKER}{name}", self.prefix)
    }
}

impl HolderKind {
    pub(crate) fn from_mode(mode: Mode, released: bool) -> Self {
        match mode {
            _ if released => Self::Kept,
            Mode::Shared => Self::Shared,
            Mode::EXCLUSIVE => Self::Exclusive,
            Mode::Permits(_) => Self::Permit,
        }
    }
}
