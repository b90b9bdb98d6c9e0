//! Sends periodic renewals, and restores a lock on each member that lacks it.
//!
//! A lock is restored only after a majority has renewed it, so an evicted or expired lock stays
//! absent. A release cancels the restore, or else follows it in the member's queue.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::dispatch::{Dispatcher, ReplySender};
use crate::connection::Server;
use crate::protocol::{Action, Operation, Outcome};

/// For each acquisition with a renewal in flight and no release, that renewal's attempt.
#[derive(Default)]
pub(super) struct RenewalRegistry(Arc<Mutex<HashMap<u64, u32>>>);

/// One batch of renewals, which is registered until every member has replied.
struct RenewalBatch {
    operations: Vec<Operation>,
    registry: Arc<Mutex<HashMap<u64, u32>>>,
    /// The outcomes for the whole quorum; empty until they are decided.
    decisions: watch::Receiver<Vec<Outcome>>,
}

impl RenewalRegistry {
    /// Sends `operations` outside the members' queues, so that no stalled request delays them.
    /// Returns the channel for the quorum's outcomes.
    pub fn send_renewals(
        &self,
        operations: &[Operation],
        servers: &[Arc<Server>],
        dispatcher: &Arc<Dispatcher>,
        replies: ReplySender,
    ) -> watch::Sender<Vec<Outcome>> {
        self.0.lock().extend(operations.iter().map(|renewal| (renewal.id, renewal.attempt)));
        let (sender, decisions) = watch::channel(Vec::new());
        let (operations, registry) = (operations.to_vec(), self.0.clone());
        let batch = Arc::new(RenewalBatch { operations, registry, decisions });
        let senders = std::iter::repeat_n(replies, servers.len());
        for ((index, server), replies) in servers.iter().cloned().enumerate().zip(senders) {
            let (batch, dispatcher) = (batch.clone(), dispatcher.clone());
            tokio::spawn(async move {
                let outcomes = server.execute(&batch.operations, false).await;
                let missing: Vec<_> = (0..outcomes.len())
                    .filter(|it| matches!(outcomes[*it], Outcome::Absent))
                    .collect();
                let _ = replies.try_send(outcomes);
                drop(replies);
                let restores = batch.build_restores(&missing).await;
                if !restores.is_empty() {
                    dispatcher.send_to_member(index, restores);
                }
            });
        }
        sender
    }

    pub fn cancel_restores(&self, operations: &[Operation]) {
        let mut registry = self.0.lock();
        for release in operations.iter().filter(|operation| operation.is_release()) {
            registry.remove(&release.id);
        }
    }
}

impl RenewalBatch {
    /// Returns a restore for each renewal at `indexes` that a majority has confirmed.
    async fn build_restores(&self, indexes: &[usize]) -> Vec<Operation> {
        let mut decisions = self.decisions.clone();
        if indexes.is_empty() || decisions.changed().await.is_err() {
            return Vec::new();
        }
        let (decisions, registry) = (decisions.borrow(), self.registry.lock());
        let build_restore = |index: &usize| {
            let renewal = &self.operations[*index];
            let Action::Renew { grant: Some(grant), .. } = renewal.action else { return None };
            (matches!(decisions[*index], Outcome::Done) && registry.contains_key(&renewal.id))
                .then(|| Operation { action: Action::Restore(grant), ..renewal.clone() })
        };
        indexes.iter().filter_map(build_restore).collect()
    }
}

impl Drop for RenewalBatch {
    fn drop(&mut self) {
        let mut registry = self.registry.lock();
        for renewal in &self.operations {
            if registry.get(&renewal.id) == Some(&renewal.attempt) {
                registry.remove(&renewal.id);
            }
        }
    }
}
