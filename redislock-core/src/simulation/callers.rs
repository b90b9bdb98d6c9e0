//! The callers: each waits for a lock, runs a body, releases the lock and starts its next call.

use std::borrow::Cow;
use std::mem;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::scenario::{draw_duration, pick_item};
use super::world::{Call, CallStage, Event, World};
use crate::protocol::OnceResult;
use crate::state::{
    AckStatus, AcquireError, AcquireOptions, LockHandle, ReleaseStatus, TaskId, WaiterId,
};
use crate::time::ms;

impl World {
    pub fn schedule_next_call(&mut self, client: usize) {
        let max_delay = self.scenario.body_duration + self.scenario.latency * 2;
        let delay = draw_duration(&mut self.rng, max_delay) * self.rng.u32(..3);
        self.schedule_event(delay, client, Event::StartCall);
    }

    pub fn start_call(&mut self, client: usize) {
        if self.started_call_count == self.scenario.call_count {
            return;
        }
        self.started_call_count += 1;
        let now = self.get_local_time(client);
        if self.draw_fault(self.scenario.faults.shutdown)
            && !mem::replace(&mut self.clients[client].is_shutting_down, true)
        {
            self.clients[client].machine.begin_shutdown(now);
            self.add_client();
        }
        let (key, lock_options, details) =
            self.scenario.draw_request(&mut self.rng, self.started_call_count);
        let timeouts = [ms(0), ms(0), ms(15), ms(300), ms(2000), ms(5000), Duration::MAX];
        let deadline = now + pick_item(&mut self.rng, &timeouts);
        let is_nested = self.rng.u8(..8) == 0;
        let options = AcquireOptions { lock_options, details, deadline, is_nested };
        let task = self.calls.insert(Call {
            client,
            key: key.clone(),
            options: options.clone(),
            stage: CallStage::Waiting(WaiterId::default()),
            due_at: deadline,
            overdue_poll_count: 0,
            is_woken: false,
        });
        self.print_trace(format_args!("{task:?} calls {key} {lock_options:?} until {deadline:?}"));
        match self.clients[client].machine.add_waiter(now, &key, &options, task) {
            Ok(waiter) => self.calls[task].stage = CallStage::Waiting(waiter),
            Err(error) => self.reject_call(task, &error),
        }
        if self.draw_fault(self.scenario.faults.cancel) {
            let delay = self.draw_long_delay();
            self.schedule_event(delay, client, Event::CancelCall(task));
        }
        self.inject_faults(&key);
    }

    pub fn wake_call(&mut self, task: TaskId) {
        let Some(call) = self.calls.get_mut(task) else { return };
        if mem::replace(&mut call.is_woken, true) {
            return;
        }
        let client = call.client;
        self.check_wakeup_time(task);
        let delay = match self.draw_fault(self.scenario.faults.late_poll) {
            true if self.rng.u8(..4) == 0 => self.draw_long_delay(),
            true => ms(120),
            false => draw_duration(&mut self.rng, Duration::from_micros(20)),
        };
        self.schedule_event(delay, client, Event::PollCall(task));
    }

    pub fn poll_call(&mut self, task: TaskId) {
        let Some(call) = self.calls.get_mut(task) else { return };
        call.is_woken = false;
        let client = &mut self.clients[call.client];
        let (now, machine) = (client.clock.to_local_time(self.now), &mut client.machine);
        match call.stage {
            CallStage::Waiting(waiter) => match machine.poll_waiter(now, waiter, &Cow::from("")) {
                Poll::Ready(Ok(handle)) => self.use_handle(task, handle),
                Poll::Ready(Err(error)) => self.reject_call(task, &error),
                Poll::Pending => self.check_repeated_wait(task),
            },
            CallStage::RaisingToken { ref handle, token, ack } => {
                let handle = handle.clone();
                if machine.poll_ack(ack).expect("the task was woken") == AckStatus::Done {
                    self.checker.record_raised_token(&handle, token);
                }
                self.start_body(task, handle);
            }
            CallStage::Running(_) => panic!("{task:?} was woken while it waited for nothing"),
            CallStage::Releasing(ack) => {
                if machine.poll_ack(ack).expect("the task was woken") == AckStatus::Unknown {
                    let may_fail = !self.scenario.faults.has_reliable_replies();
                    assert!(may_fail, "a release was not confirmed although Redis replied");
                }
                self.end_call(task);
            }
        }
    }

