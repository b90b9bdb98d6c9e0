//! Many locks held at once, and many waiters on one key. Reads `/proc`, so it needs Linux.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs};

use futures_util::{StreamExt, stream};
use redislock_core::{Key, LockClient, LockGuard, testing};
use redislock_tests::{Server, ms, wait_until};

use crate::measure::create_runtime;

pub fn print_table() {
    println!("| case | count | µs to enter | µs to leave | bytes each | threads | connections |");
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for case in ["held", "waiting"] {
        for count in ["10000", "100000"] {
            let mut program = Command::new(env::current_exe().unwrap());
            assert!(program.args(["--scale-case", case, count]).status().unwrap().success());
        }
    }
}

fn status(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

pub fn run_case(case: &str, count: usize) {
    let server = Server::start();
    let client = server.client();
    create_runtime().block_on(async {
        client.check().await.unwrap();
        let before = status("VmRSS:");
        let footprint = || {
            let bytes = (status("VmRSS:") - before) * 1024 / count;
            let connections = server.info("connected_clients").parse::<usize>().unwrap() - 1;
            format!("{bytes} | {} | {connections}", status("Threads:"))
        };
        let (title, (enter_time, exit_time, footprint)) = match case {
            "held" => ("held for 30 s on a 3 s lease", hold(&client, count, footprint).await),
            _ => ("tasks waiting for one key", wait(&client, count, footprint).await),
        };
        let each = |duration: Duration| duration.as_secs_f64() * 1e6 / count as f64;
        println!(
            "| {title} | {count} | {:.1} | {:.1} | {footprint} |",
            each(enter_time),
            each(exit_time)
        );
    });
}

type Measurement = (Duration, Duration, String);

async fn hold(client: &LockClient, count: usize, footprint: impl Fn() -> String) -> Measurement {
    let take = async |n| client.lock(Key::new("order").part(n)).live_time(ms(3000)).await.unwrap();
    let (started, mut guards) = (Instant::now(), Vec::with_capacity(count));
    let mut granted = stream::iter(0..count).map(take).buffer_unordered(512);
    while let Some(guard) = granted.next().await {
        guards.push(guard);
    }
    let enter_time = started.elapsed();
    tokio::time::sleep(ms(30_000)).await;
    let (footprint, started) = (footprint(), Instant::now());
    let release = async |guard: LockGuard| guard.unlock().await.expect("it was held throughout");
    stream::iter(guards).for_each_concurrent(512, release).await;
    (enter_time, started.elapsed(), footprint)
}

async fn wait(client: &LockClient, count: usize, footprint: impl Fn() -> String) -> Measurement {
    let (holder, started) = (client.lock("k").await.unwrap(), Instant::now());
    let waiter = |_| tokio::spawn(client.lock("k").wait(Duration::MAX).run(async {}));
    let waiters: Vec<_> = (0..count).map(waiter).collect();
    wait_until("all wait", async || testing::footprint(client) >= count).await;
    let (enter_time, footprint, started) = (started.elapsed(), footprint(), Instant::now());
    drop(holder);
    for waiter in waiters {
        waiter.await.unwrap().unwrap();
    }
    (enter_time, started.elapsed(), footprint)
}
