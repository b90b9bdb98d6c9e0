//! Faults that affect a whole process. Each test runs again in a child, with `interpose.c` preloaded.

use std::process::Command;
use std::{env, fs, thread};

use redislock_tests::*;
use tempfile::TempDir;

use crate::connecting::SelfSignedServer;

/// In the parent, runs the current test in a child and returns true once it has passed.
fn delegate_to_child() -> bool {
    if env::var_os("REDISLOCK_TEST_PRELOADED").is_some() {
        return false;
    }
    let directory = TempDir::new().unwrap();
    let [source, library] = ["interpose.c", "interpose.so"].map(|name| directory.path().join(name));
    fs::write(&source, include_str!("interpose.c")).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-o"]).args([&library, &source]).arg("-ldl");
    assert!(compiler.status().unwrap().success());
    let output = Command::new("sh")
        .args(["-c", r#"ulimit -Sn 256 && exec "$0" --exact "$1""#])
        .arg(env::current_exe().unwrap())
        .arg(thread::current().name().unwrap())
        .env("REDISLOCK_TEST_PRELOADED", "1")
        .env("LD_PRELOAD", &library)
        .current_dir(&directory)
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains(" 1 passed"), "{report}");
    true
}

#[tokio::test]
async fn a_holder_detects_within_two_seconds_that_a_clock_step_ended_its_lease() {
    if delegate_to_child() {
        return;
    }
    let server = Server::start();
    let client = server.client();
    let guard = client.lock("k").await.unwrap();
    let longer = client.lock("longer").live_time(ms(150_000)).await.unwrap();
    // Waits for the check of every lock that follows the subscription.
    wait_for_subscribers(&server, 1).await;
    tokio::time::sleep(ms(200)).await;

    fs::write(server.file("clock_step"), "120").unwrap();
    tokio::time::timeout(ms(2000), guard.lost()).await.unwrap();
    wait_until("the longer lease is renewed", async || {
        server.query::<i64>("PTTL REDIS_LOCK_longer") > 100_000
    })
    .await;
    longer.unlock().await.unwrap();
}

#[tokio::test]
async fn a_replica_whose_clock_is_ahead_is_reported_and_its_holder_detects_the_loss_at_the_failover()
 {
    if delegate_to_child() {
        return;
    }
    let pair = Pair::start();
    let client = client(&pair.address.url());
    assert_eq!(client.check().await.unwrap().warnings, [""; 0]);
    fs::write(pair.replica.file("clock_step"), "20").unwrap();
    let warnings = client.check().await.unwrap().warnings.join("\n");
    assert!(warnings.contains(&format!("clock of the replica 127.0.0.1:{}", pair.replica.port)));

    let guard = client.lock("k").live_time(ms(18_000)).await.unwrap();
    // Redis 6.2 replicates a TTL as a duration, which only a later step shortens.
    fs::write(pair.replica.file("clock_step"), "40").unwrap();
    pair.fail_over();
    tokio::time::timeout(ms(2000), guard.lost()).await.unwrap();
}

#[tokio::test]
async fn slow_dns_has_one_lookup_in_flight_and_costs_no_renewal() {
    if delegate_to_child() {
        return;
    }
    let server = Server::start();
    let client = client(&format!("redis://redis.test:{}", server.port));
    let guard = client.lock("k").live_time(ms(3000)).await.unwrap();
    fs::write("lookup_delay", "30").unwrap();
    fs::write("lookups", "").unwrap();
    for _ in 0..4 {
        server.run("CLIENT KILL TYPE normal");
        tokio::time::sleep(ms(1000)).await;
    }
    guard.unlock().await.unwrap();
    assert_eq!(fs::read_to_string("lookups").unwrap(), ".");
}

#[tokio::test]
async fn exhausted_file_descriptors_delay_a_call_that_reads_files() {
    if delegate_to_child() {
        return;
    }
    let (server, tls) = (Server::with("requirepass pw"), SelfSignedServer::start(4000));
    fs::write("password", "pw").unwrap();
    let clients = [
        create_client_with(&server.url(), |config| config.password_file = Some("password".into())),
        tls.create_trusting_client(None),
    ];
    let files = Vec::from_iter(std::iter::from_fn(|| fs::File::open("password").ok()));
    let calls =
        clients.each_ref().map(|it| tokio::spawn(it.lock("k").wait(SHORT_TIMEOUT).acquire()));
    tokio::time::sleep(ms(500)).await;
    drop(files);
    for call in calls {
        drop(call.await.unwrap().unwrap());
    }
}

#[tokio::test]
async fn tls_installs_no_process_wide_crypto_provider() {
    if delegate_to_child() {
        return;
    }
    let tls = SelfSignedServer::start(4000);
    drop(tls.create_trusting_client(None).lock("k").await.unwrap());
    assert!(rustls::crypto::CryptoProvider::get_default().is_none());
}
