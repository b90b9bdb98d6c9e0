//! The handle of one primary, through which a backend executes operations.

use std::sync::Arc;

use parking_lot::Mutex;
use redis::{Cmd, FromRedisValue, Pipeline, Value};
use tokio::task::JoinSet;

use super::blocking::BlockingPool;
use super::direct::{self, DirectChannel};
use super::environment::Environment;
use super::multiplexed::parse_reply;
use super::pool::ConnectionPool;
use super::probe::Routing;
use super::protection::Assessment;
use super::replication::KnownReplicas;
use super::server_info::ServerInfo;
use super::status::{DirectTimeouts, Role, ServerStatus};
use super::{audit, executor, monitor, subscription};
use crate::config::Address;
use crate::protocol::{BackendError, Operation, Outcome};

/// Connects on first use. Unless stated otherwise, async methods need the background runtime.
pub(crate) struct Server {
    status: Arc<ServerStatus>,
    pool: Arc<ConnectionPool>,
    blocking_pool: Arc<BlockingPool>,
    /// The monitor and the subscription, which end when this is dropped.
    tasks: Mutex<JoinSet<()>>,
}

impl Server {
    pub fn new(address: Address, role: Role, environment: Arc<Environment>) -> Arc<Self> {
        let status = Arc::new(ServerStatus::new(address, role, environment));
        let pool = Arc::new(ConnectionPool::new(status.clone()));
        let (mut tasks, runtime) = (JoinSet::new(), &status.environment.runtime);
        tasks.spawn_on(monitor::monitor_server(pool.clone()), runtime);
        tasks.spawn_on(subscription::maintain_subscription(status.clone()), runtime);
        Arc::new(Self { status, pool, blocking_pool: Arc::default(), tasks: Mutex::new(tasks) })
    }

    pub fn get_address(&self) -> &Address {
        &self.status.address
    }

    pub fn get_environment(&self) -> &Arc<Environment> {
        &self.status.environment
    }

    /// Returns what the latest probe reported.
    pub fn get_info(&self) -> ServerInfo {
        self.status.get_info()
    }

    pub fn is_cluster_member(&self) -> bool {
        self.status.is_cluster_member()
    }

    /// Returns one outcome for each of `operations`, within a bounded time. `is_asking` marks
    /// operations that a cluster redirected here while their slot migrates.
    pub async fn execute(&self, operations: &[Operation], is_asking: bool) -> Vec<Outcome> {
        executor::execute_operations(&self.pool, operations, is_asking).await
    }

    /// Fails `operations` without sending them. A quorum member's releases are repeated later.
    pub fn reject_operations(&self, operations: &[Operation], error: BackendError) -> Vec<Outcome> {
        let outcomes = vec![Outcome::Failed(error); operations.len()];
        self.status.record_outcomes(operations, &outcomes, self.status.get_time());
        outcomes
    }

    /// Returns a lower bound of the server's clock in microseconds, once a probe has read it.
    pub fn get_min_server_time(&self) -> Option<u64> {
        self.status
            .get_max_server_time()
            .map(|_| self.status.to_server_time(self.status.get_time()))
    }

    pub async fn query<T: FromRedisValue>(&self, command: Cmd) -> Result<T, BackendError> {
        let mut pipeline = Pipeline::new();
        pipeline.add_command(command);
        let mut replies = self.pool.get_general().await?.send_pipeline(pipeline).await?;
        parse_reply(&self.status.label, replies.pop().unwrap_or(Value::Nil))
    }

    /// Connects unless the server has been probed before.
    pub async fn ensure_probed(&self) -> Result<(), BackendError> {
        if !self.status.first_contact.is_cancelled() {
            self.pool.get_general().await?;
        }
        Ok(())
    }

    /// Assesses eviction, replicas, restart detection and permissions, in that order.
    pub async fn assess_protections(&self) -> Result<[Assessment; 4], BackendError> {
        audit::assess_server(&self.pool).await
    }

    /// How many replicas must confirm a grant or a renewal.
    pub fn get_required_replica_count(&self) -> u32 {
        self.status.get_call_policy().required_replica_count
    }

    /// Whether the tokens of all keys come from one counter.
    pub fn has_single_counter(&self) -> bool {
        self.status.get_call_policy().routing == Routing::Single
    }

    pub fn set_known_replicas(&self, replicas: KnownReplicas) {
        self.status.set_known_replicas(replicas);
    }

    /// Records that another server has replaced this one, and may lack this one's latest releases.
    pub fn mark_demoted(&self) {
        self.status.mark_demoted();
    }

    /// Ends the probes and the subscription of a server that will execute no more operations.
    pub fn stop_monitoring(&self) {
        self.tasks.lock().abort_all();
    }

    /// Returns `None` while the direct path is unusable.
    pub fn get_direct_timeouts(&self) -> Option<DirectTimeouts> {
        self.status.get_direct_timeouts()
    }

    /// Opens a direct connection on the runtime that polls the future.
    pub async fn connect_direct(&self) -> Option<DirectChannel> {
        direct::connect_async(self.status.clone()).await
    }

    /// Executes `operations` on the calling thread. Returns `None` if nothing was sent.
    pub fn execute_blocking(&self, operations: &[Operation]) -> Option<Vec<Outcome>> {
        self.blocking_pool.execute(&self.status, operations)
    }
}
