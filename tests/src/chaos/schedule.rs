//! The seeded schedule. It consists of rounds, in each of which up to three faults overlap: one of
//! the servers, one of a worker and one of the network.

use std::thread::{self, sleep};

use fastrand::Rng;

use super::testbed::{Target, Testbed};
use super::{client_faults, server_faults};
use crate::history::now;
use crate::{Deployment, ms};

pub(super) type Inject = fn(&Testbed, &Target, &mut Rng);

#[derive(Clone, Copy)]
pub(super) struct Fault {
    pub name: &'static str,
    /// Injects the fault and heals it.
    pub inject: Inject,
    /// Whether it promotes a replica, which clients must know beforehand.
    pub needs_replica: bool,
}

impl Fault {
    pub fn new(name: &'static str, inject: Inject) -> Self {
        Self { name, inject, needs_replica: false }
    }

    pub fn new_failover(name: &'static str, inject: Inject) -> Self {
        Self { name, inject, needs_replica: true }
    }
}

/// Yields every fault once, in random order, before it repeats any.
struct FaultCycle {
    faults: Vec<Fault>,
    remaining: Vec<Fault>,
    /// The probability that a round has one of these faults.
    probability: f64,
}

pub(super) struct Schedule {
    cycles: [FaultCycle; 3],
    random: Rng,
}

impl Schedule {
    pub fn new(deployment: Deployment, seed: u64) -> Self {
        let cycles = [
            (server_faults::list_faults(deployment), 0.75),
            (client_faults::list_worker_faults(), 0.7),
            (client_faults::list_network_faults(), 0.6),
        ];
        Self {
            cycles: cycles.map(|(faults, probability)| FaultCycle {
                faults,
                remaining: Vec::new(),
                probability,
            }),
            random: Rng::with_seed(seed),
        }
    }

    /// Injects at most `max_count` faults, and returns once the deployment has recovered.
    pub fn run_round(&mut self, testbed: &Testbed, max_count: usize) {
        let faults = self.choose_faults(max_count);
        if faults.iter().any(|fault| fault.needs_replica) {
            testbed.prepare_replica();
        }
        // A fault of the previous round may have started a failover after that round settled.
        testbed.stack.wait_until_converged();
        let target = testbed.choose_target(&mut self.random);
        thread::scope(|scope| {
            for fault in faults {
                let (target, mut random) = (&target, self.random.fork());
                scope.spawn(move || {
                    sleep(ms(random.u64(..500)));
                    let started_at = now();
                    (fault.inject)(testbed, target, &mut random);
                    testbed.record_fault(fault.name, started_at..now());
                });
            }
        });
        testbed.stack.wait_until_converged();
        sleep(ms(self.random.u64(200..500)));
    }

    fn choose_faults(&mut self, max_count: usize) -> Vec<Fault> {
        let mut chosen = Vec::new();
        for cycle in &mut self.cycles {
            if chosen.len() < max_count && self.random.f64() < cycle.probability {
                if cycle.remaining.is_empty() {
                    cycle.remaining.clone_from(&cycle.faults);
                    self.random.shuffle(&mut cycle.remaining);
                }
                chosen.extend(cycle.remaining.pop());
            }
        }
        chosen
    }
}
