//! Waiting for a condition.

use std::thread;
use std::time::{Duration, Instant};

use crate::ms;

/// Longer than any wait that a test expects, and shorter than the default lease.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(30);

pub fn wait_until_blocking(description: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < WAIT_TIMEOUT, "timed out waiting until {description}");
        thread::sleep(ms(5));
    }
}

pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !condition().await {
        assert!(started.elapsed() < WAIT_TIMEOUT, "timed out waiting until {description}");
        tokio::time::sleep(ms(2)).await;
    }
}
