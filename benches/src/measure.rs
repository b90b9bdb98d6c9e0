//! Runs each contender's trials of one row.

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use redislock_tests::ms;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Notify;

use crate::contenders::{Body, Call, ConcurrencyTracker, Contender, Lock};
use crate::rows::{Keys, Row, Style};
use crate::servers::Servers;

#[derive(Clone, Copy)]
pub struct Figures {
    pub calls_per_second: f64,
    pub p99_seconds: f64,
    pub has_overlap: bool,
}

pub struct Comparison {
    pub row: Row,
    /// redislock comes first.
    pub figures: Vec<(Contender, Figures)>,
}

impl Comparison {
    pub fn get_own_figures(&self) -> Figures {
        self.figures[0].1
    }

    /// The peers that kept exclusion.
    pub fn iter_peers(&self) -> impl Iterator<Item = &(Contender, Figures)> {
        let others = self.figures[1..].iter();
        others.filter(|(contender, figures)| *contender != Contender::Floor && !figures.has_overlap)
    }

    pub fn find_fastest_peer(&self) -> Option<&(Contender, Figures)> {
        self.iter_peers().max_by(|a, b| a.1.calls_per_second.total_cmp(&b.1.calls_per_second))
    }
}

pub fn compute_median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// tokio's default runtime, as `#[tokio::main]` builds it.
pub fn create_runtime() -> Runtime {
    Runtime::new().unwrap()
}

pub fn compare_contenders(
    row: Row,
    contenders: Vec<Contender>,
    round_count: usize,
    duration: Duration,
) -> Comparison {
    let servers = Servers::start(row.topology, row.is_remote);
    let mut trials = vec![Vec::new(); contenders.len()];
    for round in 0..round_count {
        for index in (0..contenders.len()).map(|index| (index + round) % contenders.len()) {
            let contender = contenders[index];
            let figures = match row.style {
                Style::Synchronous => run_on_threads(row, duration, contender, &servers.url),
                _ if row.is_single_threaded => {
                    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
                    runtime.block_on(run_on_tasks(row, duration, contender, &servers))
                }
                _ => create_runtime().block_on(run_on_tasks(row, duration, contender, &servers)),
            };
            assert!(!figures.has_overlap || contender != Contender::Redislock, "bodies overlapped");
            trials[index].push(figures);
        }
    }
    let medians = trials.iter().map(|trials| Figures {
        calls_per_second: compute_median(trials.iter().map(|it| it.calls_per_second)),
        p99_seconds: compute_median(trials.iter().map(|it| it.p99_seconds)),
        has_overlap: trials.iter().any(|it| it.has_overlap),
    });
    Comparison { row, figures: contenders.into_iter().zip(medians).collect() }
}

async fn run_on_tasks(
    row: Row,
    duration: Duration,
    contender: Contender,
    servers: &Servers,
) -> Figures {
    let mut locks = Vec::new();
    for index in 0..row.client_count {
        let lock = contender.connect(&row, servers).await;
        // One call each, so that clients that connect lazily do so before the trial.
        let key = format!("connect-{}-{index}", Trial::allocate_serial());
        let (deadline, body) = (Instant::now() + ms(2000), Body::Empty);
        lock.run_call(&Call { row: &row, key: &key, reads: false, waits: true, deadline, body })
            .await;
        locks.push(lock);
    }
    let (trial, mut callers) = (Arc::new(Trial::new(row, duration)), Vec::new());
    for lock in &locks {
        if row.keys == Keys::Held {
            let is_held = Arc::new(Notify::new());
            tokio::spawn(trial.clone().hold_key(lock.clone(), is_held.clone()));
            is_held.notified().await;
        }
        for _ in 0..row.caller_count {
            callers.push(tokio::spawn(trial.clone().make_calls(lock.clone(), callers.len())));
        }
    }
    trial.summarize_results(&try_join_all(callers).await.unwrap())
}

