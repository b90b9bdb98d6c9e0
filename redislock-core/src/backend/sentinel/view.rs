//! One Sentinel's view of the primary and its replicas.

use std::collections::HashMap;

use redis::{Pipeline, ServerErrorKind, Value};

use crate::config::Address;
use crate::connection::{KnownReplica, parse_reply};
use crate::protocol::{BackendError, BackendErrorKind};

/// Sentinel pings every second. A peer that has not replied for this long may be unreachable.
const PEER_TIMEOUT_MS: u64 = 2000;
/// At least one ping longer than [`PEER_TIMEOUT_MS`], so that a partitioned Sentinel loses its
/// majority before it reports a replica as down.
const REPLICA_TIMEOUT_MS: u64 = 3000;
/// Sentinel promotes no replica that has not replied for this long, even before it is `s_down`.
const PROMOTION_TIMEOUT_MS: u64 = 5000;

/// The subcommands of `SENTINEL` that a view needs, in the order of their replies.
const SUBCOMMANDS: [&str; 4] = ["master", "get-master-addr-by-name", "replicas", "sentinels"];

pub(super) struct View {
    pub primary: Address,
    pub summary: Summary,
    /// Whether the Sentinel reaches enough others to take part in a failover.
    pub is_in_majority: bool,
    pub replicas: Vec<KnownReplica>,
    /// Whether some replica has `replica-announced no`. Sentinel may still promote it.
    pub has_unlisted_replicas: bool,
}

/// The part of a view that one command returns. Every failover changes it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Summary {
    pub epoch: u64,
    /// Whether the primary is up and no failover is in progress.
    pub is_stable: bool,
    replica_count: u64,
}

/// The fields of a primary, a replica or a Sentinel.
struct Record(HashMap<String, String>);

/// Builds the commands for a [`View`], or only for its [`Summary`].
pub(super) fn build_query(name: &str, is_complete: bool) -> Pipeline {
    let mut pipeline = Pipeline::new();
    for subcommand in if is_complete { &SUBCOMMANDS[..] } else { &SUBCOMMANDS[..1] } {
        pipeline.cmd("SENTINEL").arg(subcommand).arg(name);
    }
    pipeline
}

/// Returns the first error among `replies`, with the setting to change.
pub(super) fn check_replies(
    sentinel: &Address,
    name: &str,
    replies: &[Value],
) -> Result<(), BackendError> {
    let Some(Value::ServerError(reply)) =
        replies.iter().find(|reply| matches!(reply, Value::ServerError(_)))
    else {
        return Ok(());
    };
    let error = BackendError::from_server_error(&format!("Sentinel {sentinel}"), reply);
    let error = BackendError { in_doubt: false, ..error };
    let misconfigured =
        |cause| BackendError::new(BackendErrorKind::Misconfigured, &sentinel.to_string(), cause);
    Err(match reply.kind() {
        Some(ServerErrorKind::NoPerm) => misconfigured(format!(
            "Sentinel denies a command; allow +sentinel|{}",
            SUBCOMMANDS.join(" +sentinel|")
        )),
        // Redis has no error code for an unknown command.
        _ if reply.details().is_some_and(|text| text.starts_with("unknown command")) => {
            misconfigured(format!(
                "the server is not a Sentinel; list the Sentinels in url, or set url = \
                 redis://{sentinel}"
            ))
        }
        _ => error.with_remedy(format_args!("check the name {name:?} in url")),
    })
}

impl Summary {
    pub fn parse_reply(label: &str, reply: Value) -> Result<Self, BackendError> {
        let primary = Record(parse_reply(label, reply)?);
        let epoch = primary.get_text("config-epoch").parse().map_err(|_| {
            let cause = "the reply to SENTINEL MASTER has no config-epoch";
            BackendError::new(BackendErrorKind::Refused, label, cause)
        })?;
        let is_stable = primary.get_text("flags") == "master";
        Ok(Self { epoch, is_stable, replica_count: primary.get_number("num-slaves") })
    }
}

impl View {
    pub fn parse_replies(label: &str, replies: Vec<Value>) -> Result<Self, BackendError> {
        let mut replies = replies.into_iter();
        let mut take_reply = || replies.next().unwrap_or(Value::Nil);
        let summary = Summary::parse_reply(label, take_reply())?;
        let (host, port): (String, u16) = parse_reply(label, take_reply())?;
        let mut take_records = || {
            parse_reply::<Vec<_>>(label, take_reply())
                .map(|records| records.into_iter().map(Record).collect::<Vec<_>>())
        };
        let (mut replicas, peers) = (take_records()?, take_records()?);
        let has_unlisted_replicas = (replicas.len() as u64) < summary.replica_count;
        // During a failover the promoted replica is still listed as a replica.
        replicas.retain(|replica| replica.get_endpoint() != format!("{host}:{port}"));

        let is_reachable = |peer: &&Record| peer.get_ping_age() < PEER_TIMEOUT_MS;
        let is_candidate = |replica: &Record| {
            replica.is_eligible() && replica.get_ping_age() <= PROMOTION_TIMEOUT_MS
        };
        // An unresponsive replica stays required if it is the only one that a failover could use.
        let has_candidate = replicas.iter().any(is_candidate);
        let describe_replica = |replica: &Record| KnownReplica {
            endpoint: replica.get_endpoint(),
            is_promotable: replica.has_flag("promoted")
                || if has_candidate { is_candidate(replica) } else { replica.is_eligible() },
        };
        Ok(Self {
            primary: Address::Tcp { host, port },
            summary,
            is_in_majority: (peers.iter().filter(is_reachable).count() + 1) * 2 > peers.len() + 1,
            replicas: replicas.iter().map(describe_replica).collect(),
            has_unlisted_replicas,
        })
    }
}

impl Record {
    fn get_text(&self, field: &str) -> &str {
        self.0.get(field).map_or("", String::as_str)
    }

    fn get_number(&self, field: &str) -> u64 {
        self.get_text(field).parse().unwrap_or(0)
    }

    fn get_endpoint(&self) -> String {
        format!("{}:{}", self.get_text("ip"), self.get_text("port"))
    }

    /// The milliseconds since the last valid reply to a ping.
    fn get_ping_age(&self) -> u64 {
        self.get_number("last-ok-ping-reply")
    }

    fn has_flag(&self, flag: &str) -> bool {
        self.get_text("flags").split(',').any(|it| it == flag)
    }

    /// Whether a replica is up and has synchronized. A promotion closes its connections for a
    /// moment, so `disconnected` alone does not mean that it is down.
    fn is_eligible(&self) -> bool {
        let is_down = (self.has_flag("s_down") || self.has_flag("disconnected"))
            && self.get_ping_age() > REPLICA_TIMEOUT_MS;
        let has_synchronized = self.get_text("master-host") != "?"
            && !self.get_text("master-link-down-time").starts_with('-');
        has_synchronized && !is_down
    }
}
