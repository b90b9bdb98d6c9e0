//! Everything that is timed, behind one interface.

mod bare;
mod peers;
mod queue_floor;
mod redislock;
mod redisson;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use redis::io::tcp::TcpSettings;
use redis::{Client, IntoConnectionInfo};
use redislock_tests::ms;

use crate::rows::{Keys, PERMITS, Row, Style, Topology};
use crate::servers::Servers;

const RETRY: Duration = ms(10);
const LEASE: Duration = ms(90_000);

pub trait Lock: Send + Sync {
    /// Runs the call's body under its lock. Returns false if the call does not wait, or times out.
    fn run_call<'a>(&'a self, call: &'a Call<'a>) -> BoxFuture<'a, bool>;
}

pub trait BlockingLock {
    fn run_call(&mut self, key: &str);
}

pub struct Call<'a> {
    pub row: &'a Row,
    pub key: &'a str,
    pub reads: bool,
    pub waits: bool,
    /// When a peer stops repeating its attempt, as one that leaks a lock would never get it.
    pub deadline: Instant,
    pub body: Body<'a>,
}

pub enum Body<'a> {
    Empty,
    Work(&'a ConcurrencyTracker),
    /// Signals that it holds the lock, and never ends.
    Hold(&'a tokio::sync::Notify),
}

/// Detects overlapping bodies of one key.
#[derive(Default)]
pub struct ConcurrencyTracker {
    used_share: AtomicU32,
    pub has_overlap: AtomicBool,
}

impl Call<'_> {
    async fn run_body(&self) {
        const ALL: u32 = 1000 * PERMITS;
        match self.body {
            Body::Empty => {}
            Body::Hold(is_held) => {
                is_held.notify_one();
                std::future::pending().await
            }
            Body::Work(ConcurrencyTracker { used_share, has_overlap }) => {
                let share = match self.row.style {
                    Style::Permits => ALL / PERMITS,
                    _ if self.reads => 1,
                    _ => ALL,
                };
                has_overlap.fetch_or(used_share.fetch_add(share, SeqCst) + share > ALL, SeqCst);
                let started = Instant::now();
                // Lets an overlapping body on this thread run.
                tokio::task::yield_now().await;
                while started.elapsed() < Duration::from_micros(self.row.body_micros) {}
                used_share.fetch_sub(share, SeqCst);
            }
        }
    }

    /// Repeats a peer's single attempt.
    async fn retry<T, F: Future<Output = Option<T>>>(&self, attempt: impl Fn() -> F) -> Option<T> {
        loop {
            match attempt().await {
                None if self.waits && Instant::now() < self.deadline => {
                    tokio::time::sleep(RETRY).await
                }
                result => return result,
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Contender {
    Redislock,
    /// redislock without the row's `once`.
    LockedCall,
    Rslock,
    RslockNodelay,
    DistributedLock,
    Distkit,
    RedissonModel,
    /// `SET NX` and a release script on a synchronous connection.
    Synchronous,
    /// The fewest commands that a lock with a token and an owner check needs.
    Floor,
}

impl Contender {
    pub fn list_for_row(row: &Row) -> Vec<Self> {
        use Contender::*;
        let peers: &[Self] = match (row.topology, row.style) {
            (Topology::Quorum, _) => &[Rslock, RslockNodelay, DistributedLock],
            (Topology::Cluster, _) => &[],
            (_, Style::Synchronous) => &[Synchronous],
            (_, Style::Shared) => &[DistributedLock, Distkit],
            (_, Style::Permits) => &[DistributedLock],
            (_, Style::Replay) => &[LockedCall],
            (_, Style::Fair | Style::Each(_) | Style::HoldAtLeast | Style::HoldAtMost) => &[],
            _ => &[Rslock, RslockNodelay, DistributedLock, Distkit, RedissonModel],
        };
        let has_floor =
            row.style == Style::Attribute && (row.keys == Keys::Fresh || row.has_one_queue());
        [Redislock]
            .into_iter()
            .chain(peers.iter().copied())
            .chain(has_floor.then_some(Floor))
            .collect()
    }

    pub fn get_name(self) -> &'static str {
        match self {
            Self::Redislock => "redislock",
            Self::Rslock => "rslock",
            Self::RslockNodelay => "rslock, no delay",
            Self::DistributedLock => "distributed-lock-redis",
            Self::Distkit => "distkit",
            Self::RedissonModel => "Redisson model",
            Self::Synchronous => "synchronous script",
            Self::Floor => "floor",
            Self::LockedCall => "a locked call",
        }
    }

    pub async fn connect(self, row: &Row, deployment: &Servers) -> Arc<dyn Lock> {
        let (servers, url) = (&deployment.primary_urls, &deployment.primary_urls[0]);
        match self {
            Self::Redislock => Arc::new(redislock::Redislock::new(&deployment.url, true)),
            Self::LockedCall => Arc::new(redislock::Redislock::new(&deployment.url, false)),
            Self::Rslock => Arc::new(peers::Rslock::new(servers, false)),
            Self::RslockNodelay => Arc::new(peers::Rslock::new(servers, true)),
            Self::DistributedLock => Arc::new(peers::DistributedLockRedis::new(servers).await),
            Self::Distkit => Arc::new(peers::Distkit::new(url).await),
            Self::RedissonModel => Arc::new(redisson::Model::new(url).await),
            Self::Floor if row.has_one_queue() => Arc::new(queue_floor::QueueFloor::new(url).await),
            Self::Floor | Self::Synchronous => Arc::new(bare::Floor::new(deployment).await),
        }
    }

    pub fn connect_threads(self, url: &str, threads: usize) -> Vec<Box<dyn BlockingLock + Send>> {
        let client = redislock_tests::client(url);
        let connect = |_| match self {
            Self::Redislock => Box::new(client.clone()) as _,
            _ => Box::new(bare::Synchronous::new(url)) as _,
        };
        (0..threads).map(connect).collect()
    }
}

fn redis_client(url: &str, nodelay: bool) -> Client {
    let tcp = TcpSettings::default().set_nodelay(nodelay);
    Client::open(url.into_connection_info().unwrap().set_tcp_settings(tcp)).unwrap()
}
