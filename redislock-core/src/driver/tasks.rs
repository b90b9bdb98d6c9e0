//! Starts a driver, and its tasks that fire timers and send through the backend.

use std::borrow::Cow;
use std::mem;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use slotmap::SlotMap;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::direct::DirectConnections;
use super::exit;
use super::shared::{Driver, Shared};
use super::signals::ShutdownSignals;
use crate::backend::{Backend, Listener};
use crate::background::{self, Process};
use crate::config::Config;
use crate::error::LockError;
use crate::protocol::{Action, Operation, Outcome, Push, Timeouts, script};
use crate::state::StateMachine;
use crate::telemetry::{self, IncidentKind};
use crate::time::{Clock, MonotonicTime, TokioClock, ms};

const MAX_SLEEP: Duration = Duration::from_secs(3600);
/// How late a test runtime may be with a timer before the background thread fires it.
const TEST_RUNTIME_STALL_TIMEOUT: Duration = ms(10);

impl Driver {
    pub fn start(
        config: &Config,
        clock: Clock,
        build_backend: impl FnOnce(Weak<dyn Listener>) -> Box<dyn Backend>,
    ) -> Result<Arc<Self>, LockError> {
        let (runtime, timeouts) =
            (background::get_runtime()?, Timeouts::new(config.command_timeout));
        let shared = Shared {
            machine: StateMachine::new(timeouts, config.interop.is_some(), fastrand::u64(..)),
            wakers: SlotMap::with_key(),
            direct_connections: DirectConnections::new(config.get_redacted_url(), timeouts.command),
            background_outbox: Vec::new(),
            scheduled_wakeup: MonotonicTime::PAST,
            is_closed: false,
        };
        let driver = Arc::new_cyclic(|driver: &Weak<Self>| Self {
            this: driver.clone(),
            shared: Mutex::new(shared),
            backend: build_backend(driver.clone()),
            clock,
            timeouts,
            process: Process::current(),
            signals: ShutdownSignals::default(),
            has_work: Notify::new(),
            releases_flushed: Condvar::new(),
        });
        let main_task = driver.clone().run_main_task();
        match &driver.clock {
            Clock::System => drop(runtime.spawn(main_task)),
            Clock::Tokio(clock) => {
                let main_task = clock.runtime.spawn(main_task);
                runtime.spawn(driver.clone().back_up_test_runtime(clock.clone(), main_task));
            }
        }
        exit::register_driver(&driver);
        Ok(driver)
    }

    /// Runs `work`, which calls the backend, on the background thread. A `memory://` store needs no
    /// such thread, and a paused clock would jump ahead while the caller waited for it.
    pub async fn run_backend_call<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, LockError>> + Send + 'static,
    ) -> Result<T, LockError> {
        if self.backend.is_in_memory() { work.await } else { background::run_future(work).await }
    }

    /// Logs a wait that timed out, with the key's holders, if the rate limit allows.
    #[expect(clippy::ptr_arg, reason = "a borrowed name is cloned without a copy")]
    pub fn report_wait_timeout(self: &Arc<Self>, name: &Cow<'static, str>, key: &str) {
        if !tracing::enabled!(tracing::Level::WARN)
            || !telemetry::is_warning_due(IncidentKind::WaitTimedOut, name)
        {
            return;
        }
        let Ok(runtime) = background::get_runtime() else { return };
        let (driver, name, key) = (self.clone(), name.clone(), Arc::<str>::from(key));
        runtime.spawn(async move {
            let inspect = [Operation::unowned(key.clone(), Action::Inspect)];
            let holder = match driver.backend.execute(&inspect).await.pop() {
                Some(Outcome::Found(info)) => info.holders.first().map(ToString::to_string),
                _ => None,
            };
            telemetry::defer(move || {
                let (lock, key, holder) = (&*name, &*key, holder.as_deref().unwrap_or("unknown"));
                tracing::warn!(lock, key, holder, "timed out waiting for a busy lock");
            });
        });
    }

    async fn run_main_task(self: Arc<Self>) {
        loop {
            let has_work = self.has_work.notified();
            self.fire_timers();
            let (mut operations, wakeup_at) = {
                let mut shared = self.shared.lock();
                if shared.is_finished() {
                    return;
                }
                shared.scheduled_wakeup = shared.get_next_timeout();
                (mem::take(&mut shared.background_outbox), shared.scheduled_wakeup)
            };
            script::sort_operations(&mut operations);
            for batch in self.backend.split_batches(operations) {
                let driver = self.clone();
                tokio::spawn(async move {
                    let outcomes = driver.backend.execute(&batch).await;
                    driver.apply_event(|shared, now| shared.handle_outcomes(now, &batch, outcomes));
                });
            }
            match wakeup_at - self.now() {
                // A paused clock would jump to any timer, however distant.
                _ if wakeup_at == MonotonicTime::NEVER => has_work.await,
                Duration::ZERO => tokio::task::yield_now().await,
                delay => drop(timeout(delay.min(MAX_SLEEP), has_work).await),
            }
        }
    }

    /// Fires the timers of a test client whose runtime is blocked by a synchronous call or dropped.
    /// Such a runtime cannot advance a paused clock either, so real time is added to it.
    async fn back_up_test_runtime(
        self: Arc<Self>,
        clock: Arc<TokioClock>,
        main_task: JoinHandle<()>,
    ) {
        let mut expired_timeout = None;
        while !self.shared.lock().is_finished() {
            let is_stalled = || clock.has_blocked_thread() || main_task.is_finished();
            let stalled_at = is_stalled().then(|| clock.now());
            sleep(TEST_RUNTIME_STALL_TIMEOUT).await;
            if is_stalled() && stalled_at == Some(clock.now()) {
                clock.add_offset(TEST_RUNTIME_STALL_TIMEOUT);
                self.has_work.notify_waiters();
            }
            let next_timeout = self.shared.lock().get_next_timeout();
            if expired_timeout == Some(next_timeout) {
                self.fire_timers();
            }
            expired_timeout = (next_timeout <= self.now()).then_some(next_timeout);
        }
    }

    fn fire_timers(&self) {
        self.apply_event(|shared, now| {
            // The main task computes its next wake-up afterwards, and needs no notification.
            if matches!(self.clock, Clock::System) {
                shared.scheduled_wakeup = MonotonicTime::PAST;
            }
            while let Some(id) = shared.direct_connections.find_stalled_connection(now) {
                shared.close_direct_connection(now, id);
            }
            shared.machine.handle_timeout(now);
        });
    }
}

impl Listener for Driver {
    fn handle_push(&self, push: Push) {
        if !self.is_inherited() {
            self.apply_event(|shared, now| shared.machine.handle_push(now, push));
        }
    }

    fn handle_reconnect(&self) {
        self.apply_event(|shared, now| shared.machine.handle_reconnect(now));
    }

    fn handle_server_change(&self, is_affected: &dyn Fn(&str) -> bool) {
        self.apply_event(|shared, now| shared.machine.handle_server_change(now, is_affected));
    }

    fn repeat_releases(self: Arc<Self>, releases: Vec<Operation>) {
        self.apply_event(|shared, now| {
            releases.iter().for_each(|release| shared.machine.repeat_release(now, release));
        });
    }
}
