//! The start-up check.

use std::fmt;
use std::sync::Arc;

use futures_util::future::join_all;
use serde::Serialize;

use crate::backend::{Backend, retry_transient};
use crate::connection::{Assessment, Server};
use crate::protocol::BackendError;
use crate::{Key, LockClient, LockError};

/// Outlasts an automatic restart grace period, also on a cluster.
const OWN_LOCK_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(5);

/// What [`LockClient::check`] found on a deployment that works.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), redislock_core::LockError> {
/// # let client = redislock_core::testing::client();
/// for warning in client.check().await?.warnings {
///     eprintln!("redislock: {warning}");
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct CheckReport {
    /// The primaries that replied.
    pub servers: Vec<ServerReport>,
    /// One entry for each [`Protection`]; none for `memory://`.
    pub protections: Vec<ProtectionReport>,
    /// Each protection that is off on a server, and each quorum member that did not reply.
    pub warnings: Vec<String>,
}

/// One primary in a [`CheckReport`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ServerReport {
    /// Its host and port, or its socket.
    pub address: String,
    /// How many replicas confirm each grant and renewal now.
    pub confirming_replicas: u32,
}

/// The state of one [`Protection`] over all the primaries.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ProtectionReport {
    /// Which protection this describes.
    pub protection: Protection,
    /// Whether it is fully on for every primary.
    pub is_on: bool,
    /// How it works if it is on; otherwise the first primary that lacks it, and what to change.
    pub detail: String,
}

/// A property of the deployment that locks depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Protection {
    /// The server cannot evict a held lock.
    Eviction,
    /// A failover cannot lose a granted lock.
    Replicas,
    /// A restart is detected, and holders restore their locks.
    RestartDetection,
    /// The user may run every command that locking uses.
    Permissions,
}

impl Protection {
    const ALL: [Self; 4] =
        [Self::Eviction, Self::Replicas, Self::RestartDetection, Self::Permissions];
}

impl fmt::Display for Protection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Eviction => "eviction",
            Self::Replicas => "replicas",
            Self::RestartDetection => "restart detection",
            Self::Permissions => "permissions",
        })
    }
}

impl LockClient {
    /// Tests the address, the credentials and each [`Protection`], and acquires and releases a lock
    /// of its own. Call it at start-up. Warnings are logged as well as returned.
    ///
    /// # Errors
    /// The error that a locked call would get, or [`LockError::Config`] for a missing permission.
    ///
    /// # Cancel safety
    /// Dropping the future releases its lock, and has no other effect.
    pub async fn check(&self) -> Result<CheckReport, LockError> {
        let driver = self.get_driver().clone();
        let work = async move { Ok(build_report(driver.get_backend()).await?) };
        let report = self.get_driver().run_backend_call(work).await?;
        let key = Key::new("redislock-check").part(fastrand::u64(..));
        self.lock(key).wait(OWN_LOCK_TIMEOUT).await?.unlock().await?;
        for warning in &report.warnings {
            tracing::warn!("{warning}");
        }
        Ok(report)
    }

    /// The blocking form of [`check`](Self::check).
    ///
    /// # Errors
    /// The error that a locked call would get, or [`LockError::Config`] for a missing permission.
    pub fn check_blocking(&self) -> Result<CheckReport, LockError> {
        futures_lite::future::block_on(self.check())
    }
}

async fn build_report(backend: &dyn Backend) -> Result<CheckReport, BackendError> {
    let (mut report, mut spare_count) = (CheckReport::default(), backend.get_spare_server_count());
    let mut servers = backend.get_primaries().await?;
    servers.sort_by_key(|server| server.get_address().to_string());
    for (server, result) in servers.iter().zip(join_all(servers.iter().map(assess_server)).await) {
        match result {
            Ok(assessments) => report.add_server(server, assessments),
            Err(error) => {
                report.warnings.push(error.reason.to_string());
                spare_count = spare_count.checked_sub(1).ok_or(error)?;
            }
        }
    }
    Ok(report)
}

/// Returns one assessment for each of [`Protection::ALL`].
async fn assess_server(server: &Arc<Server>) -> Result<[Assessment; 4], BackendError> {
    retry_transient(server.get_environment().timeouts.reply, || server.assess_protections()).await
}

impl CheckReport {
    fn add_server(&mut self, server: &Server, assessments: [Assessment; 4]) {
        let address = server.get_address().to_string();
        for (index, (protection, assessment)) in
            Protection::ALL.into_iter().zip(assessments).enumerate()
        {
            let (is_on, detail) = match assessment {
                Assessment::On(detail) => (true, detail),
                Assessment::Off(problem) | Assessment::Refused(problem) => {
                    (false, format!("{address}: {problem}"))
                }
            };
            self.warnings.extend((!is_on).then(|| detail.clone()));
            let entry = ProtectionReport { protection, is_on, detail };
            match self.protections.get_mut(index) {
                Some(existing) if existing.is_on && !is_on => *existing = entry,
                Some(_) => {}
                None => self.protections.push(entry),
            }
        }
        let confirming_replicas = server.get_required_replica_count();
        self.servers.push(ServerReport { address, confirming_replicas });
    }
}
