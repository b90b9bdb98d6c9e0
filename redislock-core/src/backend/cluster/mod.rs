//! Redis Cluster: routes each key to its shard's primary.
//!
//! The `redis` crate's cluster client cannot put one `WAIT` behind the calls for many slots, so
//! this backend does its own routing.

mod discovery;
mod slot_map;
mod view;

use std::borrow::Cow;
use std::pin::pin;
use std::sync::{Arc, OnceLock};

use futures_util::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;

use self::discovery::{SLOW_REPLY, Topology};
use self::slot_map::SlotMap;
use super::interface::{Backend, fail_all, split_batches, wait_for_report};
use crate::config::Address;
use crate::connection::{Environment, Server, get_slot};
use crate::protocol::{Action, BackendError, BackendErrorKind, Operation, Outcome};

/// `MOVED`, and then `ASK`.
const MAX_REDIRECTION_COUNT: usize = 2;

pub(super) struct Cluster {
    topology: Arc<Topology>,
    seeds: Vec<Address>,
    /// Ends when this is dropped.
    poller: OnceLock<JoinSet<()>>,
}

/// The operations at `indexes` of a batch, and the server to send them to.
struct Route {
    server: Arc<Server>,
    indexes: Vec<usize>,
    is_asking: bool,
    redirection_count: usize,
}

impl Cluster {
    pub fn new(seeds: Vec<Address>, environment: Arc<Environment>) -> Self {
        if let Some(Address::Tcp { host, .. }) = seeds.first() {
            environment.dialer.set_tls_service_name(host);
        }
        let topology = Topology {
            slots: Mutex::new(SlotMap::new(environment.clone())),
            environment,
            status: watch::Sender::new(None),
            poll_request: Notify::new(),
        };
        Self { topology: Arc::new(topology), seeds, poller: OnceLock::new() }
    }

    /// Returns the reason, if any, why the slot map lacks some primaries.
    async fn wait_for_discovery(&self) -> Result<Option<BackendError>, BackendError> {
        let poll_nodes = || self.topology.clone().poll_nodes(self.seeds.clone());
        self.poller.get_or_init(|| JoinSet::from_iter([poll_nodes()]));
        wait_for_report(&self.topology.status).await
    }

    /// Executes `route`, and follows its redirections. Returns each outcome with its index.
    async fn execute_route(&self, operations: &[Operation], route: Route) -> Vec<(usize, Outcome)> {
        let (mut results, mut routes) = (Vec::with_capacity(route.indexes.len()), vec![route]);
        while let Some(route) = routes.pop() {
            let outcomes = self.send_operations(operations, &route).await;
            for (index, outcome) in route.indexes.iter().copied().zip(outcomes) {
                let Outcome::Failed(error) = &outcome else {
                    results.push((index, outcome));
                    continue;
                };
                self.topology.poll_request.notify_one();
                let operation = &operations[index];
                if let Some(next) = self.find_next_route(&route, operation, error) {
                    let is_same = |it: &&mut Route| {
                        Arc::ptr_eq(&it.server, &next.server) && it.is_asking == next.is_asking
                    };
                    match routes.iter_mut().find(is_same) {
                        Some(existing) => existing.indexes.push(index),
                        None => routes.push(Route { indexes: vec![index], ..next }),
                    }
                } else if self.is_unconfirmed_after_migration(operation) {
                    results.push((index, Outcome::Absent));
                } else {
                    results.push((index, outcome));
                }
            }
        }
        results
    }

