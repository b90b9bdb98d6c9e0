//! Faults of the servers: crashes, pauses, clock steps and failovers.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use nix::sys::signal::Signal;

use super::schedule::Fault;
use super::testbed::{QUORUM_LONG_LIVE_TIME, Target, Testbed, WORKER_COUNT};
use crate::history::{convert_to_micros, now};
use crate::windows::{DETECTION_TIME, Incident};
use crate::workload::PERIOD;
use crate::{Deployment, Server, ms, wait_for_replication, wait_until_blocking};

/// A restarted primary replies `CLUSTERDOWN` for this long, which prolongs the grace period.
const CLUSTER_STARTUP_DELAY: Duration = ms(2000);

#[derive(Clone, Copy, PartialEq, Eq)]
enum RetainedData {
    All,
    Snapshot,
    Nothing,
}

pub(super) fn list_faults(deployment: Deployment) -> Vec<Fault> {
    let mut faults = vec![
        Fault::new("restart", |testbed, target, random| {
            restart_server(testbed, target, random, RetainedData::All);
        }),
        Fault::new("restart from snapshot", |testbed, target, random| {
            restart_server(testbed, target, random, RetainedData::Snapshot);
        }),
        Fault::new("restart without data", |testbed, target, random| {
            restart_server(testbed, target, random, RetainedData::Nothing);
        }),
        Fault::new("freeze server", freeze_server),
        Fault::new("step clock", step_clock),
    ];
    match deployment {
        Deployment::Standalone => faults.extend([
            Fault::new_failover("swap roles behind the name", swap_roles),
            Fault::new_failover("promote healthy replica", promote_healthy_replica),
            Fault::new_failover("lose primary", lose_standalone_primary),
        ]),
        Deployment::Sentinel | Deployment::Cluster => faults.extend([
            Fault::new_failover("promote healthy replica", request_failover),
            Fault::new_failover("lose primary", lose_primary),
        ]),
        Deployment::Quorum => {}
    }
    if deployment == Deployment::Cluster {
        faults.push(Fault::new("migrate slot", |testbed, target, _| {
            testbed.stack.migrate(&target.key, || sleep(ms(200)));
        }));
    }
    faults
}

/// Returns the index of the primary, or in a quarter of the cases that of a replica.
fn choose_server(target: &Target, random: &mut Rng) -> usize {
    let is_replica = random.u8(..4) == 0;
    target.replicas.first().copied().filter(|_| is_replica).unwrap_or(target.primary)
}

fn restart_server(testbed: &Testbed, target: &Target, random: &mut Rng, retained: RetainedData) {
    let index = choose_server(target, random);
    let server = &testbed.stack.servers[index];
    let snapshot_at = (retained == RetainedData::Snapshot).then(now);
    if snapshot_at.is_some() {
        wait_until_blocking("the snapshot is saved", || server.try_call::<()>(&["SAVE"]).is_ok());
        sleep(ms(random.u64(100..700)));
    }
    let killed_at = now();
    server.kill();
    if retained != RetainedData::All {
        delete_append_only_files(server);
    }
    if snapshot_at.is_some() {
        // With `appendonly`, Redis loads a snapshot only under this name.
        fs::rename(server.file("dump.rdb"), server.file("appendonly.aof")).unwrap();
    }
    sleep(ms(random.u64(..400)));
    // A holder that reconnects after the other workers depends on the grace period.
    let slow_worker = testbed.get_worker(random.usize(..WORKER_COUNT));
    slow_worker.send_signal(Signal::SIGSTOP);
    server.restart();
    if testbed.stack.deployment == Deployment::Cluster && index == target.primary {
        sleep(CLUSTER_STARTUP_DELAY);
    }
    let downtime = killed_at..now();
    sleep(ms(400));
    slow_worker.send_signal(Signal::SIGCONT);
    drop(slow_worker);
    if testbed.stack.deployment == Deployment::Quorum {
        // The member is excluded for the longest lease.
        return sleep(QUORUM_LONG_LIVE_TIME);
    }
    if retained != RetainedData::All && index == target.primary {
        testbed.record_incident(Incident::DataLoss { snapshot_at, downtime });
    }
    sleep(Duration::from_micros(DETECTION_TIME));
}

fn delete_append_only_files(server: &Server) {
    // Redis 6.2 has a file, and later versions a directory.
    fs::remove_file(server.file("appendonly.aof"))
        .or_else(|_| fs::remove_dir_all(server.file("appendonlydir")))
        .unwrap();
}

