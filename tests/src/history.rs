//! The event log of a worker process: each body's execution interval and token.
//!
//! The aliases are the names that the worker of version 0.1 logs.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::workload::Kind;

/// Microseconds on the machine's monotonic clock, which all its processes share.
pub type Timestamp = u64;

pub const SECOND: Timestamp = 1_000_000;

pub fn convert_to_micros(duration: Duration) -> Timestamp {
    duration.as_micros().try_into().unwrap()
}

pub fn now() -> Timestamp {
    convert_to_micros(clock_gettime(ClockId::CLOCK_MONOTONIC).unwrap().into())
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BodyRecord {
    pub pid: u32,
    pub kind: Kind,
    pub keys: Vec<String>,
    pub token: u64,
    #[serde(alias = "asked")]
    pub requested_at: Timestamp,
    #[serde(alias = "entered")]
    pub started_at: Timestamp,
    /// How long before `started_at` the poll that started the body began.
    #[serde(default)]
    pub start_delay: Timestamp,
    /// When the latest poll that reached the body began. That precedes the library's check of the
    /// lease, so no pause of the process moves it past the lease.
    #[serde(alias = "last_step")]
    pub last_step_at: Timestamp,
    pub ended: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Event {
    #[serde(alias = "Entered")]
    Started(u64, BodyRecord),
    /// The progress of a long body, in case its worker is killed.
    Stepped(u64, Timestamp),
    #[serde(alias = "Left")]
    Ended(u64, Timestamp),
    /// A `once` call with this key returned a value, which is the token of the body that ran.
    Returned(String, u64),
    /// A `once` call returned `LockError::Unfinished`.
    Unfinished,
    /// The HTTP status of a call's error.
    Failed(u16),
    /// A call evaluated its `on_busy` expression.
    Skipped,
}

/// Appends `event` unbuffered, so that a killed worker loses no event.
pub fn append_event(mut file: &File, event: &Event) {
    let mut line = serde_json::to_vec(event).unwrap();
    line.push(b'\n');
    file.write_all(&line).unwrap();
}

#[derive(Default)]
pub struct History {
    pub bodies: Vec<BodyRecord>,
    pub failures: Vec<u16>,
    pub skipped_count: usize,
    pub once_values: Vec<(String, u64)>,
    pub unfinished_count: usize,
}

impl History {
    /// Adds the events at `path`.
    pub fn read_file(&mut self, path: &Path) {
        let mut bodies = HashMap::new();
        for line in BufReader::new(File::open(path).unwrap()).lines() {
            // The last line may be truncated.
            let Ok(event) = serde_json::from_str(&line.unwrap()) else { break };
            match event {
                Event::Started(id, body) => drop(bodies.insert(id, body)),
                Event::Stepped(id, step_at) | Event::Ended(id, step_at) => {
                    let body: &mut BodyRecord = bodies.get_mut(&id).unwrap();
                    (body.last_step_at, body.ended) = (step_at, matches!(event, Event::Ended(..)));
                }
                Event::Returned(key, token) => self.once_values.push((key, token)),
                Event::Failed(status) => self.failures.push(status),
                Event::Unfinished => self.unfinished_count += 1,
                Event::Skipped => self.skipped_count += 1,
            }
        }
        self.bodies.extend(bodies.into_values());
    }
}