    pub fn cancel_call(&mut self, task: TaskId) {
        let Some(call) = self.calls.get(task) else { return };
        let now = self.get_local_time(call.client);
        let machine = &mut self.clients[call.client].machine;
        match call.stage {
            CallStage::Waiting(waiter) => machine.cancel_waiter(now, waiter),
            CallStage::Releasing(ack) => machine.cancel_ack(ack),
            CallStage::RaisingToken { ref handle, ack, .. } => {
                machine.cancel_ack(ack);
                return self.release_lock(task, &handle.clone(), false);
            }
            CallStage::Running(ref handle) => {
                return self.release_lock(task, &handle.clone(), false);
            }
        }
        self.end_call(task);
    }

    pub fn end_body(&mut self, task: TaskId) {
        let Some(Call { stage: CallStage::Running(handle), options, .. }) = self.calls.get(task)
        else {
            return;
        };
        let handle = handle.clone();
        if options.details.as_ref().is_some_and(|details| details.once.is_some()) {
            let result = match self.rng.u8(..6) {
                0 => OnceResult::Unfinished,
                1 => OnceResult::Unstorable("too large".into()),
                2 => OnceResult::Value(handle.token.to_string().into()),
                _ => OnceResult::Failed,
            };
            self.checker.record_once_result(&handle, &result);
            handle.set_once_result(result);
        }
        let is_awaited = self.rng.bool();
        self.release_lock(task, &handle, is_awaited);
    }

    fn use_handle(&mut self, task: TaskId, handle: Arc<LockHandle>) {
        self.print_trace(format_args!("{task:?} gets {handle:?}"));
        self.report.acquisition_count += 1;
        // A call with several keys releases some unused, and raises the tokens of others.
        let is_used = self.rng.u8(..20) > 0;
        self.check_start(task, &handle, is_used);
        if !is_used {
            return self.release_lock(task, &handle, false);
        }
        handle.mark_used();
        handle.mark_body_started();
        if self.rng.u8(..12) > 0 {
            return self.start_body(task, handle);
        }
        let client = self.calls[task].client;
        let (now, token) = (self.get_local_time(client), handle.token + self.rng.u64(1..5000));
        handle.mark_token_raised();
        let ack = self.clients[client].machine.raise_token(now, &handle, token, task);
        let call = &mut self.calls[task];
        (call.stage, call.due_at) = (CallStage::RaisingToken { handle, token, ack }, now);
    }

    fn start_body(&mut self, task: TaskId, handle: Arc<LockHandle>) {
        let call = &mut self.calls[task];
        call.stage = CallStage::Running(handle);
        let lease = call.options.lock_options.get_lease();
        // Some bodies need renewals. Few do on the default lease, where waiters poll for minutes.
        let long_body_odds = if lease > ms(3000) { 1500 } else { 60 };
        let is_long = self.rng.u32(..long_body_odds) == 0;
        let max_duration = if is_long { lease * 2 } else { self.scenario.body_duration };
        let (client, duration) = (call.client, draw_duration(&mut self.rng, max_duration));
        self.schedule_event(duration, client, Event::EndBody(task));
    }

    fn release_lock(&mut self, task: TaskId, handle: &Arc<LockHandle>, is_awaited: bool) {
        self.check_end(task, handle);
        let client = self.calls[task].client;
        let now = self.get_local_time(client);
        let was_held = handle.is_held(now);
        let status =
            self.clients[client].machine.release_handle(now, handle, is_awaited.then_some(task));
        assert!(!handle.is_held(now), "a released handle is valid");
        assert_eq!(matches!(status, ReleaseStatus::Lost), !was_held, "the status hides a loss");
        let ReleaseStatus::Pending(ack) = status else { return self.end_call(task) };
        let call = &mut self.calls[task];
        (call.stage, call.due_at) = (CallStage::Releasing(ack), now);
    }

    fn reject_call(&mut self, task: TaskId, error: &AcquireError) {
        self.print_trace(format_args!("{task:?} is rejected: {error:?}"));
        self.check_rejection(task, error);
        match error {
            AcquireError::ShuttingDown => drop(self.calls.remove(task)),
            _ => self.end_call(task),
        }
    }

    fn end_call(&mut self, task: TaskId) {
        let call = self.calls.remove(task).expect("a call ends once");
        self.schedule_next_call(call.client);
    }
}
