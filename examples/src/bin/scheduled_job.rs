//! Every replica's timer fires the job, and one replica runs it in each period. It needs no async
//! runtime.

use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use redislock_core::redis_lock;

/// Stands for an hour.
const PERIOD: Duration = Duration::from_millis(600);
const PERIOD_COUNT: u32 = 10;
/// With several attempts in each period, timer jitter cannot skip one.
const ATTEMPTS_PER_PERIOD: u32 = 6;

/// Only a busy lock is skipped: if Redis is unavailable, the call returns an error.
#[redis_lock("report", global, every = PERIOD, on_busy = Ok(()))]
fn send_report() -> Result<()> {
    println!("report sent at {}", SystemTime::UNIX_EPOCH.elapsed()?.as_millis());
    Ok(())
}

fn main() -> Result<()> {
    for _ in 0..PERIOD_COUNT * ATTEMPTS_PER_PERIOD {
        send_report()?;
        thread::sleep(PERIOD / ATTEMPTS_PER_PERIOD);
    }
    Ok(())
}
