//! The interface of every backend, and the helpers that they share.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::sync::watch;

use super::scan::scan_servers;
use crate::connection::Server;
use crate::protocol::script::MAX_BATCH;
use crate::protocol::{BackendError, Operation, Outcome};

pub(crate) trait Backend: Send + Sync {
    /// Splits `operations` into batches that need not wait for each other.
    fn split_batches(&self, operations: Vec<Operation>) -> Vec<Vec<Operation>> {
        split_batches(operations)
    }

    /// Returns one outcome for each operation, within a bounded time. Needs the background runtime.
    fn execute<'a>(&'a self, operations: &'a [Operation]) -> BoxFuture<'a, Vec<Outcome>>;

    /// Returns the servers that store locks now.
    fn get_primaries(&self) -> BoxFuture<'_, Result<Vec<Arc<Server>>, BackendError>> {
        Box::pin(async { Ok(Vec::new()) })
    }

    /// How many of the primaries may be down while every lock works.
    fn get_spare_server_count(&self) -> usize {
        0
    }

    /// Returns at least the keys that match the `SCAN` pattern `glob`.
    fn scan_keys<'a>(
        &'a self,
        glob: &'a str,
    ) -> BoxFuture<'a, Result<BTreeSet<Arc<str>>, BackendError>> {
        Box::pin(async {
            scan_servers(&self.get_primaries().await?, self.get_spare_server_count(), glob).await
        })
    }

    /// Whether this is a `memory://` store, which needs no background thread.
    fn is_in_memory(&self) -> bool {
        false
    }

    /// Executes `operations` on the calling thread. Returns `None` unless the store is in memory.
    fn execute_in_memory(&self, _operations: &[Operation]) -> Option<Vec<Outcome>> {
        None
    }

    /// Returns the one server that can execute all of `operations` without this backend's help. It
    /// runs under the driver's mutex, so it must not wait for a lock whose owner may call the driver.
    fn find_direct_server(&self, _operations: &[Operation]) -> Option<Arc<Server>> {
        None
    }

    /// Begins or ends an outage of a `memory://` store. Returns false for any other backend.
    fn simulate_outage(&self, _begins: bool) -> bool {
        false
    }

    /// Whether the tokens of all keys come from one counter.
    fn has_single_counter(&self) -> bool {
        false
    }
}

/// Renewals get batches of their own, so that they never queue behind callers.
pub(super) fn split_batches(operations: Vec<Operation>) -> Vec<Vec<Operation>> {
    let mut batches: Vec<Vec<Operation>> = Vec::new();
    for operation in operations {
        match batches.last_mut() {
            Some(batch)
                if batch.len() < MAX_BATCH && batch[0].is_renewal() == operation.is_renewal() =>
            {
                batch.push(operation);
            }
            _ => batches.push(vec![operation]),
        }
    }
    batches
}

pub(super) fn fail_all(operations: &[Operation], error: BackendError) -> Vec<Outcome> {
    vec![Outcome::Failed(error); operations.len()]
}

/// Waits for the first report of a discovery task, which sends one within a bounded time.
pub(super) async fn wait_for_report<T: Clone>(
    reports: &watch::Sender<Option<Result<T, BackendError>>>,
) -> Result<T, BackendError> {
    let mut receiver = reports.subscribe();
    loop {
        if let Some(report) = receiver.borrow_and_update().clone() {
            return report;
        }
        // The sender is borrowed, so the channel cannot be closed.
        let _ = receiver.changed().await;
    }
}
