//! A value that foreign code computes on another thread, where it may block, fail or panic.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

use crate::time::{Clock, MonotonicTime, ms};

/// A result is reused for this long, which limits the rate of refreshes.
const REUSE_PERIOD: Duration = ms(500);
/// How long a refresh may run before callers take the last good value instead.
const FALLBACK_DELAY: Duration = ms(100);

/// Has at most one refresh in flight, and keeps the last good value.
pub(super) struct RefreshedValue<T> {
    state: Arc<watch::Sender<State<T>>>,
    clock: Clock,
}

struct State<T> {
    last_good: Option<T>,
    /// The error of the latest completed refresh.
    error: Option<String>,
    /// When the refresh in flight started.
    started_at: Option<MonotonicTime>,
    reuse_until: MonotonicTime,
}

/// Delivers the result of one refresh. Dropping it unused reports a panic.
pub(super) struct Completion<T> {
    state: Arc<watch::Sender<State<T>>>,
    clock: Clock,
    result: Option<Result<T, String>>,
}

pub(super) struct Reading<T> {
    pub value: T,
    /// Why `value` may be out of date; `None` if a refresh produced it during this call.
    pub stale_reason: Option<String>,
}

impl<T: Clone> RefreshedValue<T> {
    pub fn new(clock: Clock) -> Self {
        let reuse_until = MonotonicTime::PAST;
        let state = State { last_good: None, error: None, started_at: None, reuse_until };
        Self { state: Arc::new(watch::Sender::new(state)), clock }
    }

    /// Calls `start_refresh` if a refresh is due. Without a last good value it waits without limit.
    pub async fn read(
        &self,
        start_refresh: impl FnOnce(Completion<T>),
    ) -> Result<Reading<T>, String> {
        let now = self.clock.now();
        let is_due = self.state.send_if_modified(|state| {
            let is_due = state.started_at.is_none() && state.reuse_until <= now;
            state.started_at = state.started_at.or(is_due.then_some(now));
            is_due
        });
        let (started_at, has_fallback) = {
            let state = self.state.borrow();
            (state.started_at, state.last_good.is_some())
        };
        if is_due {
            let (state, clock) = (self.state.clone(), self.clock.clone());
            start_refresh(Completion { state, clock, result: None });
        }
        let wait = match started_at {
            Some(started_at) if has_fallback => started_at + FALLBACK_DELAY - now,
            _ => Duration::MAX,
        };
        let _ = timeout(wait, self.state.subscribe().wait_for(|it| it.started_at.is_none())).await;

        let state = self.state.borrow();
        let stale_reason = match (&state.error, state.started_at) {
            (Some(error), _) => Some(error.clone()),
            (None, Some(_)) => Some("has not returned".to_owned()),
            (None, None) => started_at.is_none().then(|| "was just called".to_owned()),
        };
        match state.last_good.clone() {
            Some(value) => Ok(Reading { value, stale_reason }),
            None => Err(stale_reason.unwrap_or_default()),
        }
    }
}

impl<T> Completion<T> {
    /// An error is a predicate, such as `failed: no route`.
    pub fn complete(mut self, result: Result<T, String>) {
        self.result = Some(result);
    }
}

impl<T> Drop for Completion<T> {
    fn drop(&mut self) {
        let result = self.result.take();
        let result = result.unwrap_or_else(|| Err("panicked or could not start".to_owned()));
        self.state.send_modify(|state| {
            (state.started_at, state.reuse_until) = (None, self.clock.now() + REUSE_PERIOD);
            state.error = result.map(|value| state.last_good = Some(value)).err();
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_slow_refresh_is_not_repeated_and_the_last_good_value_serves_meanwhile() {
        let value = RefreshedValue::new(Clock::System);
        let first = value.read(|completion| completion.complete(Ok(1))).await.unwrap();
        assert_eq!((first.value, first.stale_reason), (1, None));
        value.read(|_| panic!("refreshed within REUSE_PERIOD")).await.unwrap();

        tokio::time::sleep(REUSE_PERIOD).await;
        let mut in_flight = Vec::new();
        for _ in 0..10 {
            let reading = value.read(|completion| in_flight.push(completion)).await.unwrap();
            assert_eq!((reading.value, reading.stale_reason.is_some()), (1, true));
        }
        assert_eq!(in_flight.len(), 1);
        in_flight.remove(0).complete(Ok(2));
        assert_eq!(value.read(drop).await.unwrap().value, 2);
    }
}
