//! Sentinel: follows the primary of the newest configuration.
//!
//! The `redis` crate's Sentinel client resolves the primary once and accepts the first reply, so
//! this backend polls every Sentinel itself.

mod view;

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use redis::Value;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use self::view::{Summary, View, build_query, check_replies};
use super::interface::{Backend, fail_all, wait_for_report};
use crate::config::{Address, Connector};
use crate::connection::{
    Dialer, Environment, KnownReplica, KnownReplicas, ReconnectingConnection, Role, Server,
};
use crate::protocol::{BackendError, BackendErrorKind, Operation, Outcome};
use crate::time::ms;

const POLL_INTERVAL: Duration = ms(200);
/// Without operations, a poll of a stable primary is one command at this interval.
const IDLE_POLL_INTERVAL: Duration = ms(1250);

pub(super) struct Sentinel {
    shared: Arc<Shared>,
    /// Changes when the primary is used.
    activity: watch::Sender<()>,
    /// One task for each Sentinel. They end when this is dropped.
    pollers: OnceLock<JoinSet<()>>,
}

struct Shared {
    environment: Arc<Environment>,
    dialer: Arc<Dialer>,
    name: String,
    sentinels: Vec<Address>,
    /// The result of the latest poll of each Sentinel.
    views: Mutex<Vec<Option<Result<View, BackendError>>>>,
    primary: watch::Sender<Option<Result<Primary, BackendError>>>,
    /// `activity` has changed since a poller last began to wait for it.
    is_activity_reported: AtomicBool,
}

#[derive(Clone)]
struct Primary {
    server: Arc<Server>,
    epoch: u64,
    /// Whether no Sentinel reports it as down or a failover as in progress.
    is_stable: bool,
}

impl Sentinel {
    pub fn new(
        sentinels: Vec<Address>,
        name: String,
        connector: Connector,
        environment: Arc<Environment>,
    ) -> Self {
        let views = Mutex::new(sentinels.iter().map(|_| None).collect());
        let primary = watch::Sender::new(None);
        let (timeouts, clock) = (&environment.timeouts, &environment.clock);
        let dialer = Arc::new(Dialer::new(connector, "sentinel_password", timeouts, clock));
        let is_activity_reported = AtomicBool::new(false);
        let shared = Arc::new(Shared {
            environment,
            dialer,
            name,
            sentinels,
            views,
            primary,
            is_activity_reported,
        });
        Self { shared, activity: watch::Sender::new(()), pollers: OnceLock::new() }
    }

    async fn find_primary(&self) -> Result<Primary, BackendError> {
        let poll = |index| self.shared.clone().poll_sentinel(index, self.activity.subscribe());
        self.pollers.get_or_init(|| (0..self.shared.sentinels.len()).map(poll).collect());
        self.record_activity();
        wait_for_report(&self.shared.primary).await
    }

    fn record_activity(&self) {
        if !self.shared.is_activity_reported.swap(true, SeqCst) {
            self.activity.send_replace(());
        }
    }
}

impl Backend for Sentinel {
    fn execute<'a>(&'a self, operations: &'a [Operation]) -> BoxFuture<'a, Vec<Outcome>> {
        Box::pin(async {
            let primary = match self.find_primary().await {
                Ok(primary) => primary,
                Err(error) => return fail_all(operations, error),
            };
            let mut outcomes = primary.server.execute(operations, false).await;
            // The next poll may name another primary, so even a caller without a wait retries.
            for outcome in outcomes.iter_mut().filter(|_| !primary.is_stable) {
                if let Outcome::Failed(error) = outcome
                    && error.kind == BackendErrorKind::Unreachable
                {
                    error.kind = BackendErrorKind::Transient;
                }
            }
            outcomes
        })
    }

    fn find_direct_server(&self, _operations: &[Operation]) -> Option<Arc<Server>> {
        self.record_activity();
        let primary = self.shared.primary.borrow();
        primary.as_ref()?.as_ref().ok().filter(|it| it.is_stable).map(|it| it.server.clone())
    }

    fn get_primaries(&self) -> BoxFuture<'_, Result<Vec<Arc<Server>>, BackendError>> {
        Box::pin(async { Ok(vec![self.find_primary().await?.server]) })
    }

    fn has_single_counter(&self) -> bool {
        true
    }
}

