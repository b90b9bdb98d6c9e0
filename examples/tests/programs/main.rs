//! Runs each example on a real server, and checks its output.

/// The command for the example `$name`, with its locks at `$url`.
macro_rules! build_command {
    ($name:literal, $url:expr) => {
        std::process::Command::new(env!(concat!("CARGO_BIN_EXE_", $name)))
            .env("REDIS_LOCK_URL", $url)
    };
}

mod process;
mod services;

use nix::sys::signal::Signal;
use redislock_tests::{Postgres, Proxy, Server, ms, signal, wait_until_blocking};

use self::process::{Process, run_to_completion};

#[test]
fn the_demo_oversells_only_without_the_attribute() {
    let server = Server::start();
    let lines = run_to_completion(build_command!("demo", server.url()));
    let oversold_count: u32 = lines[1].rsplit(' ').next().unwrap().parse().unwrap();
    assert!(lines[1].starts_with("without") && oversold_count > 0, "{lines:?}");
    assert_eq!(lines[2].trim(), "with #[redis_lock]: sold 100, oversold 0");
}

#[test]
fn field_paths_build_the_keys() {
    let server = Server::start();
    let keys = ["REDIS_LOCK_account_12_3456", "REDIS_LOCK_checkout_12%5F3456_north_tea"];
    assert_eq!(run_to_completion(build_command!("field_paths", server.url())), keys);
}

#[test]
fn concurrent_transfers_lose_no_update() {
    let server = Server::start();
    let lines = run_to_completion(build_command!("transfer", server.url()));
    assert_eq!(lines, ["demo-a: -200", "demo-b: 200"]);
}

#[test]
fn two_replicas_run_a_scheduled_job_once_per_period() {
    const PERIOD_MS: u64 = 600;
    let server = Server::start();
    let replicas = [(); 2].map(|()| Process::spawn(build_command!("scheduled_job", server.url())));
    let parse_time = |line: String| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap();
    let lines = replicas.into_iter().flat_map(Process::wait_for_output);
    let mut periods: Vec<_> =
        lines.map(|line| (parse_time(line) + PERIOD_MS / 20) / PERIOD_MS).collect();
    periods.sort_unstable();
    // The first run can start at the end of its period, and print a time in the next.
    let is_consecutive = periods[1..].array_windows().all(|[earlier, later]| earlier + 1 == *later);
    assert!(periods.len() >= 10 && is_consecutive, "{periods:?}");
}

#[test]
fn a_scheduled_job_fails_during_an_outage() {
    let server = Server::start();
    server.kill();
    let output = build_command!("scheduled_job", server.url()).output().unwrap();
    assert!(!output.status.success() && output.stdout.is_empty());
    assert!(String::from_utf8_lossy(&output.stderr).contains("unavailable"), "{output:?}");
}

#[test]
fn one_refill_serves_400_callers_in_each_of_two_processes() {
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    // Callers that checked the cache one by one would need 20 s, and their timeout is 10 s.
    proxy.set_round_trip(ms(50));
    let processes = [(); 2].map(|()| Process::spawn(build_command!("cache_refill", proxy.url())));
    let mut lines: Vec<_> = processes.into_iter().flat_map(Process::wait_for_output).collect();
    lines.sort_unstable();
    let served = "served <h1>home</h1> to 400 callers";
    assert_eq!(lines, ["rendering home", served, served]);
}

#[test]
fn one_consumer_is_active_through_an_error_a_shutdown_and_a_kill() {
    let server = Server::start();
    let client = server.client();
    let wait_for_standbys = |standby_count| {
        wait_until_blocking("the standbys wait", || {
            let lock = futures_lite::future::block_on(client.inspect("consumer")).unwrap();
            lock.is_some_and(|lock| lock.waiters == standby_count)
        });
    };
    let start_consumer = |standby_count| {
        let mut consumer = Process::spawn(build_command!("consumer", server.url()));
        consumer.read_line();
        wait_for_standbys(standby_count);
        consumer
    };
    let assert_consumes = |consumer: &mut Process, message: &str| {
        server.run(&format!("RPUSH demo-queue {message}"));
        assert_eq!(consumer.read_line(), format!("consumed {message}"));
    };

    let mut first = start_consumer(0);
    assert_eq!(first.read_line(), "active");
    assert_consumes(&mut first, "a");
    server.run("CLIENT KILL TYPE normal");
    assert_eq!(first.read_line(), "active");

    let mut second = start_consumer(1);
    assert_consumes(&mut first, "b");
    signal(&first.child, Signal::SIGTERM);
    assert_eq!(first.wait_for_output(), [""; 0]);
    assert_eq!(second.read_line(), "active");

    let standby = start_consumer(1);
    signal(&standby.child, Signal::SIGTERM);
    assert_eq!(standby.wait_for_output(), [""; 0]);
    wait_for_standbys(0);

    let mut third = start_consumer(1);
    assert_consumes(&mut second, "c");
    drop(second);
    assert_eq!(third.read_line(), "active");
    assert_consumes(&mut third, "d");
}

#[test]
fn postgres_loses_no_order_and_rejects_a_stale_token() {
    let (server, postgres) = (Server::start(), Postgres::start());
    let expected = [
        "initial stock: cup 1000, tea 1000",
        "200 orders with the lock outside: cup 600, tea 800",
        "200 orders with a retained lock: cup 200, tea 600",
        "1 order and a stale write (another holder has written the stock of tea): cup 198, tea 599",
    ];
    let lines = run_to_completion(
        build_command!("postgres_orders", server.url()).env("DATABASE_URL", postgres.url()),
    );
    assert_eq!(lines, expected);
}
