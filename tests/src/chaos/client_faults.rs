//! Faults of a worker process, and of the network between workers and servers.

use std::ops::Range;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use nix::sys::signal::Signal;

use super::schedule::Fault;
use super::testbed::{Target, Testbed, WORKER_COUNT};
use crate::history::now;
use crate::workload::Kind;
use crate::{Proxy, ms};

/// How long a fault that is aimed at a body waits for one to start.
const BODY_START_TIMEOUT: Duration = ms(800);

pub(super) fn list_worker_faults() -> Vec<Fault> {
    vec![
        Fault::new("kill worker", |testbed, _, random| kill_worker(testbed, random, None)),
        Fault::new("kill once holder", |testbed, _, random| {
            kill_worker(testbed, random, Some(Kind::Once));
        }),
        Fault::new("freeze worker", |testbed, _, random| {
            freeze_worker(testbed, random, None, 0..2000);
        }),
        Fault::new("freeze holder", |testbed, _, random| {
            freeze_worker(testbed, random, Some(Kind::Permit), 1100..2000);
        }),
        // Before the first renewal, and for longer than a reservation lasts.
        Fault::new("freeze at handoff", |testbed, _, random| {
            freeze_worker(testbed, random, Some(Kind::LongLease), 3200..3600);
        }),
    ]
}

pub(super) fn list_network_faults() -> Vec<Fault> {
    vec![
        Fault::new("close connections", |testbed, target, random| {
            choose_proxies(testbed, target, random).1.iter().for_each(Proxy::close_connections);
        }),
        Fault::new("delay traffic", |testbed, target, random| {
            let (_, proxies) = choose_proxies(testbed, target, random);
            proxies.iter().for_each(|proxy| proxy.set_round_trip(ms(40)));
            sleep(ms(random.u64(..1000)));
            proxies.iter().for_each(Proxy::heal);
        }),
        Fault::new("partition", partition_network),
        Fault::new("lose replies", |testbed, target, random| {
            let (_, proxies) = choose_proxies(testbed, target, random);
            for needle in [Proxy::ACQUIRE, Proxy::RELEASE, "_payment_", "_payment_"] {
                proxies.iter().for_each(|proxy| drop(proxy.lose_reply_to(needle)));
                sleep(ms(random.u64(..300)));
            }
        }),
    ]
}

/// With `kind`, the fault occurs as the worker starts such a body.
fn kill_worker(testbed: &Testbed, random: &mut Rng, kind: Option<Kind>) {
    let index = random.usize(..WORKER_COUNT);
    let worker = testbed.get_worker(index);
    kind.inspect(|kind| worker.wait_for_body_start(*kind, BODY_START_TIMEOUT));
    drop(worker);
    testbed.replace_worker(index, random.u64(..));
}

fn freeze_worker(testbed: &Testbed, random: &mut Rng, kind: Option<Kind>, length_ms: Range<u64>) {
    let worker = testbed.get_worker(random.usize(..WORKER_COUNT));
    kind.inspect(|kind| worker.wait_for_body_start(*kind, BODY_START_TIMEOUT));
    let started_at = now();
    worker.send_signal(Signal::SIGSTOP);
    sleep(ms(random.u64(length_ms)));
    worker.send_signal(Signal::SIGCONT);
    testbed.record_outage(Some(worker.pid()), started_at..now());
}

/// The withheld traffic arrives late in half of the cases, and otherwise never.
fn partition_network(testbed: &Testbed, target: &Target, random: &mut Rng) {
    let (worker_index, proxies) = choose_proxies(testbed, target, random);
    let get_pid = || worker_index.map(|index| testbed.get_worker(index).pid());
    let (first_pid, started_at) = (get_pid(), now());
    proxies.iter().for_each(Proxy::stall_traffic);
    sleep(ms(random.u64(..2500)));
    if random.bool() {
        proxies.iter().for_each(Proxy::close_connections);
    }
    proxies.iter().for_each(Proxy::heal);
    let interval = started_at..now();
    // The worker may have been replaced meanwhile.
    for pid in [first_pid, get_pid()] {
        testbed.record_outage(pid, interval.clone());
    }
}

/// Returns one worker's index and its proxies to all servers. Where servers announce their
/// addresses, it returns one server's proxy instead, which every worker uses.
fn choose_proxies<'a>(
    testbed: &'a Testbed,
    target: &Target,
    random: &mut Rng,
) -> (Option<usize>, &'a [Proxy]) {
    let index = random.usize(..WORKER_COUNT);
    let is_replica = random.u8(..4) == 0;
    match &testbed.routes[index][..] {
        [] => {
            let server_index = if is_replica { target.replicas[0] } else { target.primary };
            (None, std::slice::from_ref(&testbed.stack.proxies[server_index]))
        }
        route => (Some(index), route),
    }
}
