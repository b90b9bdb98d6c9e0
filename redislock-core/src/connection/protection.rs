//! Decides whether each protection is on. One that is off or cannot be verified refuses grants,
//! unless a setting accepts that.

use std::time::Duration;

use super::environment::Environment;
use super::server_info::{Eviction, ServerInfo};
use crate::config::{Replicas, RestartGrace};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Assessment {
    On(String),
    /// Off or weakened, and grants continue. The text states what to change.
    Off(String),
    /// No lock is granted. The text states what to change.
    Refused(String),
}

/// Whether locks are stored with field TTLs, which the `volatile-*` policies do not evict.
pub(super) fn uses_field_ttl(
    info: &ServerInfo,
    has_field_ttl: bool,
    environment: &Environment,
) -> bool {
    has_field_ttl
        && environment.interop.is_none()
        && matches!(info.eviction, Eviction::KeysWithTtl(_) | Eviction::Unknown)
}

pub(super) fn assess_eviction(
    info: &ServerInfo,
    has_field_ttl: bool,
    environment: &Environment,
) -> Assessment {
    const FIELD_TTL: &str = "use a server with field TTLs (Redis 7.4, Valkey 9) and allow HPEXPIRE";
    let uses_field_ttl = uses_field_ttl(info, has_field_ttl, environment);
    let upgrade = match environment.interop {
        None => format!(", or {FIELD_TTL}"),
        Some(_) => ", or unset interop".to_owned(),
    };
    let problem = match &info.eviction {
        Eviction::Never => return Assessment::On("the server evicts no key".into()),
        Eviction::KeysWithTtl(policy) if uses_field_ttl => {
            return Assessment::On(format!("locks use field TTLs, which {policy} does not evict"));
        }
        Eviction::Unknown if uses_field_ttl => {
            return Assessment::Off(
                "INFO does not report maxmemory-policy, and locks use field TTLs; make sure that \
                 the policy is noeviction or volatile-*, since allkeys-* can evict a held lock"
                    .into(),
            );
        }
        Eviction::Unknown => format!(
            "INFO does not report maxmemory-policy, so the server may evict a held lock; make INFO \
             report it{upgrade}"
        ),
        Eviction::KeysWithTtl(policy) => format!(
            "maxmemory-policy {policy} can evict a held lock; set the policy to noeviction{upgrade}"
        ),
        Eviction::AnyKey(policy) => {
            format!("maxmemory-policy {policy} can evict a held lock; set the policy to noeviction")
        }
    };
    if environment.allow_eviction {
        return Assessment::Off(problem);
    }
    Assessment::Refused(format!("{problem}, or accept the risk with allow_eviction = true"))
}

/// `has_known_replicas` is true if Sentinel or the cluster lists the replicas.
pub(super) fn assess_replicas(
    info: &ServerInfo,
    required_count: u32,
    has_known_replicas: bool,
    environment: &Environment,
) -> Assessment {
    let has_no_replica = info.replicas.as_ref().is_some_and(Vec::is_empty);
    match environment.replicas {
        Replicas::Auto if info.replicas.is_none() && !has_known_replicas => Assessment::Refused(
            "INFO does not report the replicas; set replicas to their number, or to 0".into(),
        ),
        _ if required_count > 0 => {
            Assessment::On(format!("confirmations for each grant and renewal: {required_count}"))
        }
        _ if has_no_replica => Assessment::On("the server has no replica to fail over to".into()),
        Replicas::Auto => Assessment::Off(
            "no replica can confirm a lock now, so a failover can lose one; set replicas = 1 to \
             wait for a replica"
                .into(),
        ),
        Replicas::Exactly(_) => Assessment::Off(
            "replicas = 0, so a failover can lose a lock; set replicas = auto".into(),
        ),
    }
}

pub(super) fn assess_restart_detection(info: &ServerInfo, environment: &Environment) -> Assessment {
    match environment.restart_grace {
        RestartGrace::MinUptime(Duration::ZERO) => Assessment::Off(
            "restart_grace = 0, so a restart can lose a held lock; set restart_grace = auto".into(),
        ),
        RestartGrace::MinUptime(uptime) if info.min_uptime.is_some() => {
            Assessment::On(format!("no lock is granted until the server's uptime is {uptime:?}"))
        }
        RestartGrace::Auto if info.min_uptime.is_some() || info.run_id.is_some() => {
            Assessment::On("holders restore their locks after a restart".into())
        }
        _ => Assessment::Refused(
            "INFO does not report uptime_in_seconds, so a restart cannot be detected; accept the \
             risk with restart_grace = 0"
                .into(),
        ),
    }
}
