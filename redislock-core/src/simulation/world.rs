//! The event loop, and each client's driver: it applies events and carries out their effects.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::{BuildHasher, Hash};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use foldhash::fast::FixedState;
use slotmap::{DefaultKey, SlotMap};

use super::checker::Checker;
use super::clock::{ClientClock, EPOCH_US};
use super::scenario::{Scenario, draw_duration};
use crate::backend::{MemoryStore, StoreClient};
use crate::protocol::{Operation, Outcome, Push};
use crate::state::{AckId, AcquireOptions, LockHandle, Notice, StateMachine, TaskId, WaiterId};
use crate::time::MonotonicTime;

/// A run with more events has a livelock.
const MAX_EVENT_COUNT: u64 = 3_000_000;
/// The events that a pause has deferred run in random order within this time.
pub(super) const RESUME_JITTER: Duration = Duration::from_micros(50);

#[derive(Debug)]
pub(super) enum Event {
    /// An operation arrives at the store. Without `has_reply` its outcome is lost.
    Execute {
        operation: Operation,
        has_reply: bool,
    },
    Reply(Operation, Outcome),
    Push(Push),
    Timer,
    Reconnect,
    RepeatRelease(Operation),
    StartCall,
    PollCall(TaskId),
    CancelCall(TaskId),
    EndBody(TaskId),
}

pub(super) struct Client {
    pub machine: StateMachine,
    pub identity: StoreClient,
    pub clock: ClientClock,
    pub is_crashed: bool,
    pub is_shutting_down: bool,
    pub paused_until: MonotonicTime,
    pub outage_until: MonotonicTime,
    /// Whether the outage refuses connections instead of dropping messages.
    pub is_unreachable: bool,
    timer_at: MonotonicTime,
}

pub(super) struct Call {
    pub client: usize,
    pub key: Arc<str>,
    pub options: AcquireOptions,
    pub stage: CallStage,
    /// The local time from which the current wait may last `Timeouts::reply`.
    pub due_at: MonotonicTime,
    pub overdue_poll_count: u32,
    pub is_woken: bool,
}

pub(super) enum CallStage {
    Waiting(WaiterId),
    RaisingToken { handle: Arc<LockHandle>, token: u64, ack: AckId },
    Running(Arc<LockHandle>),
    Releasing(AckId),
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Report {
    pub acquisition_count: u64,
    pub event_count: u64,
    /// A hash of the time, the client and the kind of every event.
    pub digest: u64,
}

pub(super) struct World {
    pub rng: Rng,
    pub scenario: Scenario,
    /// The store's time.
    pub now: MonotonicTime,
    pub store: MemoryStore,
    /// A client that crashes or shuts down keeps its index, and its replacement gets a new one.
    pub clients: Vec<Client>,
    pub calls: SlotMap<TaskId, Call>,
    pub started_call_count: u32,
    pub checker: Checker,
    pub report: Report,
    /// Ordered by time, and then by the order of scheduling.
    schedule: BinaryHeap<Reverse<(MonotonicTime, u64, DefaultKey)>>,
    events: SlotMap<DefaultKey, (usize, Event)>,
    scheduled_count: u64,
    is_traced: bool,
}

impl World {
    pub fn new(seed: u64, is_traced: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            scenario: Scenario::generate(&mut rng),
            rng,
            now: MonotonicTime(1000),
            store: MemoryStore::new(EPOCH_US),
            clients: Vec::new(),
            calls: SlotMap::with_key(),
            started_call_count: 0,
            checker: Checker::default(),
            report: Report::default(),
            schedule: BinaryHeap::new(),
            events: SlotMap::new(),
            scheduled_count: 0,
            is_traced,
        }
    }

    pub fn run_to_end(mut self) -> Report {
        self.print_trace(format_args!("{:?}", self.scenario));
        (0..self.scenario.client_count).for_each(|_| self.add_client());
        while let Some(Reverse((time, _, key))) = self.schedule.pop() {
            let (client, event) = self.events.remove(key).expect("an event is scheduled once");
            self.now = time;
            self.report.event_count += 1;
            assert!(self.report.event_count < MAX_EVENT_COUNT, "the run does not end");
            self.update_digest((time.0, client, mem::discriminant(&event)));
            self.dispatch_event(client, event);
        }
        self.check_final_state();
        self.report
    }

