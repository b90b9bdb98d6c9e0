//! A majority of independent servers.

use std::cell::Cell;
use std::time::Duration;

use futures_util::future::join_all;
use redis::Value;
use redislock_core::LockClient;
use redislock_tests::*;

const MARK_KEY: &str = "REDIS_LOCK_~redislock~quorum";
const COUNTER_KEY: &str = "REDIS_LOCK_~redislock~fence";
const HOUR: Duration = Duration::from_secs(3600);

/// Returns the time from which `server` may vote and the longest TTL, in the format of version 0.1.
fn read_mark(server: &Server) -> Option<(u64, u64)> {
    let mark = server.query::<Option<String>>(&format!("GET {MARK_KEY}"))?;
    let (ready_at, longest_ttl) = mark.split_once(' ')?;
    ready_at.parse().ok().zip(longest_ttl.parse().ok())
}

fn get_remaining_exclusion(server: &Server) -> Option<Duration> {
    let (seconds, _): (u64, u64) = server.query("TIME");
    Some(ms(read_mark(server)?.0.saturating_sub(seconds * 1000)))
}

/// Waits until `client` has had a vote from every server.
pub async fn wait_for_all_members(stack: &Stack, client: &LockClient) {
    wait_until("every server has voted", async || {
        acquire_with_wait(client, "warm-up").await.unlock().await.unwrap();
        stack.servers.iter().all(|server| read_mark(server).is_some_and(|(_, ttl)| ttl > 0))
    })
    .await;
    wait_until_blocking("no lock is left", || {
        stack.servers.iter().all(|it| it.list_lock_keys().is_empty())
    });
}

#[tokio::test]
async fn one_unresponsive_server_adds_no_latency_and_two_failures_stop_grants() {
    let stack = Stack::start(Deployment::Quorum);
    let (client, competitor) = (stack.client(), stack.client());
    let held = client.lock("held").live_time(ms(1500)).await.unwrap();
    wait_until_blocking("every server has the lock", || {
        stack.servers.iter().all(|it| it.list_lock_keys().len() == 1)
    });
    for fail in [Server::freeze, Server::kill] {
        fail(&stack.servers[0]);
        let calls = async {
            for _ in 0..20 {
                client.lock("k").run(async {}).await.unwrap();
            }
        };
        let ((), elapsed) = measure_duration(calls).await;
        assert!(elapsed < ms(1500), "less than one timeout: {elapsed:?}");
        assert_busy(competitor.lock("held").wait(ms(1600)).await);
    }
    assert!(held.is_held());
    assert_eq!(client.check().await.unwrap().warnings.len(), 1);
    stack.servers[1].kill();
    assert_error(client.lock("k").await, 503, "no majority");
    tokio::time::timeout(SHORT_TIMEOUT, held.lost()).await.unwrap();
}

/// A lock that servers 0 and 1 granted must stay exclusive after `lose_data` on server 1.
async fn assert_exclusion_after(lose_data: impl Fn(&Server)) {
    let stack = Stack::start(Deployment::Quorum);
    let competitor = || stack.create_client_with(|config| config.live_time = ms(500));
    wait_for_all_members(&stack, &competitor()).await;
    stack.servers[1].run("SAVE");
    stack.servers[2].run("SET REDIS_LOCK_k foreign");
    let guard = stack.client().lock("k").watchdog(false).live_time(ms(4000)).await.unwrap();
    stack.servers[2].run("DEL REDIS_LOCK_k");
    lose_data(&stack.servers[1]);
    let next = acquire_with_wait(&competitor(), "k").await;
    assert!(!guard.is_held() && guard.token() < next.token());

    stack.servers[0].kill();
    acquire_with_wait(&competitor(), "later")
        .await
        .unlock()
        .await
        .expect("the server has rejoined");
}

#[tokio::test]
async fn a_server_that_lost_its_data_is_excluded_for_the_longest_lease() {
    assert_exclusion_after(|server| server.run("FLUSHALL")).await;
}

#[tokio::test]
async fn a_server_that_restarts_from_a_snapshot_is_excluded_for_the_longest_lease() {
    assert_exclusion_after(Server::restart).await;
}

#[tokio::test]
async fn servers_that_lost_their_data_do_not_admit_each_other() {
    let servers = [(); 5].map(|()| Server::start());
    let hosts = servers.each_ref().map(|server| format!("127.0.0.1:{}", server.port)).join(",");
    let competitor =
        create_client_with(&format!("redis+quorum://{hosts}"), |it| it.live_time = ms(100));
    // Only the first three know of a long lease. Two of them have lost it, and the third is down.
    for (server, mark) in servers[2..].iter().zip(["0 600000", "0 100", "0 100"]) {
        server.try_call::<()>(&["SET", "REDIS_LOCK_~redislock~quorum", mark]).unwrap();
        let run = server.info("run_id");
        server.run(&format!("SET REDIS_LOCK_~redislock~run {run}"));
    }
    servers[2].kill();
    assert_error(competitor.lock("k").wait(ms(1000)).await, 503, "no majority");
}

