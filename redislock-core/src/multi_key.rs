//! Locks several keys, all or none, without deadlock.
//!
//! Each round tries all missing keys at once, and then waits for the busy ones in ascending order.
//! While it waits, it keeps only lower keys, so waits cannot form a cycle. It keeps those for a
//! limited time, so one stuck key does not block the callers of the others. In the first round that
//! time counts from the start of the call, so calls that queue behind each other do not add up.
//! Then it counts from the oldest grant, and grows whenever it ends a round's progress, so a call on
//! contended keys succeeds.

use std::borrow::Cow;
use std::pin::pin;
use std::slice;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Either, select};

use crate::driver::{LockSet, Origin, Rejection};
use crate::protocol::LockOptions;
use crate::state::{AcquireError, AcquireOptions};
use crate::time::{MonotonicTime, ms};

const FIRST_ROUND_HOLD_LIMIT: Duration = ms(25);
const MIN_HOLD_LIMIT: Duration = ms(100);
const HOLD_LIMIT_FACTOR: u32 = 4;

/// `keys` are sorted and distinct, and `lock_set` is empty.
#[expect(clippy::ptr_arg, reason = "a borrowed name is cloned without a copy")]
pub(crate) async fn acquire_all_keys(
    lock_set: &mut LockSet,
    keys: &[Arc<str>],
    options: &AcquireOptions,
    name: &Cow<'static, str>,
    origin: Origin,
) -> Result<(), Rejection> {
    if keys.len() <= 1 {
        return lock_set.acquire_keys(keys, options, name, origin).await.pop().map_or(Ok(()), Err);
    }
    let mut call = MultiKeyCall { lock_set, options, name, origin, held_since: None };
    let result = call.run_rounds(keys).await;
    if matches!(result, Err(Rejection { error: AcquireError::Busy, .. })) {
        lock_set.release_confirmed(origin).await;
    }
    result
}

struct MultiKeyCall<'a> {
    lock_set: &'a mut LockSet,
    options: &'a AcquireOptions,
    name: &'a Cow<'static, str>,
    origin: Origin,
    /// When the oldest key in `lock_set` was granted.
    held_since: Option<MonotonicTime>,
}

impl MultiKeyCall<'_> {
    async fn run_rounds(&mut self, keys: &[Arc<str>]) -> Result<(), Rejection> {
        let max_hold_limit = get_max_hold_limit(&self.options.lock_options);
        let mut hold_limit = FIRST_ROUND_HOLD_LIMIT.min(max_hold_limit);
        let mut first_round_start = Some(self.lock_set.get_driver().now());
        loop {
            let mut rejections = self.try_missing_keys(keys).await;
            // An error is reported before a busy key, and a lower key before a higher one.
            let rank =
                |it: &Rejection| (is_retryable(&it.error), matches!(it.error, AcquireError::Busy));
            let Some(index) = (0..rejections.len()).min_by_key(|it| rank(&rejections[*it])) else {
                return Ok(());
            };
            let now = self.lock_set.get_driver().now();
            if !is_retryable(&rejections[index].error) || self.options.deadline <= now {
                return Err(rejections.swap_remove(index));
            }
            self.lock_set.release_matching(self.origin, |it| it.key >= rejections[0].key);
            let round_start = first_round_start.take();
            let mut has_reached_limit = round_start.is_some();
            for Rejection { key, .. } in &rejections {
                has_reached_limit |= self
                    .wait_for_key(key, round_start.or(self.held_since).map(|it| it + hold_limit))
                    .await?;
            }
            if has_reached_limit {
                let grown = hold_limit.saturating_mul(HOLD_LIMIT_FACTOR).max(MIN_HOLD_LIMIT);
                hold_limit = grown.min(max_hold_limit);
            }
        }
    }

    /// Makes one attempt on each key that is not held. Returns the failures, sorted by key.
    async fn try_missing_keys(&mut self, keys: &[Arc<str>]) -> Vec<Rejection> {
        let driver = self.lock_set.get_driver().clone();
        self.lock_set.sort_by_key();
        let handles = self.lock_set.get_handles();
        let is_missing = |key: &&Arc<str>| handles.binary_search_by(|it| it.key.cmp(key)).is_err();
        let missing_keys: Vec<_> = keys.iter().filter(is_missing).cloned().collect();
        let options = AcquireOptions { deadline: driver.now(), ..self.options.clone() };
        self.held_since.get_or_insert(options.deadline);
        let mut rejections =
            self.lock_set.acquire_keys(&missing_keys, &options, self.name, self.origin).await;
        let now = driver.now();
        let lost = self.lock_set.get_handles().iter().filter(|handle| !handle.is_held(now));
        rejections
            .extend(lost.map(|it| Rejection { key: it.key.clone(), error: AcquireError::Busy }));
        rejections.sort_unstable_by(|first, second| first.key.cmp(&second.key));
        rejections
    }

    /// Waits for `key` and adds it to the set. Returns whether the others were released at `release_at`.
    async fn wait_for_key(
        &mut self,
        key: &Arc<str>,
        release_at: Option<MonotonicTime>,
    ) -> Result<bool, Rejection> {
        let driver = self.lock_set.get_driver().clone();
        let mut awaited = LockSet::new(driver.clone());
        let mut has_reached_limit = false;
        let mut rejections = {
            let keys = slice::from_ref(key);
            let mut acquiring =
                pin!(awaited.acquire_keys(keys, self.options, self.name, self.origin));
            match release_at.filter(|_| !self.lock_set.get_handles().is_empty()) {
                None => acquiring.await,
                Some(release_at) => {
                    match select(&mut acquiring, pin!(driver.sleep_until(release_at))).await {
                        Either::Left((rejections, _)) => rejections,
                        Either::Right(((), acquiring)) => {
                            has_reached_limit = true;
                            self.lock_set.release_in_background(self.origin);
                            acquiring.await
                        }
                    }
                }
            }
        };
        if self.lock_set.get_handles().is_empty() {
            self.held_since = Some(driver.now());
        }
        self.lock_set.append_set(awaited);
        rejections.pop().map_or(Ok(has_reached_limit), Err)
    }
}

fn is_retryable(error: &AcquireError) -> bool {
    match error {
        AcquireError::Failed(error) => !error.is_final(),
        error => matches!(error, AcquireError::Busy | AcquireError::Timeout),
    }
}

/// The time of a timed lock runs from its grant, so at most a third of it is spent on waiting.
fn get_max_hold_limit(options: &LockOptions) -> Duration {
    let unrenewed_lease_ms = if options.watchdog { 0 } else { options.lease_ms };
    let limits = [unrenewed_lease_ms, options.hold_at_most_ms, options.period_ms];
    limits.into_iter().filter(|limit| *limit > 0).min().map_or(Duration::MAX, |it| ms(it) / 3)
}
