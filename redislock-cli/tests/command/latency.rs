//! `run` over a slow link, where an acquire is resent and can arrive after the release.

use nix::sys::signal::Signal;
use redislock_tests::{Flow, Proxy, Server, ms, signal, wait_until_blocking};

use crate::{Job, create_command};

/// Asserts that no key remains once the proxy has delivered all data and closed its connections.
#[track_caller]
fn assert_no_key_remains(server: &Server) {
    wait_until_blocking("all connections close", || server.info("connected_clients") == "1");
    assert_eq!(server.list_lock_keys(), [""; 0]);
}

#[test]
fn a_run_over_a_slow_link_leaves_no_key() {
    let server = Server::start();
    let round_trips = [600, 650, 700, 750, 850, 900];
    let proxies = round_trips.map(|_| Proxy::to(server.port));
    let mut jobs = Vec::new();
    for (proxy, round_trip) in proxies.iter().zip(round_trips) {
        proxy.set_round_trip(ms(round_trip));
        // Without a wait, connecting and acquiring can exceed `command_timeout`, which exits 69.
        for (timeout, expected_codes) in [("0", &[0, 69][..]), ("20s", &[0])] {
            let (name, url) = (format!("job_{round_trip}_{timeout}"), proxy.url());
            let arguments = ["--url", &url, "run", &name, "--timeout", timeout, "--", "true"];
            let job = Job::spawn_without_reading(create_command(&server, &arguments));
            jobs.push((job, name, expected_codes));
        }
    }
    for (mut job, name, expected_codes) in jobs {
        let code = job.wait_for_code().unwrap();
        assert!(expected_codes.contains(&code), "{name} exited with {code}");
    }
    assert_no_key_remains(&server);
}

/// Delays the first acquire until its resend has been granted and `end_command` has caused the
/// release.
async fn assert_late_acquire_leaves_no_key(end_command: fn(&mut Job)) {
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    let first_acquire = proxy.hold(Flow::ToServer, Proxy::ACQUIRE);
    let mut job = Job::start(
        &server,
        &["k", "--timeout", "20s", "--url", &proxy.url()],
        "echo started; read line",
    );
    assert_eq!(job.first_line, "started");
    end_command(&mut job);
    wait_until_blocking("the lock is released", || server.list_lock_keys().is_empty());
    first_acquire.release().await;
    job.wait_for_status();
    assert_no_key_remains(&server);
}

#[tokio::test]
async fn an_acquire_that_arrives_after_the_release_leaves_no_key() {
    assert_late_acquire_leaves_no_key(|job| drop(job.process.stdin.take())).await;
}

#[tokio::test]
async fn a_late_acquire_leaves_no_key_if_a_signal_ends_the_run() {
    assert_late_acquire_leaves_no_key(|job| signal(&job.process, Signal::SIGTERM)).await;
}
