//! The servers, proxies and workers of one run, and the log of its faults.

use std::collections::HashMap;
use std::mem;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, RwLock, RwLockReadGuard};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::Plan;
use crate::history::{History, Timestamp, now};
use crate::windows::{Incident, Windows};
use crate::workload::{
    DEFAULT_LIVE_TIME, Kind, LedgerMode, Load, Worker, WorkerConfig, read_history,
};
use crate::{
    Deployment, Proxy, STEPPABLE_CLOCK, Server, Stack, client, ms, wait_for_replication,
    wait_until_blocking,
};

pub(super) const WORKER_COUNT: usize = 3;
pub(super) const HOLD_AT_LEAST: Duration = ms(300);
/// A restarted member is excluded for the longest lease, so the default would stop a quorum.
pub(super) const QUORUM_LONG_LIVE_TIME: Duration = ms(4000);
const SHORT_LIVE_TIME: Duration = ms(1000);
const ACCOUNT_COUNT: u64 = 6;
/// The time in which every client detects that a replica has attached.
const REPLICA_DISCOVERY_TIME: Duration = ms(2000);
/// Longer than a short lease, a queue entry's TTL and a quorum member's exclusion.
const STUCK_TIMEOUT: Duration = Duration::from_secs(20);
/// A killed process keeps what it wrote to a file, so there is no need to sync.
const PERSISTENCE: &str = "appendonly yes\nappendfsync no\nauto-aof-rewrite-min-size 4mb";

/// The key that a round aims at, and the indexes of its servers when the round began.
pub(super) struct Target {
    pub key: String,
    pub primary: usize,
    pub replicas: Vec<usize>,
}

#[derive(Default)]
pub(super) struct FaultLog {
    pub faults: Vec<(&'static str, Range<Timestamp>)>,
    pub windows: Windows,
}

pub(super) struct Testbed {
    pub stack: Stack,
    pub ledger: Server,
    /// Each worker's proxies to the servers. Empty where servers announce their addresses.
    pub routes: Vec<Vec<Proxy>>,
    /// Carries the replication stream of a standalone primary.
    pub replication_link: Proxy,
    pub log: Mutex<FaultLog>,
    /// The index of the standalone server that the name leads to.
    primary_index: AtomicUsize,
    worker_program: PathBuf,
    workers: Vec<RwLock<Worker>>,
    killed_workers: Mutex<Vec<Worker>>,
}

impl Testbed {
    /// Returns once every worker has run a body.
    pub fn start(plan: &Plan) -> Self {
        let announces = matches!(plan.deployment, Deployment::Sentinel | Deployment::Cluster);
        let server_config = format!("{PERSISTENCE}\n{STEPPABLE_CLOCK}");
        let mut stack = Stack::new(plan.deployment, announces, &server_config);
        for sentinel in &stack.sentinels {
            // Shortens each recovery by about 10 s. Redis 6.2 lacks the command.
            let command = ["SENTINEL", "DEBUG", "INFO-PERIOD", "500", "PUBLISH-PERIOD", "400"];
            let _ = sentinel.try_call::<()>(&command);
        }
        let create_route = |_| {
            let servers = stack.servers.iter().filter(|_| !announces);
            servers.map(|server| Proxy::to(server.port)).collect()
        };
        let routes = (0..WORKER_COUNT).map(create_route).collect();
        if plan.deployment == Deployment::Standalone {
            // It is attached only before a failover, so that a primary without one is tested too.
            stack.servers.push(Server::with(&server_config));
        }
        let mut testbed = Self {
            stack,
            ledger: Server::start(),
            routes,
            replication_link: Proxy::to(0),
            log: Mutex::default(),
            primary_index: AtomicUsize::new(0),
            worker_program: plan.worker_program.clone(),
            workers: Vec::new(),
            killed_workers: Mutex::default(),
        };
        let mut random = Rng::with_seed(plan.seed);
        testbed.workers =
            (0..WORKER_COUNT).map(|it| testbed.start_worker(it, random.u64(..)).into()).collect();
        wait_until_blocking("every worker has run a body", || {
            (0..WORKER_COUNT).all(|it| !read_history([&*testbed.get_worker(it)]).bodies.is_empty())
        });
        testbed
    }