#[tokio::test]
async fn a_busy_client_starves_no_other_even_with_a_server_down() {
    let stack = Stack::start(Deployment::Quorum);
    let (clients, tracker) = ([(); 3].map(|()| stack.client()), ConcurrencyTracker::default());
    wait_for_all_members(&stack, &clients[0]).await;
    for _ in 0..2 {
        let (start, calls) = (tracker.get_entry_count(), [0; 3].map(Cell::new));
        join_all((0..12).map(async |caller| {
            while tracker.get_entry_count() < start + 900 {
                clients[caller % 3]
                    .lock("k")
                    .wait(WAIT_TIMEOUT)
                    .run(tracker.track_sleep(ms(1)))
                    .await
                    .unwrap();
                calls[caller % 3].update(|count| count + 1);
            }
        }))
        .await;
        assert!(calls.iter().all(|count| count.get() > 100), "{calls:?}");
        stack.servers[0].kill();
    }
    assert_eq!(tracker.get_peak_count(), 1);
}

#[tokio::test]
async fn tokens_rise_across_majorities_whose_clocks_disagree() {
    let stack = Stack::start(Deployment::Quorum);
    let client = stack.client();
    client.check().await.unwrap();
    stack.servers[0].run("SET REDIS_LOCK_~redislock~fence 9000000000000000");
    stack.servers[2].freeze();
    let first =
        client.lock("k").run(async { redislock_core::current().unwrap().token() }).await.unwrap();
    stack.servers[2].resume();
    stack.servers[0].kill();
    assert!(9_000_000_000_000_000 < first && first < acquire_with_wait(&client, "k").await.token());
}

#[tokio::test]
async fn tokens_exceed_a_counter_that_another_process_raised_on_any_majority() {
    let stack = Stack::start_with_proxies(Deployment::Quorum);
    let client = stack.client();
    wait_for_all_members(&stack, &client).await;
    let mut previous_token = 0;
    for (skipped, unreachable) in [(0, 1), (1, 2), (2, 0), (0, 0), (1, 0), (2, 1), (0, 2)] {
        // What version 0.1 leaves after a grant by a server whose clock is an hour ahead.
        let guard = acquire_with_wait(&client, "k").await;
        assert!(guard.token() > previous_token);
        let foreign_token = guard.token() + 3_600_000_000;
        guard.unlock().await.unwrap();
        wait_until_blocking("the lock is released", || {
            stack.servers.iter().all(|server| server.list_lock_keys().is_empty())
        });
        for index in (0..3).filter(|index| *index != skipped) {
            stack.servers[index].run(&format!("SET {COUNTER_KEY} {foreign_token}"));
        }
        stack.proxies[unreachable].stall_traffic();
        let guard = acquire_with_wait(&client, "k").await;
        previous_token = guard.token();
        assert!(previous_token > foreign_token);
        let has_token =
            |server: &&Server| server.query::<u64>(&format!("GET {COUNTER_KEY}")) >= previous_token;
        assert!(stack.servers.iter().filter(has_token).count() >= 2);
        guard.unlock().await.unwrap();
        stack.proxies[unreachable].heal();
    }
}

#[tokio::test]
async fn a_renewal_restores_the_copy_on_a_server_that_missed_the_grant() {
    let stack = Stack::start_with_proxies(Deployment::Quorum);
    let client = stack.client();
    wait_for_all_members(&stack, &client).await;
    stack.proxies[2].set_target(0);
    stack.proxies[2].close_connections();
    let guard = client.lock("k").live_time(ms(3000)).await.unwrap();
    tokio::time::sleep(ms(200)).await;
    assert_eq!(stack.servers[2].list_lock_keys(), [""; 0]);
    stack.proxies[2].set_target(stack.servers[2].port);
    wait_until("the copy is restored", async || stack.servers[2].list_lock_keys().len() == 1).await;
    stack.servers[0].kill();
    assert_busy(stack.client().lock("k").wait(ms(3500)).await);
    guard.unlock().await.unwrap();
}

#[tokio::test]
async fn a_late_renewal_reply_does_not_restore_a_released_lock() {
    let stack = Stack::start_with_proxies(Deployment::Quorum);
    let client = stack.client();
    wait_for_all_members(&stack, &client).await;
    let guard = client.lock("k").live_time(ms(6000)).await.unwrap();
    wait_until_blocking("server 2 has the lock", || stack.servers[2].list_lock_keys().len() == 1);
    let renewal = stack.proxies[2].hold(Flow::ToServer, "\r\nr\r\n");
    renewal.wait_until_triggered().await;
    // The other servers' replies decide the renewal before the release is sent.
    tokio::time::sleep(ms(100)).await;
    guard.unlock().await.unwrap();
    wait_until_blocking("server 2 has the release", || {
        stack.servers[2].list_lock_keys().is_empty()
    });
    renewal.release().await;
    tokio::time::sleep(ms(300)).await;
    assert_eq!(stack.servers[2].list_lock_keys(), [""; 0]);
}