fn run_on_threads(row: Row, duration: Duration, contender: Contender, url: &str) -> Figures {
    let locks = contender.connect_threads(url, row.caller_count);
    let trial = &Trial::new(row, duration);
    let results: Vec<_> = thread::scope(|scope| {
        let threads = locks.into_iter().enumerate().map(|(caller, mut lock)| {
            scope.spawn(move || {
                let (mut key, mut result) = (String::new(), CallerResult::default());
                (0..).find(|call_index| {
                    trial.write_key(&mut key, caller, *call_index);
                    let called_at = Instant::now();
                    lock.run_call(&key);
                    !trial.record_call(&mut result, called_at)
                });
                result
            })
        });
        threads.collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    trial.summarize_results(&results)
}

#[derive(Default)]
struct CallerResult {
    finished_count: u32,
    /// Includes the call that was still waiting at the end, so that starvation shows.
    latencies: Vec<Duration>,
}

/// One contender's timed run of one row.
struct Trial {
    row: Row,
    /// Keeps its keys apart from those of other trials.
    serial: u64,
    start: Instant,
    end: Instant,
    trackers: Vec<ConcurrencyTracker>,
}

impl Trial {
    fn new(row: Row, duration: Duration) -> Self {
        // Each client needs time for its first contended call.
        let start = Instant::now() + ms(150 + row.client_count as u64 / 2);
        let key_count = if let Keys::Hot(count) = row.keys { count } else { 0 };
        let trackers = (0..key_count).map(|_| ConcurrencyTracker::default()).collect();
        Self { row, serial: Self::allocate_serial(), start, end: start + duration, trackers }
    }

    fn allocate_serial() -> u64 {
        static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);
        NEXT_SERIAL.fetch_add(1, Ordering::Relaxed)
    }

    /// Writes the key of a caller's call, and returns the key's index.
    fn write_key(&self, key: &mut String, caller: usize, call_index: usize) -> usize {
        let index = match self.row.keys {
            Keys::Fresh if self.row.style == Style::Replay => caller,
            Keys::Fresh => call_index * self.row.caller_count + caller,
            Keys::Hot(_) => (call_index + caller) % self.trackers.len(),
            Keys::Held => 0,
        };
        key.clear();
        write!(key, "t{}-{index}", self.serial).unwrap();
        key.push_str(&"x".repeat(self.row.key_padding));
        index
    }

    /// Returns whether the trial continues.
    fn record_call(&self, result: &mut CallerResult, called_at: Instant) -> bool {
        let now = Instant::now();
        if now > self.start {
            result.latencies.push(now - called_at);
            result.finished_count += u32::from(now < self.end);
        }
        now < self.end
    }

    async fn hold_key(self: Arc<Self>, lock: Arc<dyn Lock>, is_held: Arc<Notify>) {
        let (row, mut key, body) = (&self.row, String::new(), Body::Hold(&is_held));
        self.write_key(&mut key, 0, 0);
        let deadline = self.end;
        lock.run_call(&Call { row, key: &key, reads: false, waits: true, deadline, body }).await;
    }

    async fn make_calls(self: Arc<Self>, lock: Arc<dyn Lock>, caller: usize) -> CallerResult {
        let (row, mut key, mut result) = (&self.row, String::new(), CallerResult::default());
        let deadline = self.end + ms(2000);
        for call_index in 0.. {
            let key_index = self.write_key(&mut key, caller, call_index);
            let writes = row.keys != Keys::Fresh && (call_index + caller).is_multiple_of(10);
            let (reads, waits) = (row.style == Style::Shared && !writes, row.keys != Keys::Held);
            let body = self.trackers.get(key_index).map_or(Body::Empty, Body::Work);
            let (call, called_at) =
                (Call { row, key: &key, reads, waits, deadline, body }, Instant::now());
            let has_run = match row.client_count {
                // A crowd of polling clients could take minutes to drain.
                100.. => {
                    tokio::time::timeout_at(deadline.into(), lock.run_call(&call)).await == Ok(true)
                }
                _ => lock.run_call(&call).await,
            };
            assert!(has_run == waits || Instant::now() >= deadline);
            if !self.record_call(&mut result, called_at) {
                break;
            }
        }
        result
    }

    fn summarize_results(&self, results: &[CallerResult]) -> Figures {
        let finished_count: f64 = results.iter().map(|it| f64::from(it.finished_count)).sum();
        let mut latencies: Vec<_> = results.iter().flat_map(|result| &result.latencies).collect();
        let rank = latencies.len() * 99 / 100;
        Figures {
            calls_per_second: finished_count / (self.end - self.start).as_secs_f64(),
            p99_seconds: latencies.select_nth_unstable(rank).1.as_secs_f64(),
            has_overlap: self.trackers.iter().any(|it| it.has_overlap.load(Ordering::SeqCst)),
        }
    }
}
