//! What all the servers of one client share.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::runtime::Handle;

use super::dialer::Dialer;
use super::slots::SlotCounters;
use crate::config::{Config, Connector, Interop, Replicas, RestartGrace};
use crate::protocol::{ClientIdentity, Operation, Push, Timeouts};
use crate::time::Clock;

/// Receives the events that are not replies to operations.
pub(crate) trait Listener: Send + Sync {
    fn handle_push(&self, push: Push);
    /// Pushes may be missing, so every lock and waiter must be checked.
    fn handle_reconnect(&self);
    /// A server may have lost the locks whose keys `is_affected` selects, also those whose grants
    /// have yet to be delivered.
    fn handle_server_change(&self, is_affected: &dyn Fn(&str) -> bool);
    /// A server may lack `releases`, so each must be sent until it succeeds or expires.
    fn repeat_releases(self: Arc<Self>, releases: Vec<Operation>);
}

pub(crate) struct Environment {
    pub identity: ClientIdentity,
    pub dialer: Arc<Dialer>,
    pub listener: Weak<dyn Listener>,
    pub clock: Clock,
    /// The background runtime, on which `Backend::execute` runs.
    pub runtime: Handle,
    pub timeouts: Timeouts,
    pub interop: Option<Interop>,
    pub restart_grace: RestartGrace,
    pub live_time: Duration,
    pub replicas: Replicas,
    pub allow_eviction: bool,
    pub(super) slot_counters: SlotCounters,
}

impl Environment {
    pub fn new(
        config: &Config,
        identity: ClientIdentity,
        connector: Connector,
        listener: Weak<dyn Listener>,
        clock: Clock,
        runtime: Handle,
    ) -> Self {
        let timeouts = Timeouts::new(config.command_timeout);
        Self {
            identity,
            dialer: Arc::new(Dialer::new(connector, "password", &timeouts, &clock)),
            listener,
            clock,
            runtime,
            timeouts,
            interop: config.interop,
            restart_grace: config.restart_grace,
            live_time: config.live_time,
            replicas: config.replicas,
            allow_eviction: config.allow_eviction,
            slot_counters: SlotCounters::default(),
        }
    }

    pub fn notify_listener(&self, notify: impl FnOnce(&dyn Listener)) {
        if let Some(listener) = self.listener.upgrade() {
            notify(&*listener);
        }
    }
}