#[tokio::test]
async fn a_renewal_does_not_restore_a_lock_that_a_majority_has_evicted() {
    let stack = Stack::start(Deployment::Quorum);
    let client = stack.client();
    wait_for_all_members(&stack, &client).await;
    let guard = client.lock("k").live_time(ms(3000)).await.unwrap();
    let evicted = &stack.servers[..2];
    wait_until_blocking("both have the lock", || {
        evicted.iter().all(|it| it.list_lock_keys().len() == 1)
    });
    // Only a renewal between the two deletions can restore the first copy.
    wait_until_blocking("both lack the lock", || {
        evicted.iter().map(|server| server.query::<usize>("DEL REDIS_LOCK_k")).sum::<usize>() == 0
    });
    tokio::time::timeout(SHORT_TIMEOUT, guard.lost()).await.unwrap();
    tokio::time::sleep(ms(300)).await;
    assert!(evicted.iter().all(|server| server.list_lock_keys().is_empty()));
}

/// Restarts server 1 after a 24 h minimum hold has been evicted and `prepare` has run, and returns
/// its exclusion once that is shorter than 23 h.
async fn measure_exclusion_after_long_hold(prepare: impl Fn(&Stack)) -> Duration {
    let stack = Stack::start(Deployment::Quorum);
    let client = stack.create_client_with(|config| config.live_time = ms(1000));
    wait_for_all_members(&stack, &client).await;
    client.lock("daily").hold_at_least(24 * HOUR).run(async {}).await.unwrap();
    assert!(client.force_unlock("daily").await.unwrap());
    prepare(&stack);
    stack.servers[1].restart();
    wait_until("the exclusion is shortened", async || {
        acquire_with_wait(&client, "other").await.unlock().await.unwrap();
        get_remaining_exclusion(&stack.servers[1]).is_some_and(|it| it < 23 * HOUR)
    })
    .await;
    // Version 0.1 takes its own exclusions from this value.
    assert!(stack.servers.iter().all(|it| ms(read_mark(it).unwrap().1) >= 24 * HOUR));
    get_remaining_exclusion(&stack.servers[1]).unwrap()
}

#[tokio::test]
async fn an_ended_minimum_hold_does_not_extend_an_exclusion() {
    assert!(measure_exclusion_after_long_hold(|_| {}).await <= ms(2000));
}

#[tokio::test]
async fn an_exclusion_lasts_until_the_latest_expiry_of_either_stored_format() {
    let store_old_format = |stack: &Stack| {
        let value = "RL1\nhost:1:0000000000000001/1 1 k 1799062160425731 1799062160425 0";
        let command = ["SET", "REDIS_LOCK_hourly", value, "EX", "3600"];
        stack.servers[2].try_call::<()>(&command).unwrap();
    };
    let store_new_format = |stack: &Stack| {
        stack.client().lock("hourly").hold_at_least(HOUR).run_blocking(|| ()).unwrap();
    };
    let (old, new) = tokio::join!(
        measure_exclusion_after_long_hold(store_old_format),
        measure_exclusion_after_long_hold(store_new_format)
    );
    for exclusion in [old, new] {
        assert!(exclusion.abs_diff(HOUR) < WAIT_TIMEOUT, "{exclusion:?}");
    }
}

#[tokio::test]
async fn a_restart_is_detected_by_uptime_where_info_has_no_run_id() {
    let stack = Stack::start(Deployment::Quorum);
    let hide_run_id = |server: &Server| {
        CommandProxy::start(&[server.port], |command, forward| match forward(0) {
            Value::BulkString(text) if command[0] == "INFO" => {
                Value::BulkString(String::from_utf8_lossy(&text).replace("run_id", "hidden").into())
            }
            reply => reply,
        })
    };
    let proxies: Vec<_> = stack.servers.iter().map(hide_run_id).collect();
    let client = client(&stack.build_url_with_ports(proxies.iter().map(|proxy| proxy.port)));
    wait_for_all_members(&stack, &client).await;
    let server = &stack.servers[1];
    wait_until_blocking("the uptime is 4 s", || {
        server.info("uptime_in_seconds").parse::<u64>().unwrap() >= 4
    });
    assert_eq!(get_remaining_exclusion(server), Some(Duration::ZERO));
    server.run("SAVE");
    server.restart();
    wait_until("the server is excluded", async || {
        acquire_with_wait(&client, "k").await.unlock().await.unwrap();
        get_remaining_exclusion(server).is_some_and(|it| it > ms(60_000))
    })
    .await;
}
