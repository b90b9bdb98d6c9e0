//! From a request to a guard.

use std::borrow::Cow;
use std::cell::Cell;
use std::sync::Arc;

use crate::client::LockClient;
use crate::driver::{LockSet, Origin, Rejection};
use crate::error::LockError;
use crate::guard::LockGuard;
use crate::key::KeySet;
use crate::multi_key::acquire_all_keys;
use crate::once::StoredValue;
use crate::options::CallOptions;
use crate::protocol::OnceRecord;
use crate::reentry::NestedKeys;
use crate::scope::{self, Frame, ReentryGuard, StackEntry};
use crate::state::{AckStatus, AcquireError, AcquireOptions};
use crate::telemetry;
use crate::time::MonotonicTime;

/// The client and the keys of a request, or why it has none.
pub(crate) type Target = Result<(LockClient, KeySet), LockError>;

/// Why a call gets no guard.
pub enum NoGuard {
    Error(LockError),
    /// A `once` call has a stored value.
    Replay(StoredValue),
}

impl NoGuard {
    /// For a call without `once`, which has no stored value.
    pub(crate) fn into_error(self) -> LockError {
        match self {
            Self::Error(error) => error,
            Self::Replay(_) => {
                LockError::unavailable("Redis sent a once record for a call without once")
            }
        }
    }

    pub fn into_stored_value<T: serde::de::DeserializeOwned>(self) -> Result<T, LockError> {
        match self {
            Self::Error(error) => Err(error),
            Self::Replay(value) => value.decode_value(),
        }
    }
}

impl From<LockError> for NoGuard {
    fn from(error: LockError) -> Self {
        Self::Error(error)
    }
}

#[expect(clippy::manual_async_fn, reason = "an async fn would store its arguments twice")]
pub(crate) fn acquire_guard(
    target: Target,
    options: CallOptions,
    origin: Origin,
) -> impl Future<Output = Result<LockGuard, NoGuard>> {
    async move {
        let error = match &target {
            Ok((client, key_set)) => {
                let call = Call { client, key_set, options: &options, origin };
                let clock = client.get_driver().get_clock();
                let _blocked = (origin == Origin::BlockedThread)
                    .then(|| clock.register_blocked_thread())
                    .flatten();
                let started_at = clock.now();
                match call.acquire_locks(started_at).await {
                    Ok((frame, lock_set, reentry)) => {
                        call.report_outcome(started_at, Ok("acquired"));
                        let (client, key_set) = target?;
                        let locks = (lock_set, reentry);
                        return Ok(LockGuard::new(client, frame, locks, key_set.name, &options));
                    }
                    Err(NoGuard::Error(error)) => {
                        call.report_outcome(started_at, Err(&error));
                        error
                    }
                    Err(replay) => {
                        call.report_outcome(started_at, Ok("replayed"));
                        return Err(replay);
                    }
                }
            }
            Err(error) => {
                telemetry::report_acquisition(
                    &Cow::Borrowed(""),
                    "",
                    Err(error),
                    &Default::default,
                );
                error.clone()
            }
        };
        if origin == Origin::Task && is_yield_due() {
            futures_lite::future::yield_now().await;
        }
        Err(error.into())
    }
}

/// A rejection needs no I/O, so a loop of them would keep the holder's task from ever running.
fn is_yield_due() -> bool {
    thread_local!(static REJECTION_COUNT: Cell<u8> = const { Cell::new(0) });
    REJECTION_COUNT.replace(REJECTION_COUNT.get().wrapping_add(1)) % 32 == 31
}

struct Call<'a> {
    client: &'a LockClient,
    key_set: &'a KeySet,
    options: &'a CallOptions,
    origin: Origin,
}

