//! What one popular key costs Redis, with a replica attached, as its queue grows.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use redislock_core::{LockClient, LockRequest};
use redislock_tests::{Server, client, ms};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::measure::create_runtime;
use crate::rows::Topology;
use crate::servers::Servers;

struct Case {
    title: String,
    client_count: usize,
    caller_count: usize,
    configure: fn(LockRequest) -> LockRequest,
    body_time: Duration,
    measured_time: Duration,
}

pub fn print_table() {
    let case = |title: String, client_count, caller_count, configure, body_ms, measured_ms| Case {
        title,
        client_count,
        caller_count,
        configure,
        body_time: ms(body_ms),
        measured_time: ms(measured_ms),
    };
    let cases = [
        case("10 clients".into(), 10, 10, (|it| it) as fn(_) -> _, 0, 3000),
        case("1,200 clients".into(), 1200, 1200, |it| it, 0, 3000),
        case("10 `fair` callers".into(), 2, 10, LockRequest::fair, 0, 3000),
        case("7,000 `fair` callers".into(), 2, 7000, LockRequest::fair, 0, 3000),
        case("4,500 readers, 1 s bodies".into(), 2, 4500, LockRequest::shared, 1000, 5000),
        case(
            "800 permits, 1,600 callers, 1 s bodies".into(),
            2,
            1600,
            |it| it.permits(800),
            1000,
            5000,
        ),
        case(
            "6,000 `fair` waiters, one long holder".into(),
            2,
            6001,
            LockRequest::fair,
            60_000,
            10_000,
        ),
    ];
    println!(
        "| load on one key | grants/s | Redis core | Redis µs a grant | replicated bytes a grant | \
         failures on other keys |\n|---|--:|--:|--:|--:|--:|"
    );
    for case in cases {
        let servers = Servers::start(Topology::Replicated, false);
        create_runtime().block_on(run_case(&case, &servers));
    }
}

/// The server's CPU seconds and replicated bytes so far.
fn read_costs(server: &Server) -> [f64; 2] {
    let read_field = |name| server.info(name).parse::<f64>().unwrap();
    [read_field("used_cpu_user") + read_field("used_cpu_sys"), read_field("master_repl_offset")]
}

async fn run_case(case: &Case, servers: &Servers) {
    let mut clients = Vec::new();
    for _ in 0..=case.client_count {
        clients.push(client(&servers.url));
        clients[clients.len() - 1].lock("connect").blocked().run(async {}).await.unwrap();
    }
    let (grant_count, failure_count) = (Arc::new(AtomicU64::new(0)), Arc::new(AtomicU64::new(0)));
    let mut tasks = JoinSet::new();
    tasks.spawn(lock_other_keys(clients.pop().unwrap(), failure_count.clone()));
    for client in clients.iter().cycle().take(case.caller_count) {
        let (client, grant_count) = (client.clone(), grant_count.clone());
        let (configure, body_time) = (case.configure, case.body_time);
        tasks.spawn(async move {
            loop {
                let body = async {
                    grant_count.fetch_add(1, Relaxed);
                    if body_time.is_zero() {
                        tokio::task::yield_now().await
                    } else {
                        sleep(body_time).await
                    }
                };
                configure(client.lock("popular").wait(Duration::MAX)).run(body).await.unwrap();
            }
        });
    }
    sleep(ms(2500)).await;
    let primary = &servers.stack.servers[0];
    let (initial_costs, started_at) = (read_costs(primary), Instant::now());
    grant_count.store(0, Relaxed);
    sleep(case.measured_time).await;
    let (grant_count, seconds) =
        (grant_count.load(Relaxed) as f64, started_at.elapsed().as_secs_f64());
    let costs = read_costs(primary);
    let [cpu_seconds, bytes] = [0, 1].map(|index| costs[index] - initial_costs[index]);
    let per_grant = |total: f64| match grant_count {
        0.0 => "–".to_owned(),
        _ => format!("{:.0}", total / grant_count),
    };
    assert!(tasks.try_join_next().is_none(), "a caller failed");
    println!(
        "| {} | {:.0} | {:.0}% | {} | {} | {} |",
        case.title,
        grant_count / seconds,
        cpu_seconds / seconds * 100.0,
        per_grant(cpu_seconds * 1e6),
        per_grant(bytes),
        failure_count.load(Relaxed)
    );
    tasks.shutdown().await;
}

async fn lock_other_keys(client: LockClient, failure_count: Arc<AtomicU64>) {
    for index in 0..u64::MAX {
        let result = client.lock(index.to_string()).run(async {}).await;
        failure_count.fetch_add(result.is_err().into(), Relaxed);
        sleep(ms(50)).await;
    }
}
