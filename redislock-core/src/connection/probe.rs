//! The commands that ask a server about itself, and their replies.

use std::time::Duration;

use redis::{Pipeline, ServerErrorKind, Value};

use super::multiplexed::parse_reply;
use super::server_info::ServerInfo;
use crate::protocol::{BackendError, BackendErrorKind, ClientIdentity};
use crate::time::MonotonicTime;

/// A proxy with two shards passes the routing test with a probability of 2 to the minus this.
const ROUTING_KEY_COUNT: usize = 16;
const SET_KEYS: &str = "for _, key in ipairs(KEYS) do redis.call('SET', key, 1, 'PX', 60000) end";
const DELETE_KEYS: &str = "return redis.call('DEL', unpack(KEYS))";

/// Which keys can share a script call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Routing {
    /// All keys are on one server.
    Single,
    /// Keys of different hash slots cannot share a call, and each slot has its own counter.
    BySlot,
    /// A proxy sends a script to the shard of its first key, whatever the other keys are.
    ByFirstKey,
    Unverified,
}

/// The questions of one probe.
#[derive(Clone, Copy)]
pub(super) struct Probe {
    pub reads_info: bool,
    pub reads_time: bool,
    pub tests_field_ttl: bool,
    pub tests_routing: bool,
}

/// A field is `None` if the probe did not ask, or the reply was inconclusive.
pub(super) struct ProbeReport {
    /// An error states why `INFO` is unavailable.
    pub info: Option<Result<ServerInfo, String>>,
    pub server_time_us: Option<u64>,
    pub has_field_ttl: Option<bool>,
    pub routing: Option<Routing>,
    pub sent_at: MonotonicTime,
    pub round_trip: Duration,
}

impl Probe {
    pub fn build_pipeline(self, identity: &ClientIdentity) -> Pipeline {
        let mut pipeline = Pipeline::new();
        if self.reads_info {
            pipeline.cmd("INFO");
        }
        if self.reads_time {
            pipeline.cmd("TIME");
        }
        if self.tests_field_ttl {
            // The key does not exist, so this changes nothing.
            let key = identity.get_internal_key("probe");
            pipeline.cmd("HPEXPIRE").arg(key).arg(1).arg("FIELDS").arg(1).arg("probe");
        }
        if self.tests_routing {
            // A script sets the keys, and each is then deleted on its own shard. Those that the
            // script's shard still has belong to another.
            let create_key =
                |_| identity.get_internal_key(&format!("probe{:x}", fastrand::u64(..)));
            let keys: Vec<_> = (0..=ROUTING_KEY_COUNT).map(create_key).collect();
            pipeline.cmd("EVAL").arg(SET_KEYS).arg(keys.len()).arg(&keys);
            for key in &keys {
                pipeline.cmd("DEL").arg(key);
            }
            pipeline.cmd("EVAL").arg(DELETE_KEYS).arg(keys.len()).arg(&keys);
        }
        pipeline
    }

    /// Fails if the server cannot reply at present, or is a Sentinel.
    pub fn parse_replies(
        self,
        label: &str,
        replies: Vec<Value>,
        sent_at: MonotonicTime,
        now: MonotonicTime,
    ) -> Result<ProbeReport, BackendError> {
        let mut replies = replies.into_iter();
        let mut take_if = |was_sent: bool| was_sent.then(|| replies.next().unwrap_or(Value::Nil));
        let info = match take_if(self.reads_info).map(|reply| parse_reply::<String>(label, reply)) {
            Some(Ok(text)) => Some(Ok(ServerInfo::parse(&text))),
            Some(Err(error)) if !error.is_final() => return Err(error),
            Some(Err(_)) => Some(Err("the server refuses INFO; allow it (+info)".to_owned())),
            None => None,
        };
        let reported = info.as_ref().and_then(|info| info.as_ref().ok());
        if reported.is_some_and(|info| info.is_sentinel) {
            let cause =
                format!("the server is a Sentinel; set url = redis+sentinel://{label}/NAME");
            return Err(BackendError::new(BackendErrorKind::Misconfigured, label, cause));
        }
        let time =
            take_if(self.reads_time).and_then(|it| parse_reply::<(u32, u32)>(label, it).ok());
        let time = time.map(|(seconds, microseconds)| {
            u64::from(seconds) * 1_000_000 + u64::from(microseconds)
        });
        // Any other error, such as MOVED or READONLY, comes after the command is looked up.
        let has_field_ttl = take_if(self.tests_field_ttl).map(|reply| {
            let kind = if let Value::ServerError(error) = reply { error.kind() } else { None };
            !matches!(kind, Some(ServerErrorKind::ResponseError | ServerErrorKind::NoPerm))
        });
        let routing = parse_routing(&replies.collect::<Vec<_>>());
        Ok(ProbeReport {
            server_time_us: reported.and_then(|info| info.server_time_us).or(time),
            info,
            has_field_ttl,
            routing,
            sent_at,
            round_trip: now - sent_at,
        })
    }
}

fn parse_routing(replies: &[Value]) -> Option<Routing> {
    match replies {
        [Value::ServerError(error), ..] if error.kind() == Some(ServerErrorKind::CrossSlot) => {
            Some(Routing::BySlot)
        }
        _ if replies.iter().any(|reply| matches!(reply, Value::ServerError(_))) => None,
        [.., Value::Int(0)] => Some(Routing::Single),
        [.., Value::Int(_)] => Some(Routing::ByFirstKey),
        _ => None,
    }
}
