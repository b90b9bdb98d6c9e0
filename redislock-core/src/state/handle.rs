//! One caller's ownership of one key, readable without the driver's mutex.

use std::borrow::Cow;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use tokio::sync::Notify;

use super::ids::AcquisitionId;
use crate::protocol::{Mode, OnceResult};
use crate::time::MonotonicTime;

const ENDED: u64 = 0;

#[derive(Debug)]
pub(crate) struct LockHandle {
    pub key: Arc<str>,
    /// The lock's name, for telemetry.
    pub name: Cow<'static, str>,
    pub token: u64,
    pub(super) mode: Mode,
    pub(super) acquisition: AcquisitionId,
    /// When the lease may have expired. Once `ENDED`, it never changes.
    deadline: AtomicU64,
    /// The guards that keep the key locked: the first, and those that re-entered or retained it.
    owner_count: AtomicUsize,
    /// The holder has used a token above those reserved for local handoffs.
    has_raised_token: AtomicBool,
    /// A guard was returned to the caller, so `hold_at_least`, `every` and `once` apply.
    is_used: AtomicBool,
    has_body: AtomicBool,
    once_result: OnceLock<Box<OnceResult>>,
    ended: Notify,
}

impl LockHandle {
    pub(super) fn new(
        key: Arc<str>,
        name: Cow<'static, str>,
        mode: Mode,
        acquisition: AcquisitionId,
        token: u64,
        deadline: MonotonicTime,
    ) -> Self {
        Self {
            key,
            name,
            token,
            mode,
            acquisition,
            deadline: AtomicU64::new(deadline.0),
            owner_count: AtomicUsize::new(1),
            has_raised_token: AtomicBool::new(false),
            is_used: AtomicBool::new(false),
            has_body: AtomicBool::new(false),
            once_result: OnceLock::new(),
            ended: Notify::new(),
        }
    }

    /// A handle that belongs to no acquisition and is valid until [`Self::mark_ended`].
    pub fn new_detached(key: Arc<str>) -> Self {
        let acquisition = AcquisitionId::default();
        Self::new(key, "".into(), Mode::EXCLUSIVE, acquisition, 0, MonotonicTime::NEVER)
    }

    /// Once false, always false: a late renewal cannot extend a handle that was seen as expired.
    pub fn is_held(&self, now: MonotonicTime) -> bool {
        let expire = |deadline| (deadline <= now.0).then_some(ENDED);
        self.deadline.try_update(SeqCst, SeqCst, expire).is_err()
    }

    pub(super) fn extend_deadline(&self, deadline: MonotonicTime) {
        let extend = |current: u64| (current != ENDED).then_some(current.max(deadline.0));
        let _ = self.deadline.try_update(AcqRel, Acquire, extend);
    }

    /// Must be followed by [`Self::notify_ended`].
    pub fn mark_ended(&self) {
        self.deadline.store(ENDED, SeqCst);
    }

    /// Runs wakers, so the driver's mutex must not be held.
    pub fn notify_ended(&self) {
        self.ended.notify_waiters();
    }

    /// Resolves when the key is lost or released.
    pub async fn wait_until_ended(&self, now: MonotonicTime) {
        let ended = self.ended.notified();
        if self.is_held(now) {
            ended.await;
        }
    }

    /// Returns false if the last owner has already been removed.
    pub fn add_owner(&self) -> bool {
        let increment = |count| (count > 0).then_some(count + 1);
        self.owner_count.try_update(AcqRel, Acquire, increment).is_ok()
    }

    /// Returns whether it was the last owner.
    pub fn remove_owner(&self) -> bool {
        self.owner_count.fetch_sub(1, AcqRel) == 1
    }

    pub fn mark_used(&self) {
        self.is_used.store(true, Release);
    }

    pub(super) fn is_used(&self) -> bool {
        self.is_used.load(Acquire)
    }

    /// Call it before the `is_held` check that precedes the body.
    pub fn mark_body_started(&self) {
        self.has_body.store(true, SeqCst);
    }

    pub(super) fn has_body(&self) -> bool {
        self.has_body.load(SeqCst)
    }

    pub fn mark_token_raised(&self) {
        self.has_raised_token.store(true, Release);
    }

    pub(super) fn has_raised_token(&self) -> bool {
        self.has_raised_token.load(Acquire)
    }

    pub fn set_once_result(&self, result: OnceResult) {
        let _ = self.once_result.set(Box::new(result));
    }

    pub(super) fn get_once_result(&self) -> Option<&OnceResult> {
        self.once_result.get().map(|result| &**result)
    }
}

#[cfg(test)]
impl LockHandle {
    pub fn get_redis_id(&self) -> u64 {
        slotmap::Key::data(&self.acquisition).as_ffi()
    }

    /// `MonotonicTime::PAST` once the handle has ended.
    pub fn get_deadline(&self) -> MonotonicTime {
        MonotonicTime(self.deadline.load(SeqCst))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_deadline_only_rises_and_an_observed_expiry_is_final() {
        let (id, deadline) = (AcquisitionId::default(), MonotonicTime(10));
        let handle = LockHandle::new("key".into(), "".into(), Mode::EXCLUSIVE, id, 1, deadline);
        handle.extend_deadline(MonotonicTime(20));
        handle.extend_deadline(MonotonicTime(15));
        assert!(handle.is_held(MonotonicTime(19)) && !handle.is_held(MonotonicTime(20)));
        handle.extend_deadline(MonotonicTime(30));
        assert!(!handle.is_held(MonotonicTime(19)));
    }

    #[test]
    fn no_owner_is_added_after_the_last_is_removed() {
        let handle = LockHandle::new_detached("key".into());
        assert!(handle.add_owner());
        assert_eq!([handle.remove_owner(), handle.remove_owner()], [false, true]);
        assert!(!handle.add_owner());
    }

    #[test]
    fn a_wait_resolves_when_the_handle_ends() {
        let handle = LockHandle::new_detached("key".into());
        let mut wait = Box::pin(handle.wait_until_ended(MonotonicTime(1)));
        assert_eq!(wait.as_mut().now_or_never(), None);
        handle.mark_ended();
        handle.notify_ended();
        assert_eq!(wait.now_or_never(), Some(()));
        assert_eq!(handle.wait_until_ended(MonotonicTime(1)).now_or_never(), Some(()));
    }
}
