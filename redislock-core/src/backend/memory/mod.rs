//! `memory://`: a [`MemoryStore`] in this process, driven by the client's clock.

#[cfg(test)]
mod differential;
mod lock;
mod store;
mod transaction;

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, SystemTime};

use foldhash::HashMap;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;

pub(crate) use self::store::MemoryStore;
use self::transaction::ADDRESS;
pub(crate) use self::transaction::StoreClient;
use super::interface::{Backend, fail_all};
use crate::connection::Environment;
use crate::protocol::rules::find_unsupported_option;
use crate::protocol::{BackendError, BackendErrorKind, Operation, Outcome, Waiting};
use crate::time::{Clock, MonotonicTime, to_millis};

static NAMED_SERVERS: LazyLock<Mutex<HashMap<String, Weak<Mutex<Server>>>>> =
    LazyLock::new(Mutex::default);

pub(crate) struct MemoryBackend {
    environment: Arc<Environment>,
    client: StoreClient,
    server: Arc<Mutex<Server>>,
}

/// A store and what connects it to its clients.
struct Server {
    store: MemoryStore,
    /// The clock of the client that created the store.
    clock: Clock,
    clients: HashMap<Arc<str>, Arc<Environment>>,
    outage_count: usize,
}

impl MemoryBackend {
    /// Connects to the store called `name`, or to a new private store.
    pub fn open(name: Option<String>, environment: Arc<Environment>) -> Self {
        let mut server = Arc::new(Mutex::new(Server::new(environment.clock.clone())));
        if let Some(name) = name {
            let mut servers = NAMED_SERVERS.lock();
            servers.retain(|_, server| server.strong_count() > 0);
            server = servers.get(&name).and_then(Weak::upgrade).unwrap_or(server);
            servers.insert(name, Arc::downgrade(&server));
        }
        let client = StoreClient {
            name: environment.identity.name.as_str().into(),
            waiting: Waiting::Handoff,
            // No network can delay an operation, and a test's clock may jump.
            command_timeout: Duration::MAX,
        };
        server.lock().clients.insert(client.name.clone(), environment.clone());
        Self { environment, client, server }
    }

    pub fn apply(&self, operations: &[Operation]) -> Vec<Outcome> {
        let mut server = self.server.lock();
        if let Err(error) = server.check_reachable() {
            return fail_all(operations, error);
        }
        let now = server.clock.now();
        let apply_operation = |operation| match find_unsupported_option(
            operation,
            self.client.waiting,
            self.environment.interop,
        ) {
            Some(cause) => {
                Outcome::Failed(BackendError::new(BackendErrorKind::Misconfigured, ADDRESS, cause))
            }
            None => server.store.apply(now, &self.client, operation),
        };
        let outcomes = operations.iter().map(apply_operation).collect();
        let pushes = server.store.take_pushes().into_iter();
        let deliveries: Vec<_> = pushes
            .filter_map(|(name, push)| Some((server.clients.get(&name)?.clone(), push)))
            .collect();
        // A listener may apply further operations.
        drop(server);
        for (recipient, push) in deliveries {
            recipient.notify_listener(|listener| listener.handle_push(push));
        }
        outcomes
    }

    pub fn keys(&self) -> Result<Vec<Arc<str>>, BackendError> {
        let server = self.server.lock();
        server.check_reachable().map(|()| server.store.list_keys())
    }

    pub fn set_outage(&self, begins: bool) {
        let count = &mut self.server.lock().outage_count;
        *count = if begins { *count + 1 } else { count.saturating_sub(1) };
    }
}

impl Drop for MemoryBackend {
    fn drop(&mut self) {
        self.server.lock().clients.remove(&self.client.name);
    }
}

impl Backend for MemoryBackend {
    fn execute<'a>(&'a self, operations: &'a [Operation]) -> BoxFuture<'a, Vec<Outcome>> {
        Box::pin(async { self.apply(operations) })
    }

    fn scan_keys<'a>(
        &'a self,
        _glob: &'a str,
    ) -> BoxFuture<'a, Result<BTreeSet<Arc<str>>, BackendError>> {
        Box::pin(async { self.keys().map(BTreeSet::from_iter) })
    }

    fn has_single_counter(&self) -> bool {
        true
    }

    fn is_in_memory(&self) -> bool {
        true
    }

    fn execute_in_memory(&self, operations: &[Operation]) -> Option<Vec<Outcome>> {
        Some(self.apply(operations))
    }

    fn simulate_outage(&self, begins: bool) -> bool {
        self.set_outage(begins);
        true
    }
}

impl Server {
    fn new(clock: Clock) -> Self {
        const WEEK_MS: u64 = 7 * 24 * 3600 * 1000;
        let mut unix_ms = to_millis(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        if !matches!(clock, Clock::System) {
            // A test starts at a period boundary, so that `every` does not depend on the real time.
            unix_ms -= unix_ms % WEEK_MS;
        }
        let MonotonicTime(elapsed_us) = clock.now();
        let store = MemoryStore::new((unix_ms * 1000).wrapping_sub(elapsed_us));
        Self { store, clock, clients: HashMap::default(), outage_count: 0 }
    }

    fn check_reachable(&self) -> Result<(), BackendError> {
        match self.outage_count {
            0 => Ok(()),
            _ => {
                Err(BackendError::new(BackendErrorKind::Unreachable, ADDRESS, "a simulated outage"))
            }
        }
    }
}
