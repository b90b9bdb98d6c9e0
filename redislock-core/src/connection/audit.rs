//! The tests that only `LockClient::check` runs: permissions, and the clocks of replicas.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use redis::{Cmd, Pipeline, ServerErrorKind, Value};
use tokio::time::timeout;

use super::multiplexed::parse_reply;
use super::pool::ConnectionPool;
use super::protection::Assessment;
use super::reconnect::ReconnectingConnection;
use super::status::ServerStatus;
use super::subscription::open_subscription;
use crate::config::{Address, Replicas};
use crate::protocol::script::{FIELD_TTL_COMMANDS, REQUIRED_COMMANDS};
use crate::protocol::{BackendError, BackendErrorKind, ClientIdentity};
use crate::time::ms;

const MAX_REPLICA_CLOCK_LEAD: Duration = ms(500);

/// Returns the `Config` error if a protection refuses grants or locking lacks a permission.
pub(super) async fn assess_server(pool: &ConnectionPool) -> Result<[Assessment; 4], BackendError> {
    pool.probe_server().await?;
    let [eviction, mut replicas, restart_detection] = pool.status.assess_protections()?;
    let permissions = assess_permissions(pool).await?;
    let attached = pool.status.get_info().replicas.unwrap_or_default();
    let leads = attached.iter().map(|replica| measure_clock_lead(&pool.status, &replica.address));
    for (replica, lead) in attached.iter().zip(join_all(leads).await) {
        if let (Assessment::On(_), Some(lead)) =
            (&replicas, lead.filter(|it| *it > MAX_REPLICA_CLOCK_LEAD))
        {
            replicas = Assessment::Off(format!(
                "the clock of the replica {} is {lead:.1?} ahead, so a failover shortens each \
                 lease by that much; synchronize the clocks",
                replica.address
            ));
        }
    }
    Ok([eviction, replicas, restart_detection, permissions])
}

/// Returns how far the replica's clock is at least ahead of the primary's, if it can be reached.
async fn measure_clock_lead(status: &Arc<ServerStatus>, replica: &Address) -> Option<Duration> {
    let (environment, connection) = (&status.environment, ReconnectingConnection::default());
    let command = redis::pipe().cmd("TIME").clone();
    let query = connection.query(environment, &environment.dialer, replica, command);
    let reply = timeout(environment.timeouts.retry, query).await.ok()?.ok()?.pop()?;
    let (seconds, microseconds): (u32, u32) = parse_reply(&status.label, reply).ok()?;
    let replica_time =
        Duration::from_secs(seconds.into()) + Duration::from_micros(microseconds.into());
    Some(replica_time.saturating_sub(Duration::from_micros(status.get_max_server_time()?)))
}

async fn assess_permissions(pool: &ConnectionPool) -> Result<Assessment, BackendError> {
    let status = &pool.status;
    let mut denied = find_denied_commands(pool, REQUIRED_COMMANDS).await?;
    if status.is_cluster_member() {
        denied.extend(find_denied_commands(pool, "+asking").await?);
    }
    if status.get_call_policy().uses_field_ttl {
        denied.extend(find_denied_commands(pool, FIELD_TTL_COMMANDS).await?);
    }
    if !denied.is_empty() {
        let cause = format!(
            "locking needs permission for +{} on the keys {}*",
            denied.join(" +"),
            status.environment.identity.prefix
        );
        return Err(BackendError::new(BackendErrorKind::Misconfigured, &status.label, cause));
    }
    let mut problems = Vec::new();
    if !find_denied_commands(pool, "+publish +pubsub").await?.is_empty()
        || open_subscription(status).await?.is_none()
    {
        problems.push(format!(
            "pub/sub is refused, so waiters poll and a forced unlock is noticed late; allow &{}* \
             +subscribe +publish +pubsub",
            status.environment.identity.prefix
        ));
    }
    if status.environment.replicas == Replicas::Auto
        && !find_denied_commands(pool, "+wait").await?.is_empty()
    {
        problems.push(
            "WAIT is refused, so no lock is granted once a replica attaches; allow +wait".into(),
        );
    }
    if problems.is_empty() {
        return Ok(Assessment::On("every command that locking uses is allowed".into()));
    }
    Ok(Assessment::Off(problems.join(". ")))
}

/// Returns the commands in the ACL `rules`, such as `+get +set`, that the server denies or does not have.
async fn find_denied_commands<'a>(
    pool: &ConnectionPool,
    rules: &'a str,
) -> Result<Vec<&'a str>, BackendError> {
    let mut pipeline = Pipeline::new();
    let names: Vec<_> = rules.split([' ', '+']).filter(|name| !name.is_empty()).collect();
    for name in &names {
        pipeline.add_command(build_trial(name, &pool.status.environment.identity));
    }
    let replies = pool.get_general().await?.send_pipeline(pipeline).await?;
    let is_denied = |reply: &Value| {
        matches!(reply, Value::ServerError(error)
            if matches!(error.kind(), Some(ServerErrorKind::NoPerm | ServerErrorKind::ResponseError)))
    };
    Ok(names.iter().zip(&replies).filter(|(_, it)| is_denied(it)).map(|(name, _)| *name).collect())
}

/// Builds a valid use of the command `name` on a scratch key. Only `HSET` and `HSETNX` write, and
/// `HDEL` follows them.
fn build_trial(name: &str, identity: &ClientIdentity) -> Cmd {
    let (mut command, key) = (redis::cmd(name), identity.get_internal_key("probe"));
    match name {
        "time" | "asking" => &mut command,
        "eval" => command.arg("return 0").arg(1).arg(key),
        "evalsha" => command.arg("0".repeat(40)).arg(1).arg(key),
        "set" => command.arg(key).arg(1).arg("XX"),
        "pexpire" => command.arg(key).arg(1),
        "hget" | "hdel" => command.arg(key).arg("check"),
        "hset" | "hsetnx" => command.arg(key).arg("check").arg(1),
        "hpexpire" => command.arg(key).arg(1).arg("FIELDS").arg(1).arg("check"),
        "hpttl" => command.arg(key).arg("FIELDS").arg(1).arg("check"),
        "publish" => command.arg(identity.get_channel_name()).arg("check"),
        "pubsub" => command.arg("NUMSUB").arg(identity.get_channel_name()),
        "wait" => command.arg(1).arg(1),
        _ => command.arg(key),
    };
    command
}
