//! The stack of locked bodies that the running code is inside.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock};
use tokio::task;

use crate::background;
use crate::driver::{Driver, LockHandles, LockSet};
use crate::protocol::LockOptions;
use crate::state::LockHandle;

thread_local! {
    static STACK: RefCell<Vec<StackEntry>> = const { RefCell::new(Vec::new()) };
    static STARTED_BODY_COUNT: Cell<u64> = const { Cell::new(0) };
}

/// A body on this thread's stack.
#[derive(Clone)]
pub(crate) struct StackEntry {
    pub frame: Arc<Frame>,
    pub is_blocking: bool,
    /// A body that drives a runtime has other tasks run on top of it, and they inherit nothing.
    task: Option<task::Id>,
}

/// One granted call.
pub(crate) struct Frame {
    pub driver: Arc<Driver>,
    /// Sorted by key, and never empty.
    pub handles: LockHandles,
    pub lock_options: LockOptions,
    /// It is the inner of two attributes on one function.
    pub is_stacked: bool,
    token: AtomicU64,
    /// For a call that re-entered: ends with the call, while `handles` stay held by its caller.
    reentry: Option<(Arc<LockHandle>, Weak<ReentryGuard>)>,
    /// One for each handle. Nested calls that run concurrently contend on them.
    reentry_locks: OnceLock<Box<[Arc<RwLock<()>>]>>,
    /// The number of nested calls that a loss of this lock must not cancel.
    shield_count: AtomicUsize,
}

/// Excludes the other nested calls that re-enter the same keys.
pub(crate) struct ReentryGuard {
    pub handle: Arc<LockHandle>,
    pub read_guards: Vec<OwnedRwLockReadGuard<()>>,
    pub write_guards: Vec<OwnedRwLockWriteGuard<()>>,
}

impl Drop for ReentryGuard {
    fn drop(&mut self) {
        let handle = self.handle.clone();
        handle.mark_ended();
        background::run_callback(move || handle.notify_ended());
    }
}

impl Frame {
    pub fn new(
        lock_set: &LockSet,
        reentry: Option<&Arc<ReentryGuard>>,
        token: u64,
        lock_options: LockOptions,
        is_stacked: bool,
    ) -> Self {
        Self {
            driver: lock_set.get_driver().clone(),
            handles: lock_set.get_handles().into(),
            lock_options,
            is_stacked,
            token: AtomicU64::new(token),
            reentry: reentry.map(|guard| (guard.handle.clone(), Arc::downgrade(guard))),
            reentry_locks: OnceLock::new(),
            shield_count: AtomicUsize::new(0),
        }
    }

    /// Returns the index of `key` in `handles`.
    pub fn find_key(&self, key: &str) -> Option<usize> {
        self.handles.binary_search_by(|handle| (*handle.key).cmp(key)).ok()
    }

    pub fn get_reentry_lock(&self, index: usize) -> Arc<RwLock<()>> {
        let create_locks = || self.handles.iter().map(|_| Arc::default()).collect();
        self.reentry_locks.get_or_init(create_locks)[index].clone()
    }

    /// `None` unless the call re-entered. The guard is gone once that call has ended.
    pub fn get_reentry_guard(&self) -> Option<&Weak<ReentryGuard>> {
        self.reentry.as_ref().map(|(_, guard)| guard)
    }

    pub fn get_token(&self) -> u64 {
        self.token.load(SeqCst)
    }

    pub fn raise_token(&self, token: u64) {
        self.token.fetch_max(token, SeqCst);
    }

    pub fn is_shielded(&self) -> bool {
        self.shield_count.load(Relaxed) > 0
    }

    pub fn is_held(&self) -> bool {
        let now = self.driver.now();
        !self.driver.is_inherited() && self.iter_handles().all(|handle| handle.is_held(now))
    }

    fn iter_handles(&self) -> impl Iterator<Item = &Arc<LockHandle>> {
        self.handles.iter().chain(self.reentry.iter().map(|(handle, _)| handle))
    }
}

/// While it exists, a loss of the frame's lock does not cancel the frame's body.
pub(crate) struct CancellationShield(Arc<Frame>);

impl CancellationShield {
    pub fn new(frame: Arc<Frame>) -> Self {
        frame.shield_count.fetch_add(1, Relaxed);
        Self(frame)
    }
}

impl Drop for CancellationShield {
    fn drop(&mut self) {
        self.0.shield_count.fetch_sub(1, Relaxed);
    }
}

/// Keeps a frame on this thread's stack, for nesting and [`current`].
pub(crate) struct EnteredFrame(());