impl Shared {
    async fn poll_sentinel(self: Arc<Self>, index: usize, mut activity: watch::Receiver<()>) {
        let (sentinel, connection) = (&self.sentinels[index], ReconnectingConnection::default());
        let label = format!("Sentinel {sentinel}");
        let query = async |is_complete| {
            let commands = build_query(&self.name, is_complete);
            let replies =
                connection.query(&self.environment, &self.dialer, sentinel, commands).await?;
            check_replies(sentinel, &self.name, &replies).map(|()| replies)
        };
        loop {
            let view = query(true).await.and_then(|replies| View::parse_replies(&label, replies));
            let summary = view.as_ref().ok().map(|view| view.summary);
            let is_first_poll = self.views.lock()[index].replace(view).is_none();
            if self.select_primary(is_first_poll) {
                self.environment
                    .notify_listener(|listener| listener.handle_server_change(&|_| true));
            }
            sleep(POLL_INTERVAL).await;
            self.is_activity_reported.store(false, SeqCst);
            while summary.is_none_or(|summary| summary.is_stable)
                && timeout(IDLE_POLL_INTERVAL, activity.changed()).await.is_err()
            {
                let reply = query(false).await.map(|mut it| it.pop().unwrap_or(Value::Nil));
                if reply.and_then(|reply| Summary::parse_reply(&label, reply)).ok() != summary {
                    break;
                }
            }
        }
    }

    /// Updates `self.primary` from `self.views`, and returns whether it replaced a primary.
    fn select_primary(&self, is_first_poll: bool) -> bool {
        let results = self.views.lock();
        let list_views = || results.iter().flatten().flatten();
        let current = self.primary.borrow().clone().and_then(Result::ok);
        let Some(newest) = list_views().max_by_key(|view| view.summary.epoch) else {
            if current.is_none() && results.iter().all(Option::is_some) {
                let errors = results.iter().flatten().filter_map(|view| view.as_ref().err());
                self.primary.send_replace(errors.max_by_key(|it| it.is_final()).cloned().map(Err));
            }
            return false;
        };
        let epoch = newest.summary.epoch;
        let agreeing: Vec<_> = list_views().filter(|view| view.primary == newest.primary).collect();
        // Sentinels that are partitioned with the old primary report every replica as down.
        let is_trusted = agreeing.iter().any(|view| view.is_in_majority)
            && list_views().filter(|view| view.is_in_majority).count() * 2 > results.len();
        // An untrusted view requires even dead replicas, so the other Sentinels get time to reply.
        let is_premature = is_first_poll && results.iter().any(Option::is_none);
        // Only a majority can lower the epoch, as when all Sentinels are configured anew.
        let has_majority = is_trusted && agreeing.len() * 2 > results.len();
        let is_stale = |current: &Primary| current.epoch > epoch && !has_majority;
        if current.as_ref().map_or(is_premature && !is_trusted, is_stale) {
            return false;
        }
        let (retained, demoted) = match current {
            Some(it) if *it.server.get_address() == newest.primary => (Some(it.server), None),
            other => (None, other),
        };
        let server = retained.unwrap_or_else(|| {
            Server::new(newest.primary.clone(), Role::SentinelPrimary, self.environment.clone())
        });
        server.set_known_replicas(merge_replicas(&agreeing, is_trusted));
        let is_stable = list_views().all(|view| view.summary.is_stable);
        self.primary.send_replace(Some(Ok(Primary { server, epoch, is_stable })));
        demoted.inspect(|primary| primary.server.mark_demoted()).is_some()
    }
}

/// A replica is promotable if it is so in any of `views`, or if they are not trusted.
fn merge_replicas(views: &[&View], is_trusted: bool) -> KnownReplicas {
    let mut merged = BTreeMap::new();
    for replica in views.iter().flat_map(|view| &view.replicas) {
        *merged.entry(replica.endpoint.clone()).or_default() |=
            replica.is_promotable || !is_trusted;
    }
    let listed = merged
        .into_iter()
        .map(|(endpoint, is_promotable)| KnownReplica { endpoint, is_promotable });
    let is_complete = !views.iter().any(|view| view.has_unlisted_replicas);
    KnownReplicas { listed: listed.collect(), is_complete }
}
