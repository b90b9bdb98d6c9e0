//! One address, which is usually one primary but may be detected as a cluster member.

use std::sync::{Arc, OnceLock};

use futures_util::future::BoxFuture;

use super::cluster::Cluster;
use super::interface::{Backend, fail_all, split_batches};
use crate::config::Address;
use crate::connection::{Environment, Role, Server};
use crate::protocol::{BackendError, BackendErrorKind, Operation, Outcome};

pub(super) struct Standalone {
    server: Arc<Server>,
    cluster: OnceLock<Cluster>,
}

impl Standalone {
    pub fn new(address: Address, environment: Arc<Environment>) -> Self {
        Self {
            server: Server::new(address, Role::Standalone, environment),
            cluster: OnceLock::new(),
        }
    }

    /// Returns the cluster behind the address, if there is one.
    async fn detect_cluster(&self) -> Result<Option<&Cluster>, BackendError> {
        if self.cluster.get().is_none() {
            self.server.ensure_probed().await?;
            if self.server.is_cluster_member() {
                self.switch_to_cluster();
            }
        }
        Ok(self.cluster.get())
    }

    fn switch_to_cluster(&self) {
        self.cluster.get_or_init(|| {
            self.server.stop_monitoring();
            let seeds = vec![self.server.get_address().clone()];
            Cluster::new(seeds, self.server.get_environment().clone())
        });
    }
}

impl Backend for Standalone {
    fn split_batches(&self, operations: Vec<Operation>) -> Vec<Vec<Operation>> {
        match self.cluster.get() {
            Some(cluster) => cluster.split_batches(operations),
            None => split_batches(operations),
        }
    }

    fn execute<'a>(&'a self, operations: &'a [Operation]) -> BoxFuture<'a, Vec<Outcome>> {
        Box::pin(async {
            let outcomes = match self.detect_cluster().await {
                Ok(Some(cluster)) => return cluster.execute(operations).await,
                Ok(None) => self.server.execute(operations, false).await,
                Err(error) => return fail_all(operations, error),
            };
            // A cluster that refuses INFO. The state machine's retry reaches the owning shard.
            let is_redirected = |outcome: &Outcome| {
                matches!(outcome, Outcome::Failed(error)
                    if matches!(error.kind, BackendErrorKind::Redirected { .. }))
            };
            if outcomes.iter().any(is_redirected) {
                self.switch_to_cluster();
            }
            outcomes
        })
    }

    fn get_primaries(&self) -> BoxFuture<'_, Result<Vec<Arc<Server>>, BackendError>> {
        Box::pin(async {
            let timeout = self.server.get_environment().timeouts.reply;
            match super::scan::retry_transient(timeout, || self.detect_cluster()).await? {
                Some(cluster) => cluster.get_primaries().await,
                None => Ok(vec![self.server.clone()]),
            }
        })
    }

    fn find_direct_server(&self, operations: &[Operation]) -> Option<Arc<Server>> {
        match self.cluster.get() {
            Some(cluster) => cluster.find_direct_server(operations),
            None => Some(self.server.clone()),
        }
    }

    fn has_single_counter(&self) -> bool {
        self.cluster.get().is_none() && self.server.has_single_counter()
    }
}
