//! The types that describe a stored lock to operators.

use std::fmt;
use std::time::Duration;

use serde::{Serialize, Serializer};

use crate::time::to_millis;

/// The most clients in [`LockInfo::waiting`].
const MAX_WAITING_CLIENTS: usize = 100;

/// The stored state of a lock.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), redislock_core::LockError> {
/// # let client = redislock_core::testing::client();
/// let guard = client.lock("order_7").await?;
/// let info = client.inspect("order_7").await?.expect("the lock is held");
/// assert_eq!((info.holders[0].token, info.waiters), (guard.token(), 0));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LockInfo {
    /// The whole Redis key.
    pub key: String,
    /// Its holders, oldest first.
    pub holders: Vec<Holder>,
    /// The number of queue entries. One client's exclusive callers without `fair` share an entry.
    pub waiters: usize,
    /// The first 100 waiting clients, in queue order.
    pub waiting: Vec<WaitingClient>,
    /// The key holds a value that this library did not write, and so counts as busy.
    pub foreign: bool,
    /// The key's time to live, if it has one.
    #[serde(rename = "expires_in_ms", serialize_with = "serialize_optional_millis")]
    pub expires_in: Option<Duration>,
}

/// One holder of a lock.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Holder {
    /// Its host's name.
    pub host: String,
    /// Its process id.
    pub pid: u32,
    /// How it holds the lock.
    pub kind: HolderKind,
    /// The token of the grant, or zero during a handoff. A call that got the lock by a local
    /// handoff, or together with other keys, may have a greater token.
    pub token: u64,
    /// The time since the grant.
    #[serde(rename = "age_ms", serialize_with = "serialize_millis")]
    pub age: Duration,
    /// The remaining lease.
    #[serde(rename = "remaining_ms", serialize_with = "serialize_millis")]
    pub remaining: Duration,
    /// The time since the last renewal, or since the grant if there was none. `None` for a holder
    /// that runs version 0.1.
    #[serde(rename = "since_renewal_ms", serialize_with = "serialize_optional_millis")]
    pub since_renewal: Option<Duration>,
    /// The `label` option of the call that acquired the lock.
    pub label: Option<String>,
    /// `host:pid:random/acquisition`, which is the same on every server of a quorum.
    #[serde(skip)]
    pub(crate) id: String,
}

/// A client that waits for a lock.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct WaitingClient {
    /// Its host's name.
    pub host: String,
    /// Its process id.
    pub pid: u32,
    /// The number of its waiting calls, as of its latest poll.
    pub callers: usize,
}

/// How a [`Holder`] holds its lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum HolderKind {
    /// As the only holder.
    Exclusive,
    /// As a reader.
    Shared,
    /// With one of several permits.
    Permit,
    /// Its body has ended, and `hold_at_least` or `every` keeps the key locked.
    Kept,
}

impl LockInfo {
    /// `waiters` yields the client name and caller count of each queue entry, in queue order.
    pub(crate) fn new<'a>(
        key: &str,
        mut holders: Vec<Holder>,
        waiters: impl IntoIterator<Item = (&'a str, usize)>,
        expires_in: Option<Duration>,
    ) -> Self {
        holders.sort_by(|a, b| (b.age, a.token, &a.id).cmp(&(a.age, b.token, &b.id)));
        let mut entry_count = 0;
        let mut clients: Vec<(&str, usize)> = Vec::new();
        for (client, caller_count) in waiters {
            entry_count += 1;
            match clients.iter().position(|(name, _)| *name == client) {
                Some(index) => clients[index].1 = clients[index].1.saturating_add(caller_count),
                None if clients.len() < MAX_WAITING_CLIENTS => clients.push((client, caller_count)),
                None => {}
            }
        }
        let waiting = clients.into_iter().map(|(client, callers)| {
            let (host, pid) = parse_client_name(client);
            WaitingClient { host, pid, callers }
        });
        Self {
            key: key.to_owned(),
            holders,
            waiters: entry_count,
            waiting: waiting.collect(),
            foreign: false,
            expires_in,
        }
    }
}

impl Holder {
    pub(crate) fn new(
        id: &str,
        kind: HolderKind,
        token: u64,
        age: Duration,
        remaining: Duration,
    ) -> Self {
        let ((host, pid), id) = (parse_client_name(id), id.to_owned());
        Self { host, pid, kind, token, age, remaining, since_renewal: None, label: None, id }
    }

    /// Adds what only `RL2` stores. An empty `label` means none.
    pub(crate) fn with_details(self, since_renewal: Duration, label: &str) -> Self {
        let label = (!label.is_empty()).then(|| label.to_owned());
        Self { since_renewal: Some(since_renewal), label, ..self }
    }
}

/// Formats as `web-2:4711 (label "order 7", token 1799062160425731, age 12s)`.
impl fmt::Display for Holder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{} (", self.host, self.pid)?;
        if let Some(label) = &self.label {
            write!(formatter, "label {label:?}, ")?;
        }
        write!(formatter, "token {}, age {:?})", self.token, self.age)
    }
}

/// Returns the host and process id of a `name` that starts with `host:pid:`.
fn parse_client_name(name: &str) -> (String, u32) {
    let mut fields = name.split(':');
    let host = fields.next().unwrap_or_default().to_owned();
    (host, fields.next().and_then(|pid| pid.parse().ok()).unwrap_or_default())
}

fn serialize_millis<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_u64(to_millis(*duration))
}

#[expect(clippy::ref_option, reason = "serde passes a reference to the field")]
fn serialize_optional_millis<S: Serializer>(
    duration: &Option<Duration>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    duration.map(to_millis).serialize(serializer)
}
