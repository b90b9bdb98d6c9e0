//! Worker processes, and their configuration.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::path::PathBuf;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};
use tempfile::{NamedTempFile, TempPath};

use crate::history::{Event, History};
use crate::ms;

pub const PERMITS: u32 = 5;
pub const HOLD_AT_MOST: Duration = ms(300);
/// The period of `Kind::Periodic`.
pub const PERIOD: Duration = ms(500);
pub const DEFAULT_LIVE_TIME: Duration = Duration::from_secs(90);

/// Which locked function a task calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Exclusive,
    /// The keys of `Exclusive`, from a synchronous function.
    Blocking,
    /// Two of the keys of `Exclusive`.
    Transfer,
    Read,
    Write,
    Permit,
    Fair,
    /// `hold_at_least`, without waiting.
    Job,
    /// `hold_at_most`.
    Bounded,
    /// Exclusive with `long_live_time`. Its keys change every few seconds, since a killed holder
    /// blocks one for the whole lease.
    LongLease,
    /// `once`, on a new key or a recent one.
    Once,
    /// `every`.
    Periodic,
}

impl Kind {
    pub fn is_exclusive(self) -> bool {
        !matches!(self, Self::Read | Self::Permit)
    }
}

/// How a body updates the ledger, which is a separate Redis server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LedgerMode {
    Off,
    /// A read-modify-write that only the lock protects.
    Unfenced,
    /// A read-modify-write that the ledger rejects if it has seen a greater token.
    Fenced,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Load {
    pub kind: Kind,
    pub task_count: usize,
    /// Calls per task, unless the worker is stopped first.
    pub call_count: u64,
    pub key_count: u64,
    pub body_duration: Duration,
    pub pause: Duration,
    pub ledger_mode: LedgerMode,
}

impl Load {
    /// One task that calls with one key until the worker is stopped.
    pub fn new(kind: Kind) -> Self {
        Self {
            kind,
            task_count: 1,
            call_count: u64::MAX,
            key_count: 1,
            body_duration: Duration::ZERO,
            pause: Duration::ZERO,
            ledger_mode: LedgerMode::Off,
        }
    }

    /// One call whose body ends when the worker is stopped.
    pub fn hold_until_stopped(kind: Kind) -> Self {
        Self { call_count: 1, body_duration: Duration::from_secs(3600), ..Self::new(kind) }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkerConfig {
    pub url: String,
    pub ledger: Option<String>,
    pub live_time: Duration,
    pub long_live_time: Duration,
    pub timeout: Duration,
    pub hold_at_least: Duration,
    pub seed: u64,
    pub loads: Vec<Load>,
}

impl WorkerConfig {
    pub fn new(url: String, loads: impl Into<Vec<Load>>) -> Self {
        Self {
            url,
            ledger: None,
            live_time: DEFAULT_LIVE_TIME,
            long_live_time: DEFAULT_LIVE_TIME,
            timeout: Duration::from_secs(60),
            hold_at_least: ms(50),
            seed: 0,
            loads: loads.into(),
        }
    }
}

/// A worker process. It exits when its stdin closes, and is killed on drop.
pub struct Worker {
    process: Child,
    stdin: Option<ChildStdin>,
    history_path: TempPath,
    is_killed: bool,
}

impl Worker {
    pub fn start(program: impl Into<PathBuf>, config: &WorkerConfig) -> Self {
        Self::start_with_argument(program, config, &serde_json::to_string(config).unwrap())
    }

    /// `argument` is `config` in the JSON form that `program` reads.
    pub fn start_with_argument(
        program: impl Into<PathBuf>,
        config: &WorkerConfig,
        argument: &str,
    ) -> Self {
        let history_path = NamedTempFile::new().unwrap().into_temp_path();
        let mut command = Command::new(program.into());
        command.arg(argument).arg(&history_path).stdin(Stdio::piped());
        command.env("REDIS_LOCK_URL", &config.url);
        command.env("REDIS_LOCK_LIVE_TIME", format!("{}ms", config.live_time.as_millis()));
        command.env("REDIS_LOCK_TIMEOUT", config.timeout.as_millis().to_string());
        let mut process = command.spawn().expect("the worker program exists");
        Self { stdin: process.stdin.take(), process, history_path, is_killed: false }
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn send_signal(&self, signal: Signal) {
        crate::signal(&self.process, signal);
    }

    /// Returns as soon as the worker starts a body of `kind`, or after `timeout`.
    pub fn wait_for_body_start(&self, kind: Kind, timeout: Duration) {
        let mut events = BufReader::new(File::open(&self.history_path).unwrap());
        events.seek(SeekFrom::End(0)).unwrap();
        let deadline = Instant::now() + timeout;
        while Instant::now() < deadline {
            let mut line = String::new();
            events.read_line(&mut line).unwrap();
            match serde_json::from_str(&line) {
                Ok(Event::Started(_, body)) if body.kind == kind => return,
                Ok(_) => {}
                Err(_) => sleep(ms(1)),
            }
        }
    }

    pub fn kill(&mut self) {
        self.is_killed = true;
        let _ = self.process.kill();
        let _ = self.process.wait();
    }

    /// Requests that the worker end its running bodies and make no more calls.
    pub fn stop(&mut self) {
        self.stdin = None;
    }

    /// Waits for the process to exit.
    pub fn join(&mut self) {
        let status = self.process.wait().unwrap();
        assert!(status.success() || self.is_killed, "a worker failed: {status}");
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Merges the events that `workers` have logged so far.
pub fn read_history<'a>(workers: impl IntoIterator<Item = &'a Worker>) -> History {
    let mut history = History::default();
    workers.into_iter().for_each(|worker| history.read_file(&worker.history_path));
    history.bodies.sort_by_key(|body| body.started_at);
    history
}