    pub fn add_client(&mut self) {
        let (index, Scenario { timeouts, has_interop, waiting, .. }) =
            (self.clients.len(), &self.scenario);
        self.clients.push(Client {
            machine: StateMachine::new(*timeouts, *has_interop, self.rng.u64(..)),
            identity: StoreClient {
                name: format!("host:{index}:0").into(),
                waiting: *waiting,
                command_timeout: timeouts.command,
            },
            clock: ClientClock { rate: self.rng.u64(990..=1010) },
            is_crashed: false,
            is_shutting_down: false,
            paused_until: MonotonicTime::PAST,
            outage_until: MonotonicTime::PAST,
            is_unreachable: false,
            timer_at: MonotonicTime::NEVER,
        });
        (0..self.scenario.callers_per_client).for_each(|_| self.schedule_next_call(index));
    }

    pub fn schedule_event(&mut self, delay: Duration, client: usize, event: Event) {
        self.scheduled_count += 1;
        let key = self.events.insert((client, event));
        self.schedule.push(Reverse((self.now + delay, self.scheduled_count, key)));
    }

    pub fn get_local_time(&self, client: usize) -> MonotonicTime {
        self.clients[client].clock.to_local_time(self.now)
    }

    /// Faults stop when the last call has started, so that the run can settle.
    pub fn draw_fault(&mut self, rate: u32) -> bool {
        rate > 0
            && self.started_call_count < self.scenario.call_count
            && self.rng.u32(..1000) < rate
    }

    pub fn print_trace(&self, message: std::fmt::Arguments<'_>) {
        if self.is_traced {
            println!("{:>10} {message}", self.now.0);
        }
    }

    fn update_digest(&mut self, value: impl Hash) {
        self.report.digest = FixedState::default().hash_one((self.report.digest, value));
    }

    fn dispatch_event(&mut self, index: usize, event: Event) {
        let Client { is_crashed, paused_until, .. } = self.clients[index];
        match event {
            Event::Execute { operation, has_reply } => {
                self.execute_operation(index, operation, has_reply);
            }
            _ if is_crashed => {}
            _ if self.now < paused_until => {
                let delay = paused_until - self.now + draw_duration(&mut self.rng, RESUME_JITTER);
                self.schedule_event(delay, index, event);
            }
            _ => {
                self.print_trace(format_args!("client {index}: {event:?}"));
                self.apply_client_event(index, event);
                self.run_effects(index);
            }
        }
    }

    fn apply_client_event(&mut self, index: usize, event: Event) {
        let now = self.get_local_time(index);
        let client = &mut self.clients[index];
        match event {
            Event::Reply(operation, outcome) => {
                client.machine.handle_outcome(now, &operation, outcome);
            }
            Event::Push(push) => client.machine.handle_push(now, push),
            Event::Timer if client.timer_at <= self.now => {
                client.timer_at = MonotonicTime::NEVER;
                client.machine.handle_timeout(now);
            }
            Event::Timer | Event::Execute { .. } => {}
            Event::Reconnect => client.machine.handle_server_change(now, |_| true),
            Event::RepeatRelease(release) => {
                client.machine.repeat_release(now, &release);
                self.checker.record_repeated_release(index, release.id);
            }
            Event::StartCall => self.start_call(index),
            Event::PollCall(task) => self.poll_call(task),
            Event::CancelCall(task) => self.cancel_call(task),
            Event::EndBody(task) => self.end_body(task),
        }
    }

    fn run_effects(&mut self, index: usize) {
        let client = &mut self.clients[index];
        let operations: Vec<_> = client.machine.drain_operations().collect();
        let woken_tasks: Vec<_> = client.machine.drain_woken_tasks().collect();
        let notices: Vec<_> = client.machine.drain_notices().collect();
        let timer_at = client.clock.to_store_time(client.machine.get_next_timeout());
        if timer_at < client.timer_at {
            client.timer_at = timer_at;
            self.schedule_event(timer_at - self.now, index, Event::Timer);
        }
        self.send_batch(index, operations);
        woken_tasks.into_iter().for_each(|task| self.wake_call(task));
        for notice in notices {
            if let Notice::Lost { handle, cause } = notice {
                self.print_trace(format_args!("client {index} lost {handle:?}: {cause}"));
                assert!(!handle.is_held(self.get_local_time(index)), "a lost handle is valid");
            }
        }
    }
}
