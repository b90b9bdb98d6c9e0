//! Calls inside a locked body: they re-enter the keys that an enclosing call holds.

use std::sync::Arc;

use futures_lite::future;
use tokio::task::coop;

use crate::driver::{Driver, LockSet, Origin, Rejection};
use crate::protocol::Mode;
use crate::scope::{Frame, ReentryGuard, StackEntry};
use crate::state::{AcquireError, AcquireOptions, LockHandle};

/// A call's keys, divided by whether an enclosing call holds them.
#[derive(Default)]
pub(crate) struct NestedKeys {
    pub new_keys: Vec<Arc<str>>,
    /// The innermost frame that holds each key, and the key's index there. Sorted by key.
    inherited: Vec<(Arc<Frame>, usize)>,
}

impl NestedKeys {
    /// Rejects a call that could only wait for its own caller. `enclosing` is innermost first.
    pub fn classify_keys(
        keys: &[Arc<str>],
        enclosing: &[StackEntry],
        options: &AcquireOptions,
        reentrant: Option<bool>,
        origin: Origin,
    ) -> Result<Self, Rejection> {
        let mut nested = Self::default();
        for key in keys {
            let find_key =
                |(depth, entry): (_, &StackEntry)| Some((depth, entry.frame.find_key(key)?));
            let Some((depth, index)) = enclosing.iter().enumerate().find_map(find_key) else {
                nested.new_keys.push(key.clone());
                continue;
            };
            let frame = &enclosing[depth].frame;
            let is_async =
                origin == Origin::Task && !enclosing[..=depth].iter().any(|it| it.is_blocking);
            if !(reentrant.unwrap_or(is_async) && is_covered_by(options, frame)) {
                return Err(Rejection { key: key.clone(), error: AcquireError::Busy });
            }
            nested.inherited.push((frame.clone(), index));
        }
        Ok(nested)
    }

    /// Waits until no conflicting nested call uses the inherited keys.
    pub async fn lock_inherited_keys(
        &self,
        driver: &Arc<Driver>,
        options: &AcquireOptions,
    ) -> Result<Option<Arc<ReentryGuard>>, Rejection> {
        let Some(first) = self.iter_handles().next() else { return Ok(None) };
        let handle = Arc::new(LockHandle::new_detached(first.key.clone()));
        let mut guard = ReentryGuard { handle, read_guards: Vec::new(), write_guards: Vec::new() };
        for (frame, index) in &self.inherited {
            let lock = frame.get_reentry_lock(*index);
            let locking = async {
                match options.lock_options.mode {
                    Mode::Shared => guard.read_guards.push(lock.read_owned().await),
                    Mode::Permits(_) => guard.write_guards.push(lock.write_owned().await),
                }
                Ok(())
            };
            let timeout = async {
                driver.sleep_until(options.deadline).await;
                Err(Rejection { key: frame.handles[*index].key.clone(), error: AcquireError::Busy })
            };
            // An exhausted task budget must not make a free lock look busy.
            coop::unconstrained(future::or(locking, timeout)).await?;
        }
        Ok(Some(Arc::new(guard)))
    }

    /// Adds the inherited handles to `lock_set`. Returns false if one is no longer held.
    pub fn share_handles(&self, lock_set: &mut LockSet) -> bool {
        let now = lock_set.get_driver().now();
        self.iter_handles().all(|handle| lock_set.share_handle(handle) && handle.is_held(now))
    }

    pub fn get_inherited_token(&self) -> u64 {
        self.inherited.iter().map(|(frame, _)| frame.get_token()).max().unwrap_or_default()
    }

    /// The enclosing frames that must adopt `token`, so that no key's token falls when the nested
    /// call returns: those with an inherited key, and those that share a key with one of these.
    pub fn find_outdated_frames(&self, enclosing: &[StackEntry], token: u64) -> Vec<Arc<Frame>> {
        let frames = enclosing.iter().map(|entry| entry.frame.clone());
        let mut candidates: Vec<_> = frames.filter(|frame| frame.get_token() < token).collect();
        let (mut outdated, mut handles) =
            (Vec::new(), Vec::from_iter(self.iter_handles().cloned()));
        while let Some(handle) = handles.pop() {
            for frame in candidates.extract_if(.., |frame| frame.find_key(&handle.key).is_some()) {
                handles.extend(frame.handles.iter().cloned());
                outdated.push(frame);
            }
        }
        outdated
    }

    fn iter_handles(&self) -> impl Iterator<Item = &Arc<LockHandle>> {
        self.inherited.iter().map(|(frame, index)| &frame.handles[*index])
    }
}

/// Whether the lock of `frame` already guarantees everything that `options` ask for.
fn is_covered_by(options: &AcquireOptions, frame: &Frame) -> bool {
    let (outer, inner) = (&frame.lock_options, &options.lock_options);
    let is_mode_covered = match (outer.mode, inner.mode) {
        (Mode::Shared | Mode::EXCLUSIVE, Mode::Shared) => true,
        (Mode::Permits(outer), Mode::Permits(inner)) => outer <= inner,
        _ => false,
    };
    is_mode_covered
        && inner.hold_at_least_ms <= outer.hold_at_least_ms
        && [0, outer.period_ms].contains(&inner.period_ms)
        && options.details.as_ref().is_none_or(|details| details.once.is_none())
}