    async fn send_operations(&self, operations: &[Operation], route: &Route) -> Vec<Outcome> {
        let batch: Cow<'_, [Operation]> = if route.indexes.iter().copied().eq(0..operations.len()) {
            Cow::Borrowed(operations)
        } else {
            route.indexes.iter().map(|index| operations[*index].clone()).collect()
        };
        let mut request = pin!(route.server.execute(&batch, route.is_asking));
        loop {
            match timeout(SLOW_REPLY, &mut request).await {
                Ok(outcomes) => return outcomes,
                Err(_) => self.topology.poll_request.notify_one(),
            }
        }
    }

    /// Returns an empty route to the server to which `error` redirects, and records a `MOVED`.
    fn find_next_route(
        &self,
        route: &Route,
        operation: &Operation,
        error: &BackendError,
    ) -> Option<Route> {
        let BackendErrorKind::Redirected { address, once } = &error.kind else { return None };
        let mut slots = self.topology.slots.lock();
        let server = slots.resolve_redirection(address, route.server.get_address())?;
        if !once {
            slots.set_owner(get_slot(&operation.key), server.clone());
        }
        let redirection_count = route.redirection_count + 1;
        let next = Route { server, indexes: Vec::new(), is_asking: *once, redirection_count };
        (redirection_count <= MAX_REDIRECTION_COUNT).then_some(next)
    }

    /// `MIGRATE` does not wait for the target's replicas, so a migrated lock could vanish in a
    /// failover. It counts as lost unless the new shard confirms it within the time for one `WAIT`.
    fn is_unconfirmed_after_migration(&self, operation: &Operation) -> bool {
        let Action::Renew { grant: Some(grant), .. } = operation.action else { return false };
        let Environment { clock, timeouts, .. } = &*self.topology.environment;
        let migrated_at = self.topology.slots.lock().get_migration_time(get_slot(&operation.key));
        migrated_at.is_some_and(|migrated_at| {
            grant.confirmed_at < migrated_at
                && migrated_at + timeouts.replica_confirmation <= clock.now()
        })
    }

    /// Groups pairs of a slot and an item by the slot's primary; `None` while no node is known.
    fn group_by_owner<T>(
        &self,
        items: impl Iterator<Item = (usize, T)>,
    ) -> Vec<(Option<Arc<Server>>, Vec<T>)> {
        let slots = self.topology.slots.lock();
        let mut groups: Vec<(Option<Arc<Server>>, Vec<T>)> = Vec::new();
        for (slot, item) in items {
            let owner = slots.get_owner(slot);
            let pointer = owner.map(Arc::as_ptr);
            match groups.iter_mut().find(|(it, _)| it.as_ref().map(Arc::as_ptr) == pointer) {
                Some((_, group)) => group.push(item),
                None => groups.push((owner.cloned(), vec![item])),
            }
        }
        groups
    }
}

impl Backend for Cluster {
    fn split_batches(&self, operations: Vec<Operation>) -> Vec<Vec<Operation>> {
        let groups = self.group_by_owner(operations.into_iter().map(|it| (get_slot(&it.key), it)));
        groups.into_iter().flat_map(|(_, operations)| split_batches(operations)).collect()
    }

    fn execute<'a>(&'a self, operations: &'a [Operation]) -> BoxFuture<'a, Vec<Outcome>> {
        Box::pin(async move {
            if let Err(error) = self.wait_for_discovery().await {
                return fail_all(operations, error);
            }
            let groups =
                self.group_by_owner(operations.iter().map(|it| get_slot(&it.key)).zip(0..));
            let requests = groups.into_iter().filter_map(|(server, indexes)| {
                let route =
                    Route { server: server?, indexes, is_asking: false, redirection_count: 0 };
                Some(self.execute_route(operations, route))
            });
            let mut outcomes = vec![None; operations.len()];
            for (index, outcome) in join_all(requests).await.into_iter().flatten() {
                outcomes[index] = Some(outcome);
            }
            let describe_missing_owner = || {
                let cause = "no node serves a slot";
                Outcome::Failed(BackendError::new(BackendErrorKind::Unreachable, "cluster", cause))
            };
            outcomes.into_iter().map(|it| it.unwrap_or_else(describe_missing_owner)).collect()
        })
    }

    fn find_direct_server(&self, operations: &[Operation]) -> Option<Arc<Server>> {
        // The poller calls the driver while it holds this lock.
        let slots = self.topology.slots.try_lock()?;
        let mut owners = operations.iter().map(|it| slots.get_owner(get_slot(&it.key)));
        let first = owners.next()??;
        owners.all(|owner| owner.is_some_and(|it| Arc::ptr_eq(it, first))).then(|| first.clone())
    }

    fn get_primaries(&self) -> BoxFuture<'_, Result<Vec<Arc<Server>>, BackendError>> {
        Box::pin(async {
            match self.wait_for_discovery().await? {
                Some(denial) => Err(denial),
                None => Ok(self.topology.slots.lock().list_primaries()),
            }
        })
    }
}
