//! A majority of independent servers (Redlock).
//!
//! A token is valid once a majority has recorded it, since every later majority includes one of
//! those members. An acquire proposes a token, which a member uses if it exceeds its counter. If the
//! members return different tokens, a second round trip writes the greatest back.

mod dispatch;
mod mark;
mod membership;
mod renewal;
mod tally;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::mpsc::{self, Receiver};
use tokio::time::timeout;

use self::dispatch::Dispatcher;
use self::mark::Step;
use self::renewal::RenewalRegistry;
use self::tally::{Tally, count_majority};
use super::interface::{Backend, split_batches};
use crate::config::Address;
use crate::connection::{Environment, Role, Server};
use crate::protocol::{Action, BackendError, Operation, Outcome};
use crate::time::{Clock, ms};

/// Once a vote may close, the remaining members get this long plus the time that it has taken.
const LATE_REPLY_MARGIN: Duration = ms(5);

pub(super) struct Quorum {
    servers: Arc<[Arc<Server>]>,
    clock: Clock,
    dispatcher: OnceLock<Arc<Dispatcher>>,
    renewals: RenewalRegistry,
}

impl Quorum {
    pub fn new(addresses: Vec<Address>, environment: &Arc<Environment>) -> Self {
        // Invalidates the mark of a restarted server before a new connection can ask for its vote.
        let role =
            Role::QuorumMember(|identity, info| Step::Identify.build_command(identity, info));
        let create_server = |address| Server::new(address, role, environment.clone());
        Self {
            servers: addresses.into_iter().map(create_server).collect(),
            clock: environment.clock.clone(),
            dispatcher: OnceLock::new(),
            renewals: RenewalRegistry::default(),
        }
    }

    fn get_dispatcher(&self) -> &Arc<Dispatcher> {
        self.dispatcher.get_or_init(|| Arc::new(Dispatcher::start(&self.servers)))
    }

    async fn execute_renewals(&self, operations: &[Operation]) -> Vec<Outcome> {
        let (sender, replies) = mpsc::channel(self.servers.len());
        let decisions =
            self.renewals.send_renewals(operations, &self.servers, self.get_dispatcher(), sender);
        let tallies = self.count_votes(operations, replies).await;
        let outcomes: Vec<_> = tallies.iter().map(Tally::get_outcome).collect();
        decisions.send_replace(outcomes.clone());
        outcomes
    }

    async fn execute_in_order(&self, operations: &[Operation]) -> Vec<Outcome> {
        self.renewals.cancel_restores(operations);
        let tallies = self.request_votes(operations).await;
        let mut outcomes: Vec<_> = tallies.iter().map(Tally::get_outcome).collect();
        let (mut indexes, mut write_backs) = (Vec::new(), Vec::new());
        for (index, outcome) in outcomes.iter().enumerate() {
            let Outcome::Granted(grant) = outcome else { continue };
            self.get_dispatcher().record_token(grant.token);
            if tallies[index].needs_write_back() {
                let action = Action::Renew { token: grant.token, grant: None };
                indexes.push(index);
                write_backs.push(Operation { action, ..operations[index].clone() });
            }
        }
        if !write_backs.is_empty() {
            for (index, tally) in indexes.into_iter().zip(self.request_votes(&write_backs).await) {
                match tally.get_outcome() {
                    Outcome::Done => {}
                    failure @ Outcome::Failed(_) => outcomes[index] = failure,
                    _ => outcomes[index] = Outcome::Outvoted { split: true },
                }
            }
        }
        outcomes
    }

    async fn request_votes(&self, operations: &[Operation]) -> Vec<Tally> {
        let (sender, replies) = mpsc::channel(self.servers.len());
        self.get_dispatcher().send_to_all(operations.to_vec(), sender).await;
        self.count_votes(operations, replies).await
    }

    /// Returns as soon as every operation is decided, so a slow member adds no latency.
    async fn count_votes(
        &self,
        operations: &[Operation],
        mut replies: Receiver<Vec<Outcome>>,
    ) -> Vec<Tally> {
        let mut tallies: Vec<_> =
            operations.iter().map(|it| Tally::new(it.action, self.servers.len())).collect();
        let (started_at, mut deadline) = (self.clock.now(), None);
        while !tallies.iter().all(Tally::is_decided) {
            // A split vote could still be won, but a retry is faster than a slow member.
            let reply = if tallies.iter().all(Tally::may_close) {
                let now = self.clock.now();
                let deadline =
                    *deadline.get_or_insert(now + (now - started_at) + LATE_REPLY_MARGIN);
                timeout(deadline - now, replies.recv()).await.ok().flatten()
            } else {
                replies.recv().await
            };
            let Some(outcomes) = reply else { break };
            tallies.iter_mut().zip(outcomes).for_each(|(tally, outcome)| tally.add_vote(outcome));
        }
        tallies
    }
}

impl Backend for Quorum {
    /// Acquires get batches of their own, so that a round can merge them.
    fn split_batches(&self, operations: Vec<Operation>) -> Vec<Vec<Operation>> {
        let (acquires, others): (Vec<_>, _) =
            operations.into_iter().partition(Operation::is_acquire);
        [others, acquires].into_iter().flat_map(split_batches).collect()
    }

    fn execute<'a>(&'a self, operations: &'a [Operation]) -> BoxFuture<'a, Vec<Outcome>> {
        if operations.iter().all(|it| it.is_renewal() && it.get_raised_token() == 0) {
            Box::pin(self.execute_renewals(operations))
        } else {
            Box::pin(self.execute_in_order(operations))
        }
    }

    fn get_primaries(&self) -> BoxFuture<'_, Result<Vec<Arc<Server>>, BackendError>> {
        Box::pin(async { Ok(self.servers.to_vec()) })
    }

    fn get_spare_server_count(&self) -> usize {
        self.servers.len() - count_majority(self.servers.len())
    }
}
