//! The jobs built on a lock: `once`, `every`, `singleton`, retained guards, and the test client.

mod every;
mod guards;
mod metrics;
mod once;
mod once_processes;
mod singleton;
mod test_clock;

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use redislock_core::LockClient;
use redislock_tests::{Server, client};

const DAY: Duration = Duration::from_secs(86_400);

/// The time since the Unix epoch, which all processes and servers of a test share.
fn get_unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap()
}

/// Runs `scenario` with two clients of a `memory://` store, and then with two of a server.
async fn run_on_both_backends(scenario: impl AsyncFn(&LockClient, &LockClient)) {
    let server = Server::start();
    for url in [format!("memory://{}", fastrand::u64(..)), server.url()] {
        println!("on {url}");
        scenario(&client(&url), &client(&url)).await;
    }
}

/// The log of this process, which must run a single test.
#[derive(Clone, Default)]
struct CapturedLog(Arc<Mutex<Vec<u8>>>);

impl CapturedLog {
    fn install() -> Self {
        let log = Self::default();
        let writer = log.clone();
        tracing_subscriber::fmt().with_writer(move || writer.clone()).init();
        log
    }

    async fn wait_for_text(&self, text: &str) {
        let has_text = async || String::from_utf8_lossy(&self.0.lock().unwrap()).contains(text);
        redislock_tests::wait_until(&format!("the log has {text:?}"), has_text).await;
    }
}

impl std::io::Write for CapturedLog {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