impl Call<'_> {
    async fn acquire_locks(
        &self,
        started_at: MonotonicTime,
    ) -> Result<(Frame, LockSet, Option<Arc<ReentryGuard>>), NoGuard> {
        let (driver, KeySet { name, keys, .. }) = (self.client.get_driver(), self.key_set);
        let (lock_options, details) = self.options.resolve_options(self.client, self.key_set)?;
        let mut enclosing = scope::get_enclosing_bodies();
        enclosing.retain(|entry| Arc::ptr_eq(&entry.frame.driver, driver));
        let deadline = started_at + self.options.get_timeout(self.client);
        // A shutdown lets running bodies acquire further locks, but ends every standby.
        let is_nested = !enclosing.is_empty() && !self.options.is_standby;
        let options = AcquireOptions { lock_options, details, deadline, is_nested };
        let mut lock_set = LockSet::new(driver.clone());
        let (token, reentry) = if keys.len() == 1 && enclosing.is_empty() {
            match lock_set.acquire_keys(keys, &options, name, self.origin).await.pop() {
                Some(rejection) => return Err(self.convert_rejection(rejection)),
                None => (lock_set.get_handles()[0].token, None),
            }
        } else {
            Box::pin(self.acquire_nested(&mut lock_set, &options, enclosing)).await?
        };
        let is_stacked = self.options.is_stacked;
        let frame = Frame::new(&lock_set, reentry.as_ref(), token, lock_options, is_stacked);
        Ok((frame, lock_set, reentry))
    }

    /// Re-enters the keys that an enclosing call holds, acquires the others, and assigns all of
    /// them one token.
    async fn acquire_nested(
        &self,
        lock_set: &mut LockSet,
        options: &AcquireOptions,
        enclosing: Vec<StackEntry>,
    ) -> Result<(u64, Option<Arc<ReentryGuard>>), NoGuard> {
        let (driver, KeySet { name, keys, .. }) = (self.client.get_driver(), self.key_set);
        let convert = |rejection| self.convert_rejection(rejection);
        if driver.is_inherited() {
            return Err(create_fork_error().into());
        }
        let reentrant = self.options.reentrant;
        let nested = NestedKeys::classify_keys(keys, &enclosing, options, reentrant, self.origin)
            .map_err(convert)?;
        let reentry = nested.lock_inherited_keys(driver, options).await.map_err(convert)?;
        acquire_all_keys(lock_set, &nested.new_keys, options, name, self.origin)
            .await
            .map_err(convert)?;
        let new_tokens = lock_set.get_handles().iter().map(|handle| handle.token);
        let token = new_tokens.fold(nested.get_inherited_token(), u64::max);
        if !nested.share_handles(lock_set) {
            return Err(LockError::unavailable("the enclosing call has lost this lock").into());
        }
        lock_set.sort_by_key();
        if keys.len() > 1 {
            let outdated_frames = nested.find_outdated_frames(&enclosing, token);
            let mut affected = LockSet::new(driver.clone());
            let outdated_handles = outdated_frames.iter().flat_map(|frame| frame.handles.iter());
            for handle in lock_set.get_handles().iter().chain(outdated_handles) {
                affected.share_handle(handle);
            }
            if affected.raise_tokens(token, self.origin).await != AckStatus::Done {
                let cause = format!("Redis did not record the token {token} for every key");
                return Err(LockError::unavailable(cause).into());
            }
            outdated_frames.iter().for_each(|frame| frame.raise_token(token));
        }
        Ok((token, reentry))
    }

    fn convert_rejection(&self, Rejection { key, error }: Rejection) -> NoGuard {
        let config = self.client.config();
        let unfinished = |reason: &str| LockError::unfinished(&key, reason);
        NoGuard::Error(match error {
            _ if self.client.get_driver().is_inherited() => create_fork_error(),
            AcquireError::Busy => self.options.create_busy_error(self.client, &key),
            AcquireError::Failed(error) => error.into(),
            AcquireError::Timeout => LockError::unavailable(format!(
                "{}: no reply within command_timeout={:?}",
                config.get_redacted_url(),
                config.command_timeout
            )),
            AcquireError::ShuttingDown => LockError::unavailable("the client is shutting down"),
            AcquireError::Recorded(OnceRecord::Value(json)) => {
                return NoGuard::Replay(StoredValue::new(self.key_set.name.clone(), key, json));
            }
            AcquireError::Recorded(OnceRecord::Unstorable(reason)) => unfinished(&reason),
            AcquireError::Recorded(OnceRecord::Unfinished) => {
                unfinished("its body started and did not return")
            }
            AcquireError::Recorded(OnceRecord::Mismatch) => {
                LockError::Mismatch { key: (*key).to_owned() }
            }
        })
    }

    fn report_outcome(&self, started_at: MonotonicTime, result: Result<&'static str, &LockError>) {
        let (driver, KeySet { name, keys, .. }) = (self.client.get_driver(), self.key_set);
        let mut key = &*keys[0];
        if let Err(LockError::Busy { key: busy_key, .. }) = result {
            key = busy_key;
            if !self.options.is_standby && !self.options.get_timeout(self.client).is_zero() {
                driver.report_wait_timeout(name, key);
            }
        }
        telemetry::report_acquisition(name, key, result, &|| driver.now() - started_at);
    }
}

fn create_fork_error() -> LockError {
    LockError::config(
        "this client was created before a fork; create a new one in the child process",
    )
}
