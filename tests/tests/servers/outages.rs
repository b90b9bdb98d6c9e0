//! Slow links, stalls and refusals cause no extra load.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use futures_lite::future::block_on;
use futures_util::future::join_all;
use redislock_core::testing;
use redislock_tests::*;

#[tokio::test]
async fn a_lock_survives_a_stall_of_a_server_that_accepts_no_further_connection() {
    let server = Server::start();
    let mut admin = redis::Client::open(server.url()).unwrap().get_connection().unwrap();
    let client = server.client();
    let guard = client.lock("k").live_time(ms(6000)).await.unwrap();
    wait_for_subscribers(&server, 1).await;
    redis::cmd("CONFIG").arg(&["SET", "maxclients", "1"]).exec(&mut admin).unwrap();
    // One stall exceeds command_timeout, and together they exceed the lease.
    for stall in [ms(1500), ms(2500), ms(1500)] {
        server.freeze();
        tokio::time::sleep(stall).await;
        server.resume();
        tokio::time::sleep(ms(800)).await;
    }
    guard.unlock().await.unwrap();
}

#[tokio::test]
async fn a_slow_link_causes_no_further_connection_or_script_upload() {
    let server = Server::start();
    let route = Proxy::to(server.port);
    route.set_round_trip(ms(600));
    let client = client(&route.url());
    for _ in 0..2 {
        acquire_with_wait(&client, "k").await.unlock().await.unwrap();
    }
    let (connection_count, upload_count) =
        (route.get_accepted_count(), server.info("cmdstat_eval"));
    for _ in 0..3 {
        acquire_with_wait(&client, "k").await.unlock().await.unwrap();
    }
    assert_eq!(
        (route.get_accepted_count(), server.info("cmdstat_eval")),
        (connection_count, upload_count)
    );
}

#[tokio::test]
async fn the_first_call_over_a_slow_link_needs_no_round_trip_for_the_script() {
    let server = Server::start();
    let route = Proxy::to(server.port);
    route.set_round_trip(ms(600));
    client(&route.url()).lock("k").await.unwrap().unlock().await.unwrap();
}

/// It runs without a runtime, since a direct connection that stalls does leave operations in doubt.
#[test]
fn a_refusal_before_the_script_runs_leaves_nothing_to_release() {
    let server = Server::start();
    let refuse_scripts = |reply: &'static str| {
        let is_refusing = Arc::new(AtomicBool::new(true));
        let shared = is_refusing.clone();
        let proxy = CommandProxy::start(&[server.port], move |command, forward| {
            match shared.load(SeqCst) && command[0].starts_with("EVAL") {
                true => CommandProxy::build_error(reply),
                false => forward(0),
            }
        });
        let (client, code) = (client(&proxy.url()), reply.split(' ').next().unwrap());
        let calls = (0..20).map(|index| client.lock(format!("{code}{index}")).acquire());
        assert!(block_on(join_all(calls)).iter().all(Result::is_err));
        // The release of an acquire in doubt would be retried for the whole lease.
        wait_until_blocking(code, || testing::footprint(&client) == 0);
        is_refusing.store(false, SeqCst);
        drop(block_on(client.lock(code).acquire()).unwrap());
    };
    thread::scope(|scope| {
        for reply in [
            "CLUSTERDOWN The cluster is down",
            "NOPERM no permissions",
            "BUSY Redis is busy running a script",
            "OOM command not allowed",
            "LOADING Redis is loading",
            "READONLY You can't write against a read only replica",
        ] {
            scope.spawn(move || refuse_scripts(reply));
        }
    });
}
