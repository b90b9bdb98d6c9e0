//! Compares the memory store with the Lua script, on seeded random operations and on scenarios
//! with long queues.

mod random;
mod scenarios;
mod server;

use std::sync::Arc;
use std::time::Duration;

use self::server::{EPOCH_US, ScriptServer};
use super::{MemoryStore, StoreClient};
use crate::protocol::{Action, LockOptions, Mode, Operation, Outcome, Push, Waiting};
use crate::time::{MonotonicTime, ms};

const EXCLUSIVE: LockOptions = LockOptions {
    mode: Mode::EXCLUSIVE,
    fair: false,
    watchdog: true,
    lease_ms: 90_000,
    hold_at_least_ms: 0,
    hold_at_most_ms: 0,
    period_ms: 0,
};

struct TestClient {
    identity: StoreClient,
    field_ttl: bool,
}

impl TestClient {
    fn new(index: usize, waiting: Waiting, field_ttl: bool) -> Self {
        let name = format!("host-{index}:{index}:00ff").into();
        Self { identity: StoreClient { name, waiting, command_timeout: ms(2000) }, field_ttl }
    }
}

/// Both implementations, at the same time.
struct Comparison {
    server: ScriptServer,
    store: MemoryStore,
    now: MonotonicTime,
    /// The pushes of the latest operation.
    pushes: Vec<(Arc<str>, Push)>,
}

impl Comparison {
    fn new() -> Self {
        let (server, store) = (ScriptServer::start(), MemoryStore::new(EPOCH_US));
        Self { server, store, now: MonotonicTime(0) + ms(10_000), pushes: Vec::new() }
    }

    fn clear(&mut self) {
        self.server.query::<()>(&["FLUSHALL"]);
        self.server.query::<()>(&["SET", "mark", "0 0"]);
        self.store = MemoryStore::new(EPOCH_US);
        self.set_grace_until(MonotonicTime::PAST);
    }

    fn advance(&mut self, duration: Duration) {
        self.now = self.now + duration;
    }

    fn set_grace_until(&mut self, time: MonotonicTime) {
        self.server.grace_until = time;
        self.store.set_grace_until(time);
    }

    fn set_subscribed(&mut self, client: &TestClient, is_subscribed: bool) {
        let (name, command) = (&client.identity.name, if is_subscribed { "SREM" } else { "SADD" });
        self.server.query::<()>(&[command, "~unsubscribed", name]);
        self.store.set_subscribed(name, is_subscribed);
    }

    fn create_operation(&self, id: u64, lock_options: LockOptions, action: Action) -> Operation {
        Operation { id, sent_at: self.now, lock_options, ..Operation::unowned("k".into(), action) }
    }

    /// Applies `operation` to both, asserts that they agree, and returns the script's outcome.
    fn apply(&mut self, client: &TestClient, operation: &Operation) -> Outcome {
        let operations = std::slice::from_ref(operation);
        let actual =
            self.server.execute(self.now, &client.identity, client.field_ttl, operations).remove(0);
        match (&actual, self.store.apply(self.now, &client.identity, operation)) {
            // The script knows only a lower bound of the holders' first expiry.
            (Outcome::Busy { retry_in }, Outcome::Busy { retry_in: expected }) => {
                assert!(!retry_in.is_zero() && *retry_in <= expected, "{retry_in:?} {expected:?}");
            }
            (Outcome::Failed(error), Outcome::Failed(expected)) => {
                assert_eq!(error.kind, expected.kind, "{error:?}");
            }
            (_, expected) => assert_eq!(format!("{actual:?}"), format!("{expected:?}")),
        }
        self.pushes = self.server.take_pushes();
        let [actual_pushes, expected_pushes] =
            [self.pushes.clone(), self.store.take_pushes()].map(|mut pushes| {
                pushes.sort_by_cached_key(|push| format!("{push:?}"));
                pushes
            });
        assert_eq!(actual_pushes, expected_pushes);
        self.server.assert_expires(&operation.key);
        actual
    }
}