fn freeze_server(testbed: &Testbed, target: &Target, random: &mut Rng) {
    let server = &testbed.stack.servers[choose_server(target, random)];
    server.freeze();
    sleep(ms(random.u64(..2500)));
    server.resume();
}

/// Steps one member of a quorum, or else every server. A step is a multiple of `PERIOD`, so that
/// the checker knows the period boundaries.
fn step_clock(testbed: &Testbed, target: &Target, random: &mut Rng) {
    let period_count: i32 = random.choice([-3, 1, 4, 240]).unwrap();
    let step = PERIOD * period_count.unsigned_abs();
    let servers = match testbed.stack.deployment {
        Deployment::Quorum => std::slice::from_ref(&testbed.stack.servers[target.primary]),
        _ => &testbed.stack.servers,
    };
    let step_ms = i64::try_from(step.as_millis()).unwrap() * i64::from(period_count.signum());
    let started_at = now();
    servers.iter().for_each(|server| server.step_clock(step_ms));
    if period_count > 0 {
        let (interval, step) = (started_at..now(), convert_to_micros(step));
        testbed.record_incident(Incident::ClockStep { interval, step });
    }
    // After a backward step, this also lets the clock pass the latest token.
    sleep(Duration::from_micros(DETECTION_TIME));
}

/// A planned failover of a hosted service. Open connections stay on the demoted server.
fn swap_roles(testbed: &Testbed, target: &Target, random: &mut Rng) {
    let [demoted, promoted] = testbed.get_pair(target);
    let promoted_at = now();
    promoted.run("REPLICAOF NO ONE");
    testbed.replicate_from(promoted, demoted);
    let demoted_at = now();
    sleep(ms(random.u64(..500)));
    testbed.move_name(target.replicas[0]);
    let interval = promoted_at..demoted_at;
    testbed.record_incident(Incident::Promotion { interval, moved_at: demoted_at });
    wait_for_replication(promoted, demoted);
}

/// The old primary keeps its connections and accepts writes until it is retired.
fn promote_healthy_replica(testbed: &Testbed, target: &Target, random: &mut Rng) {
    let [retired, promoted] = testbed.get_pair(target);
    let promoted_at = now();
    promoted.run("REPLICAOF NO ONE");
    sleep(ms(random.u64(..500)));
    testbed.move_name(target.replicas[0]);
    let moved_at = now();
    sleep(ms(3000));
    retired.restart();
    testbed.record_incident(Incident::Promotion { interval: promoted_at..now(), moved_at });
}

/// Stalls replication, so that the replica lacks the last writes, and then kills the primary.
fn lose_standalone_primary(testbed: &Testbed, target: &Target, _: &mut Rng) {
    let [primary, replica] = testbed.get_pair(target);
    testbed.replication_link.stall_traffic();
    sleep(ms(400));
    primary.kill();
    testbed.replication_link.close_connections();
    replica.run("REPLICAOF NO ONE");
    testbed.replication_link.heal();
    testbed.move_name(target.replicas[0]);
    // Otherwise another test could take its port.
    primary.restart();
}

fn request_failover(testbed: &Testbed, target: &Target, _: &mut Rng) {
    let stack = &testbed.stack;
    let (server, command): (_, &[&str]) = match stack.sentinels.first() {
        Some(sentinel) => (sentinel, &["SENTINEL", "FAILOVER", "main"]),
        None => (&stack.servers[target.replicas[0]], &["CLUSTER", "FAILOVER"]),
    };
    wait_until_blocking("a replica is promoted", || {
        let _ = server.try_call::<()>(command);
        sleep(ms(300));
        target.replicas.iter().any(|replica| stack.is_primary(*replica))
    });
}

/// Like [`lose_standalone_primary`], but Sentinel or the cluster promotes the replica.
fn lose_primary(testbed: &Testbed, target: &Target, _: &mut Rng) {
    let stack = &testbed.stack;
    let (server, proxy) = (&stack.servers[target.primary], &stack.proxies[target.primary]);
    proxy.stall_replication();
    sleep(ms(400));
    server.kill();
    proxy.close_connections();
    proxy.heal();
    wait_until_blocking("a replica is promoted", || {
        sleep(ms(50));
        target.replicas.iter().any(|replica| stack.is_primary(*replica))
    });
    server.restart();
}