    pub fn get_worker(&self, index: usize) -> RwLockReadGuard<'_, Worker> {
        self.workers[index].read().unwrap()
    }

    pub fn replace_worker(&self, index: usize, seed: u64) {
        let mut worker = self.workers[index].write().unwrap();
        worker.kill();
        let killed = mem::replace(&mut *worker, self.start_worker(index, seed));
        self.killed_workers.lock().unwrap().push(killed);
    }

    /// Stops the workers, and returns the history of all that ever ran.
    pub fn stop_workers(&mut self) -> History {
        let mut workers = Vec::from_iter(self.workers.drain(..).map(|it| it.into_inner().unwrap()));
        workers.iter_mut().for_each(Worker::stop);
        workers.iter_mut().for_each(Worker::join);
        let history = read_history(workers.iter().chain(&*self.killed_workers.lock().unwrap()));
        for (pid, startup) in &mut self.log.lock().unwrap().windows.startups {
            let first_body = history.bodies.iter().find(|body| body.pid == *pid);
            startup.end = first_body.map_or(startup.start, |body| body.started_at);
        }
        history
    }

    fn start_worker(&self, index: usize, seed: u64) -> Worker {
        let is_quorum = self.stack.deployment == Deployment::Quorum;
        let url = match &self.routes[index][..] {
            [] => self.stack.url(),
            route => self.stack.build_url_with_ports(route.iter().map(|proxy| proxy.port)),
        };
        let config = WorkerConfig {
            ledger: Some(self.ledger.url()),
            live_time: SHORT_LIVE_TIME,
            long_live_time: if is_quorum { QUORUM_LONG_LIVE_TIME } else { DEFAULT_LIVE_TIME },
            timeout: Duration::from_secs(3),
            hold_at_least: HOLD_AT_LEAST,
            seed,
            ..WorkerConfig::new(url, list_loads(index, is_quorum))
        };
        let spawned_at = now();
        let worker = Worker::start(&self.worker_program, &config);
        self.log.lock().unwrap().windows.startups.insert(worker.pid(), spawned_at..spawned_at);
        worker
    }

    pub fn choose_target(&self, random: &mut Rng) -> Target {
        let key = format!("REDIS_LOCK_account_{}", random.u64(..ACCOUNT_COUNT));
        let member_index = random.usize(..self.stack.servers.len());
        let (primary, replicas) = match self.stack.deployment {
            Deployment::Standalone => {
                let primary = self.primary_index.load(Ordering::Relaxed);
                let replica = Some(1 - primary).filter(|it| !self.stack.is_primary(*it));
                (primary, Vec::from_iter(replica))
            }
            Deployment::Quorum => (member_index, Vec::new()),
            Deployment::Sentinel | Deployment::Cluster => {
                let primary = self.stack.find_primary(&key);
                (primary, self.stack.find_replicas(primary))
            }
        };
        Target { key, primary, replicas }
    }

    /// Returns the primary of `target` and its first replica.
    pub fn get_pair(&self, target: &Target) -> [&Server; 2] {
        [target.primary, target.replicas[0]].map(|index| &self.stack.servers[index])
    }

    /// Returns once each primary has a replica that clients know.
    pub fn prepare_replica(&self) {
        if self.stack.deployment == Deployment::Standalone {
            let index = self.primary_index.load(Ordering::Relaxed);
            let (primary, replica) = (&self.stack.servers[index], &self.stack.servers[1 - index]);
            self.replicate_from(primary, replica);
            wait_for_replication(primary, replica);
        }
        sleep(REPLICA_DISCOVERY_TIME);
    }

    pub fn replicate_from(&self, primary: &Server, replica: &Server) {
        self.replication_link.set_target(primary.port);
        replica.run(&format!("REPLICAOF 127.0.0.1 {}", self.replication_link.port));
    }

    /// Makes new connections lead to the standalone server at `index`.
    pub fn move_name(&self, index: usize) {
        self.primary_index.store(index, Ordering::Relaxed);
        let port = self.stack.servers[index].port;
        self.routes.iter().flatten().for_each(|proxy| proxy.set_target(port));
    }

    pub fn record_fault(&self, name: &'static str, interval: Range<Timestamp>) {
        self.log.lock().unwrap().faults.push((name, interval));
    }

