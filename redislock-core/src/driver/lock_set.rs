//! The set of keys that one caller has locked.

use std::borrow::Cow;
use std::future::poll_fn;
use std::mem;
use std::sync::Arc;

use smallvec::SmallVec;

use super::shared::{Driver, Origin};
use super::waits::PendingWait;
use crate::background;
use crate::state::{AckStatus, AcquireError, AcquireOptions, LockHandle, ReleaseStatus};

pub(crate) type LockHandles = SmallVec<Arc<LockHandle>, 1>;

pub(crate) struct Rejection {
    pub key: Arc<str>,
    pub error: AcquireError,
}

/// Dropping it releases its keys in the background.
pub(crate) struct LockSet {
    driver: Arc<Driver>,
    handles: LockHandles,
}

impl LockSet {
    pub fn new(driver: Arc<Driver>) -> Self {
        Self { driver, handles: LockHandles::new() }
    }

    pub fn get_driver(&self) -> &Arc<Driver> {
        &self.driver
    }

    pub fn get_handles(&self) -> &[Arc<LockHandle>] {
        &self.handles
    }

    /// Requests all `keys` at once, keeps those that it gets, and returns the others.
    #[expect(clippy::ptr_arg, reason = "a borrowed name is cloned without a copy")]
    pub async fn acquire_keys(
        &mut self,
        keys: &[Arc<str>],
        options: &AcquireOptions,
        name: &Cow<'static, str>,
        origin: Origin,
    ) -> Vec<Rejection> {
        let (mut wait, mut rejections) = (PendingWait::new(&self.driver), Vec::new());
        poll_fn(|cx| {
            wait.poll_step(cx, origin, |machine, now, new_task, entries| {
                let mut reject = |index: usize, error| {
                    rejections.push(Rejection { key: keys[index].clone(), error });
                };
                if let Some(task) = new_task {
                    for (index, key) in keys.iter().enumerate() {
                        match machine.add_waiter(now, key, options, task) {
                            Ok(waiter) => entries.waiters.push((index, waiter)),
                            Err(error) => reject(index, error),
                        }
                    }
                }
                entries.poll_waiters(machine, now, name, |index, result| match result {
                    Ok(handle) => self.handles.push(handle),
                    Err(error) => reject(index, error),
                });
            })
        })
        .await;
        if self.driver.is_inherited() {
            let reject =
                |key: &Arc<str>| Rejection { key: key.clone(), error: AcquireError::ShuttingDown };
            return keys.iter().map(reject).collect();
        }
        rejections
    }

    /// Becomes one more owner of another call's handle. Returns false if that has been released.
    pub fn share_handle(&mut self, handle: &Arc<LockHandle>) -> bool {
        let is_shared = handle.add_owner();
        if is_shared {
            self.handles.push(handle.clone());
        }
        is_shared
    }

    pub fn append_set(&mut self, mut other: Self) {
        self.handles.extend(mem::take(&mut other.handles));
    }

    /// Releases the keys that `is_selected` picks, in the background.
    pub fn release_matching(&mut self, origin: Origin, is_selected: impl Fn(&LockHandle) -> bool) {
        let (selected, kept) =
            mem::take(&mut self.handles).into_iter().partition(|it| is_selected(it));
        self.handles = selected;
        self.release_in_background(origin);
        self.handles = kept;
    }

    pub fn sort_by_key(&mut self) {
        self.handles.sort_unstable_by(|first, second| first.key.cmp(&second.key));
    }

    /// Makes `token` valid for every key, so that each key's later tokens exceed it.
    pub async fn raise_tokens(&self, token: u64, origin: Origin) -> AckStatus {
        let outdated = self.handles.iter().filter(|handle| handle.token < token);
        outdated.clone().for_each(|handle| handle.mark_token_raised());
        let (mut wait, mut worst_status) = (PendingWait::new(&self.driver), AckStatus::Done);
        if self.driver.backend.has_single_counter() {
            return worst_status;
        }
        poll_fn(|cx| {
            wait.poll_step(cx, origin, |machine, now, new_task, entries| {
                if let Some(task) = new_task {
                    let raise = |it: &Arc<_>| (0, machine.raise_token(now, it, token, task));
                    entries.acks.extend(outdated.clone().map(raise));
                }
                entries.poll_acks(machine, |_, status| worst_status = worst_status.max(status));
            })
        })
        .await;
        worst_status
    }

    /// Releases all keys and waits for Redis to confirm it. Returns a key that had been lost.
    pub async fn release_confirmed(&mut self, origin: Origin) -> Option<Arc<str>> {
        let (mut wait, mut lost_key) = (PendingWait::new(&self.driver), None);
        let mut released = LockHandles::new();
        poll_fn(|cx| {
            let mut is_first_poll = false;
            let poll = wait.poll_step(cx, origin, |machine, now, new_task, entries| {
                is_first_poll = new_task.is_some();
                for handle in mem::take(&mut self.handles) {
                    let status = match handle.remove_owner() {
                        true => machine.release_handle(now, &handle, new_task),
                        false if handle.is_held(now) => continue,
                        false => ReleaseStatus::Lost,
                    };
                    match status {
                        ReleaseStatus::Done => {}
                        ReleaseStatus::Pending(ack) => entries.acks.push((released.len(), ack)),
                        ReleaseStatus::Lost => lost_key = Some(handle.key.clone()),
                    }
                    released.push(handle);
                }
                entries.poll_acks(machine, |index, status| {
                    if status == AckStatus::Lost {
                        lost_key = Some(released[index].key.clone());
                    }
                });
            });
            if is_first_poll {
                released.iter().cloned().for_each(notify_ended);
            }
            poll
        })
        .await;
        lost_key
    }

    pub fn release_in_background(&mut self, origin: Origin) {
        if self.handles.is_empty() || self.driver.is_inherited() {
            return;
        }
        let mut released = mem::take(&mut self.handles);
        released.retain(|handle| handle.remove_owner());
        if !released.is_empty() {
            self.driver.apply_caller_event(origin, |shared, now| {
                for handle in &released {
                    shared.machine.release_handle(now, handle, None);
                }
            });
            released.into_iter().for_each(notify_ended);
        }
    }
}

impl Drop for LockSet {
    fn drop(&mut self) {
        self.release_in_background(Origin::Background);
    }
}

fn notify_ended(handle: Arc<LockHandle>) {
    background::run_callback(move || handle.notify_ended());
}
