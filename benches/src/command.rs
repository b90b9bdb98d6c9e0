//! The `redislock` command, from its start to its exit.

use std::env;
use std::future::pending;
use std::process::{Command, Stdio};
use std::time::Instant;

use redislock_tests::{Server, wait_for_subscribers, wait_until};

use crate::measure::{compute_median, create_runtime};

fn redislock(server: &Server, arguments: &[&str]) -> Command {
    let mut command = Command::new(env::var("REDISLOCK_COMMAND").expect("scripts/bench sets it"));
    command.args(arguments).env("REDIS_LOCK_URL", server.url()).stdout(Stdio::null());
    command
}

fn millis_to_run(command: &mut Command) -> f64 {
    let started = Instant::now();
    assert!(command.status().unwrap().success());
    started.elapsed().as_secs_f64() * 1e3
}

/// From the start of `unlock` until the holder's call has returned.
async fn millis_to_cancel(server: &Server) -> f64 {
    let body = tokio::spawn(server.client().lock("k").run(pending::<()>()));
    wait_until("it is held", async || !server.list_lock_keys().is_empty()).await;
    wait_for_subscribers(server, 1).await;
    let (started, mut unlock) =
        (Instant::now(), redislock(server, &["unlock", "k"]).spawn().unwrap());
    assert!(body.await.unwrap().is_err());
    let cancelled = started.elapsed();
    assert!(unlock.wait().unwrap().success());
    cancelled.as_secs_f64() * 1e3
}

pub fn print_table() {
    let (server, runtime) = (Server::start(), create_runtime());
    println!("| | ms |\n|---|--:|");
    let mut run = redislock(&server, &["run", "k", "--", "true"]);
    let added = (0..21).map(|_| millis_to_run(&mut run) - millis_to_run(&mut Command::new("true")));
    println!("| what `run` adds to a command | {:.1} |", compute_median(added));
    let slowest = (0..21).map(|_| runtime.block_on(millis_to_cancel(&server))).fold(0.0, f64::max);
    println!("| `unlock` until the body is cancelled, the slowest of 21 | {slowest:.1} |");

    let (client, mut guards) = (server.client(), Vec::new());
    for count in [10, 100_000] {
        let take = |n| client.lock(format!("order_{n}")).acquire_blocking().unwrap();
        guards.extend((guards.len()..count).map(take));
        // Logging quicker commands too would itself keep Redis busy.
        server.run("CONFIG SET slowlog-log-slower-than 100");
        server.run("CONFIG SET slowlog-max-len 1000000");
        server.run("SLOWLOG RESET");
        let millis = millis_to_run(&mut redislock(&server, &["list"]));
        let log: Vec<Vec<redis::Value>> = server.query("SLOWLOG GET 1000000");
        let micros = |entry: &Vec<_>| redis::from_redis_value_ref::<u64>(&entry[2]).unwrap();
        let longest = log.iter().map(micros).max().unwrap_or(100) as f64 / 1e3;
        println!("| `list` of {count} locks | {millis:.0} |");
        println!("| the longest that it kept Redis busy at a time | {longest:.1} |");
    }
}
