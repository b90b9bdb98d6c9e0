//! Tests of each phase. Times are milliseconds, and the command timeout is 2 s: an operation is
//! resent after 500 ms, a reply is awaited for 1800 ms, and an acquire expires after 2200 ms.

mod acquiring;
mod holding;
mod releasing;
mod waiting;

use std::sync::Arc;
use std::task::Poll;

use slotmap::SlotMap;

use super::{Notice, ReleaseStatus, StateMachine};
use crate::protocol::{
    Action, BackendError, BackendErrorKind, Details, Grant, LockOptions, Mode, OnceOptions,
    OnceResult, Operation, Outcome, Push, Timeouts,
};
use crate::state::{AckId, AckStatus, AcquireError, AcquireOptions, LockHandle, TaskId, WaiterId};
use crate::time::{MonotonicTime, ms};

const TOKEN: u64 = 100;
const GRANTED: Outcome = Outcome::Granted(Grant { token: TOKEN, reserve_tokens: true });
const BUSY: Outcome = Outcome::Busy { retry_in: ms(1000) };
const LONG_WAIT_MS: u64 = 1_000_000;
/// A handle's deadline is 2938 ms after the request, and it is renewed every 1000 ms.
const EXCLUSIVE: LockOptions = LockOptions {
    mode: Mode::EXCLUSIVE,
    fair: false,
    watchdog: true,
    lease_ms: 3000,
    hold_at_least_ms: 0,
    hold_at_most_ms: 0,
    period_ms: 0,
};

struct Fixture {
    machine: StateMachine,
    now: MonotonicTime,
    tasks: SlotMap<TaskId, ()>,
}

fn to_time(time_ms: u64) -> MonotonicTime {
    MonotonicTime(10_000_000) + ms(time_ms)
}

fn create_failure(kind: BackendErrorKind) -> Outcome {
    Outcome::Failed(BackendError::new(kind, "server", "failed"))
}

fn create_failure_in_doubt() -> Outcome {
    Outcome::Failed(BackendError::unanswered("server", "no reply"))
}

fn create_options(lock_options: LockOptions, deadline_ms: u64) -> AcquireOptions {
    AcquireOptions { lock_options, details: None, deadline: to_time(deadline_ms), is_nested: false }
}

fn create_once_options(fingerprint: &str) -> AcquireOptions {
    let once = OnceOptions {
        ttl_ms: 60_000,
        fingerprint: fingerprint.to_owned(),
        reruns_unfinished: false,
        result: OnceResult::Unfinished,
    };
    let details = Some(Arc::new(Details { label: None, once: Some(once) }));
    AcquireOptions { details, ..create_options(EXCLUSIVE, LONG_WAIT_MS) }
}

impl Fixture {
    fn new() -> Self {
        let machine = StateMachine::new(Timeouts::new(ms(2000)), false, 1);
        Self { machine, now: to_time(0), tasks: SlotMap::with_key() }
    }

    /// Fires each timer at its own time.
    fn advance_to(&mut self, time_ms: u64) {
        for _ in 0..10_000 {
            let timeout = self.machine.get_next_timeout();
            self.now = self.now.max(timeout.min(to_time(time_ms)));
            if timeout > to_time(time_ms) {
                return;
            }
            self.machine.handle_timeout(self.now);
        }
        panic!("a timer fires without end");
    }

    fn try_add_waiter(&mut self, options: &AcquireOptions) -> Result<WaiterId, AcquireError> {
        self.machine.add_waiter(self.now, &"key".into(), options, self.tasks.insert(()))
    }

    fn add_waiter(&mut self, options: LockOptions, deadline_ms: u64) -> WaiterId {
        self.try_add_waiter(&create_options(options, deadline_ms)).unwrap()
    }

    fn poll_waiter(&mut self, waiter: WaiterId) -> Poll<Result<Arc<LockHandle>, AcquireError>> {
        self.machine.poll_waiter(self.now, waiter, &"name".into())
    }

    #[track_caller]
    fn take_handle(&mut self, waiter: WaiterId) -> Arc<LockHandle> {
        let Poll::Ready(Ok(handle)) = self.poll_waiter(waiter) else { panic!("no handle") };
        handle
    }

    #[track_caller]
    fn take_error(&mut self, waiter: WaiterId) -> AcquireError {
        let Poll::Ready(Err(error)) = self.poll_waiter(waiter) else { panic!("no error") };
        error
    }

    #[track_caller]
    fn acquire_lock(&mut self, options: LockOptions) -> Arc<LockHandle> {
        let waiter = self.add_waiter(options, LONG_WAIT_MS);
        self.answer_operation(GRANTED);
        self.take_handle(waiter)
    }

    fn release_unawaited(&mut self, handle: &Arc<LockHandle>) -> ReleaseStatus {
        self.machine.release_handle(self.now, handle, None)
    }

    #[track_caller]
    fn release_awaited(&mut self, handle: &Arc<LockHandle>) -> AckId {
        let status = self.machine.release_handle(self.now, handle, Some(self.tasks.insert(())));
        let ReleaseStatus::Pending(ack) = status else { panic!("the release is not pending") };
        ack
    }

    /// Asserts the number of operations since the last call.
    #[track_caller]
    fn take_operations<const COUNT: usize>(&mut self) -> [Operation; COUNT] {
        let operations: Vec<_> = self.machine.drain_operations().collect();
        operations.try_into().unwrap_or_else(|found| panic!("expected {COUNT}: {found:#?}"))
    }

    fn take_send_times(&mut self) -> Vec<u128> {
        self.machine.drain_operations().map(|it| (it.sent_at - to_time(0)).as_millis()).collect()
    }

    fn deliver_outcome(&mut self, operation: &Operation, outcome: Outcome) {
        self.machine.handle_outcome(self.now, operation, outcome);
    }

    #[track_caller]
    fn answer_operation(&mut self, outcome: Outcome) -> Operation {
        let [operation] = self.take_operations();
        self.deliver_outcome(&operation, outcome);
        operation
    }

    /// Answers `count` operations, each when it is sent, and returns their times.
    fn answer_repeatedly(&mut self, count: usize, outcome: &Outcome) -> Vec<u128> {
        let mut answer_next = || {
            while self.machine.operations.is_empty() {
                self.now = self.machine.get_next_timeout();
                assert!(self.now < to_time(LONG_WAIT_MS), "no further operation is sent");
                self.machine.handle_timeout(self.now);
            }
            (self.answer_operation(outcome.clone()).sent_at - to_time(0)).as_millis()
        };
        (0..count).map(|_| answer_next()).collect()
    }

    fn take_loss_causes(&mut self) -> Vec<&'static str> {
        let get_cause = |notice| match notice {
            Notice::Lost { cause, .. } => Some(cause),
            Notice::RenewalFailed { .. } => None,
        };
        self.machine.drain_notices().filter_map(get_cause).collect()
    }

    #[track_caller]
    fn assert_idle(&mut self) {
        let [] = self.take_operations();
        assert_eq!((self.machine.count_entries(), self.machine.count_acquisitions()), (0, 0));
        assert_eq!(self.machine.count_unflushed_releases(), 0);
        assert_eq!(self.machine.get_next_timeout(), MonotonicTime::NEVER);
    }
}
