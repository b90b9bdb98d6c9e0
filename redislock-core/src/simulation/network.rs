//! The path of operations, replies and pushes, with the faults of single messages.
//!
//! It keeps a backend's contract: each operation gets one outcome, and an acquire takes effect
//! after its outcome only if that was a failure in doubt.

use std::time::Duration;

use super::scenario::{draw_duration, pick_item};
use super::world::{Event, World};
use crate::protocol::{
    Action, BackendError, BackendErrorKind, Grant, Operation, Outcome, Push, Waiting,
};

const ADDRESS: &str = "simulation";

impl World {
    /// The operations arrive in order, unless a fault affects one.
    pub fn send_batch(&mut self, client: usize, operations: Vec<Operation>) {
        if operations.is_empty() {
            return;
        }
        let latency = self.draw_latency();
        for operation in operations {
            self.send_operation(client, operation, latency);
        }
    }

    pub fn execute_operation(&mut self, client: usize, operation: Operation, has_reply: bool) {
        if has_reply && operation.is_release() && self.draw_fault(self.scenario.faults.undo_release)
        {
            return self.undo_release(client, operation);
        }
        let mut outcome = self.apply_operation(client, &operation);
        if self.draw_fault(self.scenario.faults.duplicate) {
            if has_reply && operation.is_acquire() {
                outcome = self.apply_operation(client, &operation);
            } else {
                let (delay, operation) = (self.draw_long_delay(), operation.clone());
                self.schedule_event(delay, client, Event::Execute { operation, has_reply: false });
            }
        }
        if has_reply {
            let delay = self.draw_latency() + self.draw_extra_delay();
            self.schedule_event(delay, client, Event::Reply(operation, outcome));
        }
    }

    pub fn deliver_pushes(&mut self) {
        for (name, push) in self.store.take_pushes() {
            let client = self.clients.iter().position(|client| client.identity.name == name);
            let client = client.expect("a push goes to a client");
            if let Push::Evicted { id } = push {
                self.checker.record_eviction(client, id);
            }
            if matches!(self.scenario.waiting, Waiting::Poll | Waiting::Unqueued)
                || self.now < self.clients[client].outage_until
                || self.draw_fault(self.scenario.faults.drop)
            {
                continue;
            }
            for _ in 0..=u8::from(self.draw_fault(self.scenario.faults.duplicate)) {
                let delay = self.draw_latency() + self.draw_extra_delay();
                self.schedule_event(delay, client, Event::Push(push));
            }
        }
    }

    /// Ranges from a fraction of a round trip to three command timeouts.
    pub fn draw_long_delay(&mut self) -> Duration {
        let command = self.scenario.timeouts.command;
        let max_delay =
            pick_item(&mut self.rng, &[self.scenario.latency * 8, command / 3, command * 3]);
        draw_duration(&mut self.rng, max_delay)
    }

    fn send_operation(&mut self, client: usize, operation: Operation, latency: Duration) {
        use BackendErrorKind::{Refused, Transient, Unreachable};
        let has_outage = self.now < self.clients[client].outage_until;
        let (error, delay) = if has_outage && self.clients[client].is_unreachable {
            (BackendError::new(Unreachable, ADDRESS, "connection refused"), latency)
        } else if has_outage || self.draw_fault(self.scenario.faults.drop) {
            if self.rng.bool() {
                let (delay, operation) = (self.draw_long_delay(), operation.clone());
                self.schedule_event(delay, client, Event::Execute { operation, has_reply: false });
            }
            (BackendError::unanswered(ADDRESS, "no reply"), self.draw_long_delay())
        } else if self.draw_fault(self.scenario.faults.refuse) {
            let kind = [Transient, Unreachable, Refused][self.rng.usize(..3)].clone();
            (BackendError::new(kind, ADDRESS, "refused"), latency + self.draw_extra_delay())
        } else {
            let delay = latency + self.draw_extra_delay();
            return self.schedule_event(
                delay,
                client,
                Event::Execute { operation, has_reply: true },
            );
        };
        self.schedule_event(delay, client, Event::Reply(operation, Outcome::Failed(error)));
    }

    fn apply_operation(&mut self, index: usize, operation: &Operation) -> Outcome {
        let client = &self.clients[index];
        let sent_at = client.clock.to_store_time(operation.sent_at);
        let mut operation = Operation { sent_at, ..operation.clone() };
        let mut outcome = self.store.apply(self.now, &client.identity, &operation);
        self.print_trace(format_args!("store, from {index}: {operation:?} -> {outcome:?}"));
        // The store stands for a quorum's majority, or for a minority that granted the lock.
        if self.scenario.waiting == Waiting::Unqueued {
            outcome = match outcome {
                Outcome::Busy { .. } => Outcome::Outvoted { split: self.rng.u8(..8) == 0 },
                Outcome::Granted(_) if self.rng.u8(..8) == 0 => Outcome::Outvoted { split: true },
                Outcome::Granted(grant) => {
                    operation.action = Action::Renew { token: grant.token, grant: None };
                    self.store.apply(self.now, &client.identity, &operation);
                    Outcome::Granted(Grant { reserve_tokens: true, ..grant })
                }
                outcome => outcome,
            };
        }
        self.deliver_pushes();
        outcome
    }

    /// Confirms a release without applying it, as if a failover had undone it.
    fn undo_release(&mut self, client: usize, release: Operation) {
        self.checker.record_undone_release(client, release.id);
        let latency = self.draw_latency();
        let repeat_delay = latency + self.draw_long_delay();
        self.schedule_event(latency, client, Event::Reply(release.clone(), Outcome::Done));
        self.schedule_event(repeat_delay, client, Event::RepeatRelease(release));
    }

    fn draw_latency(&mut self) -> Duration {
        self.scenario.latency / 2 + draw_duration(&mut self.rng, self.scenario.latency / 2)
    }

    fn draw_extra_delay(&mut self) -> Duration {
        let is_delayed = self.draw_fault(self.scenario.faults.delay);
        if is_delayed { self.draw_long_delay() } else { Duration::ZERO }
    }
}
