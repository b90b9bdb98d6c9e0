//! Which primary serves each slot, and when a slot last moved to another shard.

use std::sync::Arc;

use foldhash::HashMap;

use super::view::{View, parse_address};
use crate::config::Address;
use crate::connection::{Environment, KnownReplicas, Role, SLOT_COUNT, Server};
use crate::time::MonotonicTime;

pub(super) struct SlotMap {
    environment: Arc<Environment>,
    owners: Vec<Option<Arc<Server>>>,
    primaries: HashMap<Address, Arc<Server>>,
    /// When the client learned of each slot's latest migration.
    migration_times: HashMap<usize, MonotonicTime>,
}

impl SlotMap {
    pub fn new(environment: Arc<Environment>) -> Self {
        let (primaries, migration_times) = Default::default();
        Self { environment, owners: vec![None; SLOT_COUNT], primaries, migration_times }
    }

    /// Returns any primary if the owner of `slot` is unknown, since that one will redirect.
    pub fn get_owner(&self, slot: usize) -> Option<&Arc<Server>> {
        self.owners[slot].as_ref().or_else(|| self.primaries.values().next())
    }

    pub fn set_owner(&mut self, slot: usize, server: Arc<Server>) {
        self.owners[slot] = Some(server);
    }

    pub fn list_primaries(&self) -> Vec<Arc<Server>> {
        self.primaries.values().cloned().collect()
    }

    pub fn get_migration_time(&self, slot: usize) -> Option<MonotonicTime> {
        self.migration_times.get(&slot).copied()
    }

    /// Until a view lists a new primary's replicas, every attached replica must confirm.
    pub fn get_or_add_primary(&mut self, address: &Address) -> Arc<Server> {
        let create_server = || {
            let server =
                Server::new(address.clone(), Role::ClusterPrimary, self.environment.clone());
            server.set_known_replicas(KnownReplicas { listed: Vec::new(), is_complete: false });
            server
        };
        self.primaries.entry(address.clone()).or_insert_with(create_server).clone()
    }

    /// Returns the server that a redirection from `source` names. If its host is unknown, that is
    /// the only other primary with its port.
    pub fn resolve_redirection(&mut self, target: &str, source: &Address) -> Option<Arc<Server>> {
        if let Some(address) = parse_address(target, source) {
            return Some(self.get_or_add_primary(&address));
        }
        let target_port = target.rsplit_once(':')?.1.parse::<u16>().ok()?;
        let mut candidates = self.primaries.iter().filter(|(address, _)| {
            *address != source
                && matches!(address, Address::Tcp { port, .. } if *port == target_port)
        });
        candidates.next().filter(|_| candidates.next().is_none()).map(|(_, it)| it.clone())
    }

    /// Returns whether a primary was replaced.
    pub fn apply_view(&mut self, view: &View, migrated_slots: &[usize]) -> bool {
        let is_primary = |address: &Address| view.list_primaries().any(|it| it.address == *address);
        let demoted = self.primaries.extract_if(|address, _| !is_primary(address));
        let has_demoted = demoted.inspect(|(_, server)| server.mark_demoted()).count() > 0;
        self.owners.fill(None);
        for node in view.list_primaries() {
            let server = self.get_or_add_primary(&node.address);
            let listed = view.list_replicas(node);
            server.set_known_replicas(KnownReplicas { listed, is_complete: true });
            for range in &node.slots {
                self.owners.get_mut(range.clone()).unwrap_or_default().fill(Some(server.clone()));
            }
        }
        let now = self.environment.clock.now();
        self.migration_times.extend(migrated_slots.iter().map(|slot| (*slot, now)));
        has_demoted
    }
}