impl EnteredFrame {
    pub fn new(frame: Arc<Frame>, is_blocking: bool) -> Self {
        let entry = StackEntry { frame, is_blocking, task: task::try_id() };
        let _ = STACK.try_with(|stack| stack.borrow_mut().push(entry));
        Self(())
    }
}

impl Drop for EnteredFrame {
    fn drop(&mut self) {
        let _ = STACK.try_with(|stack| stack.borrow_mut().pop());
    }
}

/// A view of a granted lock. It does not keep the lock, and may outlive it.
///
/// ```
/// use redislock_core::{LockError, current, redis_lock, testing};
///
/// #[redis_lock("order")]
/// fn settle(#[lock_param] order: u64) -> Result<String, LockError> {
///     let held = current().expect("the body runs under its lock");
///     assert!(held.is_held() && held.token() > 0);
///     Ok(held.key().to_owned())
/// }
///
/// assert_eq!(testing::client().scope_blocking(|| settle(7))?, "REDIS_LOCK_order_7");
/// # Ok::<(), LockError>(())
/// ```
#[derive(Clone)]
pub struct Held(pub(crate) Arc<Frame>);

impl Held {
    /// The full Redis key; of several, the lowest.
    #[must_use]
    pub fn key(&self) -> &str {
        &self.0.handles[0].key
    }

    /// All the full Redis keys, sorted.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.handles.iter().map(|handle| &*handle.key)
    }

    /// The fencing token: under 2^53, and greater than every earlier exclusive token of the key.
    ///
    /// It rises to the token of a nested call that locks one of these keys together with a new one.
    #[must_use]
    pub fn token(&self) -> u64 {
        self.0.get_token()
    }

    /// Whether the lock is still held, as far as this process can know. Once false, it stays false.
    #[must_use]
    pub fn is_held(&self) -> bool {
        self.0.is_held()
    }

    /// Resolves when the lock is lost or released.
    ///
    /// # Cancel safety
    /// Dropping the future has no effect.
    pub async fn lost(&self) {
        let (frame, now) = (&*self.0, self.0.driver.now());
        match (&frame.handles[..], &frame.reentry) {
            _ if frame.driver.is_inherited() => {}
            ([handle], None) => handle.wait_until_ended(now).await,
            _ => {
                let waits = frame.iter_handles().map(|handle| handle.wait_until_ended(now));
                waits.collect::<FuturesUnordered<_>>().next().await;
            }
        }
    }

    /// Whether [`LockClient::shutdown`](crate::LockClient::shutdown) has begun on this lock's client.
    #[must_use]
    pub fn is_stopping(&self) -> bool {
        self.0.driver.get_signals().shutdown_started.is_raised()
    }

    /// Resolves when [`LockClient::shutdown`](crate::LockClient::shutdown) has begun on this lock's
    /// client.
    ///
    /// # Cancel safety
    /// Dropping the future has no effect.
    pub async fn stopping(&self) {
        self.0.driver.get_signals().shutdown_started.wait_until_raised().await;
    }

    /// The first key that is no longer held, or else the lowest.
    pub(crate) fn find_lost_key(&self) -> &str {
        let now = self.0.driver.now();
        self.0.handles.iter().find(|it| !it.is_held(now)).map_or(self.key(), |it| &it.key)
    }
}

impl fmt::Debug for Held {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Held").field("key", &self.key()).field("token", &self.token()).finish()
    }
}

/// The innermost lock whose body is running here. Spawned tasks and threads inherit none.
#[must_use]
pub fn current() -> Option<Held> {
    get_enclosing_bodies().into_iter().next().map(|entry| Held(entry.frame))
}

/// The enclosing bodies of the current task, innermost first.
pub(crate) fn get_enclosing_bodies() -> Vec<StackEntry> {
    let collect_entries = |stack: &RefCell<Vec<StackEntry>>| {
        let stack = stack.borrow();
        stack.iter().rev().take_while(|entry| entry.task == task::try_id()).cloned().collect()
    };
    STACK.try_with(collect_entries).unwrap_or_default()
}

/// The number of locked bodies that have started on this thread. A caller that compares it before
/// and after a poll detects whether that poll entered a locked body.
#[cfg(any(feature = "axum", feature = "actix-web"))]
pub(crate) fn get_started_body_count() -> u64 {
    STARTED_BODY_COUNT.get()
}

pub(crate) fn count_started_body() {
    STARTED_BODY_COUNT.set(STARTED_BODY_COUNT.get().wrapping_add(1));
}
