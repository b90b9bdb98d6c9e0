//! What a server reports about itself in `INFO`.

use std::time::Duration;

use foldhash::HashMap;

use crate::config::Address;

/// An append-only file of a new server has at most an RDB header, which is smaller than this.
const EMPTY_AOF_BYTES: u64 = 128;

/// The default value stands for a server whose `INFO` is unavailable.
#[derive(Clone, Debug, Default)]
pub(crate) struct ServerInfo {
    /// Differs for each start of each server process.
    pub run_id: Option<String>,
    /// A lower bound, at most a second too low.
    pub min_uptime: Option<Duration>,
    pub server_time_us: Option<u64>,
    pub is_loading: bool,
    /// Meaningful only in the first seconds after the start.
    pub has_loaded_data: bool,
    pub is_sentinel: bool,
    pub is_cluster: bool,
    pub is_replica: bool,
    /// A replica that accepts writes, which no other server would see.
    pub is_writable_replica: bool,
    pub eviction: Eviction,
    /// `None` if the server does not report its replication state.
    pub replicas: Option<Vec<AttachedReplica>>,
    pub replication_offset: u64,
}

/// Which keys the server may evict, with the `maxmemory-policy` that allows it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Eviction {
    #[default]
    Unknown,
    Never,
    KeysWithTtl(String),
    AnyKey(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct AttachedReplica {
    pub address: Address,
    /// Whether the primary has finished sending its data set.
    pub is_online: bool,
    /// The replication offset that it has acknowledged.
    pub offset: u64,
    /// The age of its last acknowledgement or keepalive.
    pub lag_seconds: u64,
}

impl ServerInfo {
    pub(super) fn parse(text: &str) -> Self {
        // `redis::InfoDict` would copy every field, in each probe of each client.
        let fields: HashMap<_, _> = text.lines().filter_map(|line| line.split_once(':')).collect();
        let get_text = |name: &str| fields.get(name).map(|value| (*value).to_owned());
        let get_number = |name: &str| fields.get(name)?.parse::<u64>().ok();
        let has_value = |name: &str, expected: &str| fields.get(name) == Some(&expected);

        // A quorum proposes tokens from this clock, and a token is under 2^53.
        let server_time_us = get_number("server_time_usec").filter(|time_us| *time_us < 1 << 52);
        // `uptime_in_seconds` is a difference of whole seconds on the server's clock.
        let min_uptime =
            fields.get("uptime_in_seconds").and_then(|it| it.parse::<i64>().ok()).map(|seconds| {
                let fraction = Duration::from_micros(server_time_us.unwrap_or(0) % 1_000_000);
                let seconds = Duration::from_secs(seconds.try_into().unwrap_or(0));
                (seconds + fraction).saturating_sub(Duration::from_secs(1))
            });
        // Redis 6.2 does not count loaded keys, but a key that no write explains was loaded.
        let loaded_key_count = get_number("rdb_last_load_keys_loaded").unwrap_or_else(|| {
            let databases = text.lines().filter_map(|line| line.split_once(":keys="));
            let counts = databases.filter_map(|(_, rest)| rest.split(',').next()?.parse().ok());
            let write_count = get_number("rdb_changes_since_last_save").unwrap_or(0);
            counts.fold(0, u64::saturating_add).saturating_sub(write_count)
        });
        let eviction = match get_text("maxmemory_policy") {
            _ if get_number("maxmemory") == Some(0) => Eviction::Never,
            Some(policy) if policy == "noeviction" => Eviction::Never,
            Some(policy) if policy.starts_with("volatile-") => Eviction::KeysWithTtl(policy),
            Some(policy) => Eviction::AnyKey(policy),
            None => Eviction::Unknown,
        };
        let replica_lines = (0..).map_while(|index| get_text(&format!("slave{index}")));
        let replicas = replica_lines.filter_map(|line| parse_replica(&line)).collect();
        let is_replica = has_value("role", "slave");
        Self {
            // A service that hides its processes reports a constant, such as `0`.
            run_id: get_text("run_id").filter(|id| id.contains(|digit| digit != '0')),
            min_uptime,
            server_time_us,
            is_loading: has_value("loading", "1"),
            has_loaded_data: loaded_key_count > 0
                || get_number("aof_base_size").is_some_and(|size| size > EMPTY_AOF_BYTES),
            is_sentinel: has_value("redis_mode", "sentinel")
                || has_value("server_mode", "sentinel"),
            is_cluster: has_value("cluster_enabled", "1"),
            is_replica,
            is_writable_replica: is_replica && has_value("slave_read_only", "0"),
            eviction,
            replicas: get_text("role").map(|_| replicas),
            replication_offset: get_number("master_repl_offset").unwrap_or(0),
        }
    }
}

/// Returns `None` for a backup tool, which has no port, cannot be promoted and never acknowledges.
fn parse_replica(line: &str) -> Option<AttachedReplica> {
    let get_field = |name| line.split(',').find_map(|field| field.strip_prefix(name));
    let get_number = |name| get_field(name).and_then(|digits| digits.parse::<u64>().ok());
    let port = get_number("port=").and_then(|port| u16::try_from(port).ok());
    (port != Some(0)).then(|| AttachedReplica {
        address: Address::Tcp {
            host: get_field("ip=").unwrap_or_default().to_owned(),
            port: port.unwrap_or(0),
        },
        is_online: get_field("state=").is_none_or(|state| state == "online"),
        offset: get_number("offset=").unwrap_or(u64::MAX),
        lag_seconds: get_number("lag=").unwrap_or(0),
    })
}
