//! Runs wakers, which are foreign code, without risk to the background thread.
//!
//! The wakers of tokio and of the blocking API neither block nor panic, and are called directly.
//! Any other goes to a pool that gains a thread whenever its queue stops moving.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::task::{Poll, RawWakerVTable, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot;
use tokio::task::coop;

use super::process::ProcessLocal;
use super::thread::{get_runtime, is_current_thread};
use crate::error::LockError;
use crate::time::ms;

const STALL_TIMEOUT: Duration = ms(10);
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_THREADS: usize = 512;

static POOL: ProcessLocal<Pool> = ProcessLocal::new();
static TRUSTED_VTABLES: OnceLock<Vec<RawWakerVTable>> = OnceLock::new();

#[derive(Default)]
struct Pool {
    state: Mutex<PoolState>,
}

#[derive(Default)]
struct PoolState {
    callbacks: VecDeque<Box<dyn FnOnce() + Send>>,
    /// Idle threads park instead of waiting on a `parking_lot` condition variable, whose global
    /// wait table a forked child would inherit with dangling entries.
    idle_threads: Vec<Thread>,
    thread_count: usize,
    started_count: u64,
    is_monitored: bool,
}

pub(crate) fn wake_task(waker: Waker) {
    if TRUSTED_VTABLES.get().is_some_and(|trusted| trusted.contains(waker.vtable())) {
        waker.wake();
    } else {
        run_callback(move || waker.wake());
    }
}

/// Runs `callback` on this thread, or in the pool if this is the background thread. A panic in it
/// is contained.
pub(crate) fn run_callback(callback: impl FnOnce() + Send + 'static) {
    if !is_current_thread() {
        return drop(catch_unwind(AssertUnwindSafe(callback)));
    }
    let pool = POOL.get_or_init(Pool::default);
    let mut state = pool.state.lock();
    state.callbacks.push_back(Box::new(callback));
    if let Some(idle_thread) = state.idle_threads.pop() {
        idle_thread.unpark();
    } else if state.thread_count == 0 {
        pool.add_thread(&mut state);
    }
    if !std::mem::replace(&mut state.is_monitored, true) {
        tokio::spawn(pool.monitor_queue());
    }
}

/// Runs `work` on the background thread. The result can be awaited from any executor.
pub(crate) async fn run_future<T: Send + 'static>(
    work: impl Future<Output = Result<T, LockError>> + Send + 'static,
) -> Result<T, LockError> {
    let (runtime, (sender, receiver)) = (get_runtime()?, oneshot::channel());
    let task = runtime.spawn(work);
    runtime.spawn(async move {
        let result = task.await.unwrap_or_else(|it| Err(LockError::unavailable(it.to_string())));
        run_callback(move || drop(sender.send(result)));
    });
    // A blocked caller inside a tokio task cannot yield to renew that task's budget.
    let result = coop::unconstrained(receiver).await;
    result.map_err(|_| LockError::unavailable("the background thread has stopped"))?
}

impl Pool {
    fn add_thread(&'static self, state: &mut PoolState) {
        let builder = thread::Builder::new().name("redislock-wake".into());
        if state.thread_count < MAX_THREADS && builder.spawn(|| self.run_worker()).is_ok() {
            state.thread_count += 1;
        }
    }

    fn run_worker(&self) {
        TRUSTED_VTABLES.get().is_none().then(record_trusted_vtables);
        let mut state = self.state.lock();
        loop {
            if let Some(callback) = state.callbacks.pop_front() {
                state.started_count += 1;
                MutexGuard::unlocked(&mut state, || drop(catch_unwind(AssertUnwindSafe(callback))));
                continue;
            }
            let current_thread = thread::current();
            state.idle_threads.push(current_thread.clone());
            MutexGuard::unlocked(&mut state, || thread::park_timeout(IDLE_TIMEOUT));
            let idle_count = state.idle_threads.len();
            state.idle_threads.retain(|idle| idle.id() != current_thread.id());
            if state.idle_threads.len() < idle_count && state.callbacks.is_empty() {
                state.thread_count -= 1;
                return;
            }
        }
    }

    async fn monitor_queue(&'static self) {
        loop {
            let started_count = self.state.lock().started_count;
            tokio::time::sleep(STALL_TIMEOUT).await;
            let mut state = self.state.lock();
            if state.callbacks.is_empty() {
                state.is_monitored = false;
                return;
            }
            if state.started_count == started_count {
                self.add_thread(&mut state);
            }
        }
    }
}

/// Samples the waker of a tokio task, of both kinds of tokio `block_on`, and of the blocking API.
fn record_trusted_vtables() {
    let sample = || poll_fn(|cx| Poll::Ready(*cx.waker().clone().vtable()));
    let Ok(runtime) = tokio::runtime::Builder::new_current_thread().build() else { return };
    let mut vtables = vec![
        runtime.block_on(sample()),
        runtime.handle().block_on(sample()),
        futures_lite::future::block_on(sample()),
    ];
    vtables.extend(runtime.block_on(runtime.spawn(sample())));
    let _ = TRUSTED_VTABLES.set(vtables);
}
