//! Keeps the slot map current by polling one node at a time.

use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use redis::{ServerErrorKind, Value};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::slot_map::SlotMap;
use super::view::{Endpoints, View};
use crate::config::Address;
use crate::connection::{Environment, ReconnectingConnection, get_slot, parse_reply};
use crate::protocol::{BackendError, BackendErrorKind};
use crate::time::ms;

/// A reply that takes longer than this suggests a failover.
pub(super) const SLOW_REPLY: Duration = ms(300);
const MIN_POLL_INTERVAL: Duration = ms(100);
/// Replicas get no other command from this client, so regular polls go to one of them.
const POLL_INTERVAL: Duration = ms(1000);
/// Without replicas nothing can fail over, and redirections report migrations.
const UNREPLICATED_POLL_INTERVAL: Duration = Duration::from_secs(15);

const DENIAL: &str =
    "the user may not list the cluster's nodes; allow +cluster|nodes +cluster|slots";

pub(super) struct Topology {
    pub environment: Arc<Environment>,
    pub slots: Mutex<SlotMap>,
    /// Empty until a node has replied or every seed has failed. The inner error means that the user
    /// may not list the nodes, so that only redirections fill `slots`.
    pub status: watch::Sender<Option<Result<Option<BackendError>, BackendError>>>,
    /// Asks for a poll now, of the next node.
    pub poll_request: Notify,
}

#[derive(Default)]
struct Poller {
    connections: HashMap<Address, ReconnectingConnection>,
    view: View,
    endpoints: Endpoints,
}

impl Topology {
    pub async fn poll_nodes(self: Arc<Self>, seeds: Vec<Address>) {
        let (environment, mut poller) = (&self.environment, Poller::default());
        let (mut index, mut poll_count, mut is_requested) = (0, 0, true);
        loop {
            let source = poller.select_source(&seeds, &mut index, is_requested);
            poll_count += 1;
            let is_discovered = matches!(*self.status.borrow(), Some(Ok(_)));
            let has_more_seeds = !is_discovered && poll_count < seeds.len();
            let timeouts = &environment.timeouts;
            let limit = if is_discovered || has_more_seeds { SLOW_REPLY } else { timeouts.command };
            match poller.fetch_view(environment, &source, is_requested, limit).await {
                Ok(Some(view)) => {
                    let migrated = view.find_migrated_slots(&poller.view);
                    let has_demoted = self.slots.lock().apply_view(&view, &migrated);
                    if has_demoted || !migrated.is_empty() {
                        let migrated = HashSet::from_iter(migrated);
                        let is_affected =
                            |key: &str| has_demoted || migrated.contains(&get_slot(key));
                        environment.notify_listener(|it| it.handle_server_change(&is_affected));
                    }
                    poller.view = view;
                    self.status.send_replace(Some(Ok(None)));
                }
                Ok(None) => {
                    let kind = BackendErrorKind::Misconfigured;
                    let error = BackendError::new(kind, &source.to_string(), DENIAL);
                    self.slots.lock().get_or_add_primary(&source);
                    self.status.send_replace(Some(Ok(Some(error))));
                }
                Err(_) if has_more_seeds => continue,
                Err(error) => {
                    if !is_discovered {
                        self.status.send_replace(Some(Err(error)));
                    }
                    self.poll_request.notify_one();
                }
            }
            sleep(MIN_POLL_INTERVAL).await;
            let has_replicas = poller.view.nodes.iter().any(|node| node.primary_id.is_some());
            let interval = if has_replicas { POLL_INTERVAL } else { UNREPLICATED_POLL_INTERVAL };
            is_requested = timeout(interval, self.poll_request.notified()).await.is_ok();
        }
    }
}

impl Poller {
    /// Returns the node at `index` among the seeds and the live nodes. A requested poll advances
    /// `index`, and a regular one moves it to a replica.
    fn select_source(
        &mut self,
        seeds: &[Address],
        index: &mut usize,
        is_requested: bool,
    ) -> Address {
        let nodes = self.view.nodes.iter().filter(|node| !node.has_failed);
        let nodes = nodes.map(|node| (&node.address, node.primary_id.is_some()));
        let sources: Vec<_> = seeds.iter().map(|seed| (seed, false)).chain(nodes).collect();
        let is_first_poll = self.connections.is_empty();
        *index += usize::from(is_requested && !is_first_poll);
        let get_source = |index: usize| sources[index % sources.len()];
        if !is_requested {
            *index =
                (*index..*index + sources.len()).find(|it| get_source(*it).1).unwrap_or(*index);
        }
        self.connections.retain(|address, _| sources.iter().any(|(it, _)| *it == address));
        get_source(*index).0.clone()
    }

    /// Returns `None` if the user lacks permission.
    async fn fetch_view(
        &mut self,
        environment: &Arc<Environment>,
        source: &Address,
        mut reads_endpoints: bool,
        limit: Duration,
    ) -> Result<Option<View>, BackendError> {
        let label = source.to_string();
        let unreachable =
            |cause: &str| BackendError::new(BackendErrorKind::Unreachable, &label, cause);
        let connection = self.connections.entry(source.clone()).or_default();
        let mut view = loop {
            let mut commands = redis::pipe();
            commands.cmd("CLUSTER").arg("NODES");
            if reads_endpoints {
                commands.cmd("CLUSTER").arg("SLOTS");
            }
            let query = connection.query(environment, &environment.dialer, source, commands);
            let replies = timeout(limit, query).await.map_err(|_| {
                connection.disconnect();
                unreachable(&format!("no reply within {limit:?}"))
            })??;
            if replies.iter().any(is_denial) {
                return Ok(None);
            }
            let mut replies = replies.into_iter();
            let text: String = parse_reply(&label, replies.next().unwrap_or(Value::Nil))?;
            let view = View::parse(&text, source);
            if view.list_primaries().next().is_none() {
                return Err(unreachable("no node serves a slot"));
            }
            if let Some(reply) = replies.next() {
                self.endpoints = Endpoints::parse(&parse_reply(&label, reply)?, source);
            }
            if reads_endpoints || view.has_same_nodes(&self.view) {
                break view;
            }
            reads_endpoints = true;
        };
        view.apply_endpoints(&self.endpoints);
        Ok(Some(view))
    }
}

fn is_denial(reply: &Value) -> bool {
    matches!(reply, Value::ServerError(error) if error.kind() == Some(ServerErrorKind::NoPerm))
}