    pub fn record_incident(&self, incident: Incident) {
        self.log.lock().unwrap().windows.incidents.push(incident);
    }

    /// `pid` is `None` for an outage of every worker.
    pub fn record_outage(&self, pid: Option<u32>, interval: Range<Timestamp>) {
        self.log.lock().unwrap().windows.outages.push((pid, interval));
    }

    /// With every fault healed, each key with a short lease must be free or get a new holder.
    /// Returns the other keys, each with its state.
    pub fn find_stuck_keys(&self) -> Vec<String> {
        let client = client(&match self.stack.deployment {
            Deployment::Standalone => self.routes[0][0].url(),
            _ => self.stack.url(),
        });
        let others = ["document", "pool", "queue", "job", "bounded", "periodic"].map(String::from);
        let mut keys: Vec<_> =
            (0..ACCOUNT_COUNT).map(|account| format!("account_{account}")).chain(others).collect();
        let (started_at, mut first_tokens) = (Instant::now(), HashMap::new());
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        while !keys.is_empty() && started_at.elapsed() < STUCK_TIMEOUT {
            keys.retain(|key| match runtime.block_on(client.inspect(key)) {
                Ok(Some(lock)) => {
                    let token = lock.holders.iter().map(|holder| holder.token).min();
                    *first_tokens.entry(key.clone()).or_insert(token) == token
                }
                Ok(None) => false,
                Err(_) => true,
            });
            sleep(ms(50));
        }
        let describe = |key| format!("{key}: {:?}", runtime.block_on(client.inspect(key)));
        keys.iter().map(describe).collect()
    }
}

impl Drop for Testbed {
    /// After a panic, prints the end of each server's log, which is about to be deleted.
    fn drop(&mut self) {
        let servers = self.stack.servers.iter().chain(&self.stack.sentinels);
        for server in servers.filter(|_| thread::panicking()) {
            let log = server.log();
            let lines = Vec::from_iter(log.lines());
            let tail = lines[lines.len().saturating_sub(25)..].join("\n");
            eprintln!("== the server on port {}\n{tail}", server.port);
        }
    }
}

/// The pauses keep a worker at about a hundred calls a second.
fn list_loads(worker_index: usize, is_quorum: bool) -> Vec<Load> {
    let create_load = |kind, task_count, key_count, body_ms, pause_ms| Load {
        task_count,
        key_count,
        body_duration: ms(body_ms),
        pause: ms(pause_ms),
        ..Load::new(kind)
    };
    let create_fenced_load = |kind| Load {
        ledger_mode: LedgerMode::Fenced,
        ..create_load(kind, 1, ACCOUNT_COUNT, 0, 150)
    };
    // Some bodies outlast the short lease and `hold_at_most`.
    let (write_ms, bounded_ms) = if worker_index == 0 { (1500, 600) } else { (200, 100) };
    let mut loads = vec![
        create_load(Kind::Exclusive, 3, ACCOUNT_COUNT, 50, 150),
        // Calls that arrive together get the lock by local handoffs.
        create_load(Kind::Exclusive, 3, 1, 0, 250),
        create_fenced_load(Kind::Exclusive),
        create_fenced_load(Kind::Transfer),
        create_load(Kind::Blocking, 1, ACCOUNT_COUNT, 0, 200),
        create_load(Kind::Read, 2, 1, 30, 100),
        create_load(Kind::Write, 1, 1, write_ms, 300),
        create_load(Kind::Job, 1, 1, 5, 200),
        create_load(Kind::Periodic, 1, 1, 5, 200),
        create_load(Kind::Bounded, 1, 1, bounded_ms, 100),
        create_load(Kind::LongLease, 1, 1, 60, 20),
        // These outlast a restart and its grace period.
        create_load(Kind::LongLease, 2, 2, 4000, 300),
    ];
    if worker_index == 0 {
        // It gets the lock by a handoff from a short body, and outlasts a reservation.
        loads.push(create_load(Kind::LongLease, 1, 1, 3500, 4000));
    }
    if !is_quorum {
        loads.extend([
            create_load(Kind::Permit, 3, 1, 250, 20),
            create_load(Kind::Fair, 3, 1, 100, 20),
            create_load(Kind::Once, 2, 1, 40, 120),
        ]);
    }
    loads
}
