//! Through an outage under load, memory and logs are bounded, and calls recover promptly.
//!
//! `REDISLOCK_OUTAGE=30:10000 cargo test --release --test client outages -- --test-threads 1
//! --nocapture` runs each outage for 30 s at 10,000 calls a second, and prints its figures.

use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use futures_util::future::try_join_all;
use redislock_core::{LockClient, testing};
use redislock_tests::*;
use tempfile::NamedTempFile;

fn capture_log() -> impl Fn() -> String {
    let file = NamedTempFile::new().unwrap();
    tracing_subscriber::fmt().with_writer(Mutex::new(file.reopen().unwrap())).init();
    move || fs::read_to_string(&file).unwrap()
}

/// Spawns calls on distinct keys at `rate`, and returns the peak size of the client's tables.
async fn generate_load(client: &LockClient, rate: f64, duration: Duration) -> usize {
    let (started_at, mut call_count, mut peak_footprint) = (Instant::now(), 0_u32, 0);
    while started_at.elapsed() < duration {
        while f64::from(call_count) < started_at.elapsed().as_secs_f64() * rate {
            tokio::spawn(client.lock(fastrand::u64(..).to_string()).run(async {}));
            call_count += 1;
        }
        peak_footprint = peak_footprint.max(testing::footprint(client));
        tokio::time::sleep(ms(1)).await;
    }
    peak_footprint
}

fn run_outage(server_config: &str, begin: impl FnOnce(&Server), end: impl FnOnce(&Server)) {
    isolate_in_child(|| {
        let size = env::var("REDISLOCK_OUTAGE").unwrap_or("8:300".into());
        let (seconds, rate) = size.split_once(':').unwrap();
        let (seconds, rate): (u32, f64) = (seconds.parse().unwrap(), rate.parse().unwrap());
        let (server, read_log) = (Server::with(server_config), capture_log());
        if server_config.contains("cluster") {
            assign_all_slots(&server);
        }
        let client = client(&format!("redis://app:secret@127.0.0.1:{}", server.port));
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let _held = client.lock("held").wait(SHORT_TIMEOUT).await.unwrap();
            generate_load(&client, rate, ms(300)).await;
            begin(&server);
            let peak_footprint = generate_load(&client, rate, ms(1000) * seconds).await;
            let line_count = read_log().lines().count();
            end(&server);
            let recover = wait_until("a call succeeds", async || client.lock("k").await.is_ok());
            let (((), recovery), _) =
                tokio::join!(measure_duration(recover), generate_load(&client, rate, ms(1000)));
            let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
            let peak_memory = status.lines().find(|line| line.starts_with("VmHWM"));
            println!("{peak_footprint} entries, {peak_memory:?}, {line_count} lines, {recovery:?}");
            // A call has six entries while it waits, which it does for under 2 s.
            assert!((peak_footprint as f64) < rate * 6.0 * 3.0, "{peak_footprint} entries");
            assert!((1..=5 * seconds as usize).contains(&line_count), "{line_count} lines");
            assert!(recovery < ms(2000), "{recovery:?}");
        });
    });
}

const USER: &str = "user app on >secret ~* &* +@all";

fn assign_all_slots(server: &Server) {
    let slots: Vec<_> = (0..16384).map(|slot| slot.to_string()).collect();
    server.run(&format!("CLUSTER ADDSLOTS {}", slots.join(" ")));
    wait_until_cluster_is_up(server);
}

fn wait_until_cluster_is_up(server: &Server) {
    let is_up = || server.query::<String>("CLUSTER INFO").contains("cluster_state:ok");
    wait_until_blocking("the cluster is up", is_up);
}

#[test]
fn a_dead_server() {
    // A client that sees a restart waits 2 s for holders to restore their locks, so the server
    // returns with the same process: only its port is closed.
    let close_port = |server: &Server| {
        server.run("CONFIG SET port 0");
        server.run("CLIENT KILL USER app");
    };
    run_outage(USER, close_port, |server| server.run(&format!("CONFIG SET port {}", server.port)));
}

#[test]
fn a_frozen_server() {
    run_outage(USER, Server::freeze, Server::resume);
}

#[test]
fn a_cluster_that_is_down() {
    let restore_slot = |server: &Server| {
        server.run("CLUSTER ADDSLOTS 0");
        wait_until_cluster_is_up(server);
    };
    let server_config = format!("{USER}\ncluster-enabled yes");
    run_outage(&server_config, |server| server.run("CLUSTER DELSLOTS 0"), restore_slot);
}

#[test]
fn a_server_that_runs_a_long_script() {
    let start_script = |server: &Server| {
        let redis = redis::Client::open(server.url()).unwrap();
        let mut connection = redis.get_connection().unwrap();
        thread::spawn(move || {
            redis::cmd("EVAL").arg("while true do end").arg(0).exec(&mut connection)
        });
    };
    run_outage(&format!("{USER}\nlua-time-limit 100"), start_script, |it| it.run("SCRIPT KILL"));
}

#[test]
fn a_revoked_permission() {
    let set_permissions =
        |rule| move |server: &Server| server.run(&format!("ACL SETUSER app {rule}"));
    run_outage(USER, set_permissions("-@scripting"), set_permissions("+@all"));
}

#[test]
fn a_server_that_is_out_of_memory() {
    let set_limit =
        |bytes| move |server: &Server| server.run(&format!("CONFIG SET maxmemory {bytes}"));
    run_outage(USER, set_limit(1), set_limit(0));
}

#[test]
fn diagnostics_are_rate_limited_and_name_their_subject() {
    isolate_in_child(|| {
        let (server, read_log) = (Server::start(), capture_log());
        let wait_for_line = |parts: [&str; 2]| {
            let has_line =
                || read_log().lines().any(|line| parts.iter().all(|it| line.contains(it)));
            wait_until_blocking(parts[0], has_line);
        };
        let (client, other) = (server.client(), server.client());
        let runtime = tokio::runtime::Runtime::new().unwrap();
        runtime.block_on(async {
            let _holder = other.lock("b").await.unwrap();
            assert_busy(client.lock_all(["a", "b"]).blocked().await);
            wait_for_line(["timed out waiting", "REDIS_LOCK_b"]);
            wait_for_line(["timed out waiting", &std::process::id().to_string()]);

            let tracker = ConcurrencyTracker::default();
            tokio::select! {
                _ = client.lock("dropped").run(tracker.track_sleep(WAIT_TIMEOUT)) => unreachable!(),
                () = wait_until("the body runs", async || tracker.get_active_count() == 1) => {}
            }
            wait_for_line(["locked body cancelled", "REDIS_LOCK_dropped"]);

            let lock = |index: u32| client.lock(index.to_string()).live_time(ms(3000)).acquire();
            let guards = try_join_all((0..1000).map(lock)).await.unwrap();
            server.kill();
            guards[999].lost().await;
            wait_for_line(["renewal failed", &server.port.to_string()]);
            assert!(read_log().lines().count() < 20, "{}", read_log());
        });
    });
}
