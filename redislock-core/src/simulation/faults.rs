//! The faults that affect a whole client or key.

use std::sync::Arc;

use super::scenario::{DEFAULT_LEASE_MS, draw_duration};
use super::world::{Event, World};
use crate::protocol::{Action, Operation};
use crate::time::ms;

impl World {
    /// Draws the faults that coincide with the start of a call on `key`.
    pub fn inject_faults(&mut self, key: &Arc<str>) {
        let index = self.rng.usize(..self.clients.len());
        if self.draw_fault(self.scenario.faults.evict) {
            self.evict_holders(key);
        }
        if self.clients[index].is_crashed {
            return;
        }
        if self.draw_fault(self.scenario.faults.reconnect) {
            let delay = self.draw_long_delay();
            self.schedule_event(delay, index, Event::Reconnect);
        }
        if self.draw_fault(self.scenario.faults.outage) {
            let duration = self.draw_long_delay();
            self.clients[index].outage_until = self.now + duration;
            self.clients[index].is_unreachable = self.rng.bool();
            self.schedule_event(duration, index, Event::Reconnect);
        }
        if self.draw_fault(self.scenario.faults.pause) {
            let duration = match self.rng.u8(..40) {
                0 => draw_duration(&mut self.rng, ms(DEFAULT_LEASE_MS * 2)),
                _ => self.draw_long_delay(),
            };
            let paused_until = &mut self.clients[index].paused_until;
            *paused_until = (self.now + duration).max(*paused_until);
        }
        if self.draw_fault(self.scenario.faults.crash) {
            self.crash_client(index);
        }
    }

    fn evict_holders(&mut self, key: &Arc<str>) {
        self.print_trace(format_args!("forced unlock of {key}"));
        let eviction = Operation::unowned(key.clone(), Action::Evict { token: None });
        let eviction = Operation { sent_at: self.now, ..eviction };
        self.store.apply(self.now, &self.clients[0].identity, &eviction);
        self.deliver_pushes();
    }

    fn crash_client(&mut self, index: usize) {
        self.print_trace(format_args!("client {index} crashes"));
        self.clients[index].is_crashed = true;
        self.calls.retain(|_, call| call.client != index);
        // The server does not notice every closed connection.
        self.store.set_subscribed(&self.clients[index].identity.name, self.rng.bool());
        self.add_client();
    }
}
