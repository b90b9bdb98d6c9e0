//! Runs a body under a guard: the body ends, and then the lock is released.
//!
//! The scopes do not depend on the body's type, so they are compiled once for all locked functions.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::{mem, thread};

use futures_util::future::BoxFuture;
use tracing::Span;
use tracing::span::EnteredSpan;

use crate::driver::Origin;
use crate::error::LockError;
use crate::guard::LockGuard;
use crate::once::OnceOutput;
use crate::options::{OnLost, Release};
use crate::scope::{self, CancellationShield, EnteredFrame, Frame, Held};
use crate::telemetry::{self, IncidentKind};

/// The lock around an async body. The body must be dropped before its scope.
pub struct AsyncScope {
    /// Created when the body first returns `Pending`.
    loss: Option<BoxFuture<'static, ()>>,
    shields: Vec<CancellationShield>,
    is_running: bool,
    span: Span,
    guard: LockGuard,
}

impl AsyncScope {
    /// Must be called in the task that polls the body.
    pub fn start(guard: LockGuard) -> Result<Self, LockError> {
        let span = guard.metrics.create_span(guard.token());
        start_body(&guard)?;
        let mut shields = Vec::new();
        if guard.on_lost == OnLost::Finish {
            // Cancelling an enclosing body would drop this one.
            let enclosing = scope::get_enclosing_bodies().into_iter();
            shields.extend(enclosing.map(|entry| CancellationShield::new(entry.frame)));
        }
        Ok(Self { loss: None, shields, is_running: true, span, guard })
    }

    /// Polls `body` inside the lock. An error means that the body must be dropped.
    pub fn poll_body(
        &mut self,
        cx: &mut Context<'_>,
        body: &mut dyn FnMut(&mut Context<'_>) -> Poll<()>,
    ) -> Poll<Result<(), LockError>> {
        let held = &self.guard.held;
        let is_cancellable = || self.guard.on_lost == OnLost::Cancel && !held.0.is_shielded();
        let mut is_finished = false;
        // A subscriber may block, so the span is entered before the check.
        let _span = self.span.enter();
        if !is_cancellable() || held.is_held() {
            let _frame = EnteredFrame::new(held.0.clone(), false);
            is_finished = body(cx).is_ready();
            let create_loss = || -> BoxFuture<'static, ()> {
                let held = held.clone();
                Box::pin(async move { held.lost().await })
            };
            if !is_finished
                && (!is_cancellable()
                    || self.loss.get_or_insert_with(create_loss).as_mut().poll(cx).is_pending())
            {
                return Poll::Pending;
            }
        }
        (self.loss, self.is_running) = (None, false);
        let create_error = || LockError::Lost { key: held.find_lost_key().to_owned() };
        Poll::Ready(if is_finished { Ok(()) } else { Err(create_error()) })
    }

    /// Sets what the release of a `once` lock stores.
    pub fn record_result(&self, result: &impl OnceOutput) {
        self.guard.record_result(result);
    }

    /// Releases the lock after the body has finished and been dropped. A loss is logged and not
    /// returned, since an error after a finished body invites a second payment.
    pub async fn release_lock(&mut self) {
        let enclosing = scope::get_enclosing_bodies();
        // Waiting would let an enclosing body that has lost its lock drop the result.
        let is_at_risk = enclosing.iter().any(|entry| !entry.frame.is_held());
        if self.guard.release == Release::Background || is_at_risk {
            return self.release_in_background();
        }
        self.shields
            .extend(get_outer_attributes(&self.guard).into_iter().map(CancellationShield::new));
        let _ = self.guard.release_confirmed(Origin::Task).await;
    }

    pub fn release_in_background(&mut self) {
        self.guard.release_in_background(Origin::Task);
    }
}

impl Drop for AsyncScope {
    fn drop(&mut self) {
        if self.is_running && !thread::panicking() && self.guard.is_held() {
            let (name, key) = (self.guard.metrics.get_name(), self.guard.key());
            let cause = "its future was dropped before it finished";
            telemetry::report_incident(IncidentKind::BodyCancelled, name, key, &cause);
        }
    }
}

/// The lock around a synchronous body, which cannot be cancelled. Dropping it releases the lock.
pub struct BlockingScope {
    entered: Option<(EnteredFrame, EnteredSpan)>,
    guard: LockGuard,
}

impl BlockingScope {
    pub fn enter(guard: LockGuard) -> Result<Self, LockError> {
        let span = guard.metrics.create_span(guard.token()).entered();
        start_body(&guard)?;
        Ok(Self { entered: Some((EnteredFrame::new(guard.held.0.clone(), true), span)), guard })
    }

    /// Sets what the release of a `once` lock stores.
    pub fn record_result(&self, result: &impl OnceOutput) {
        self.guard.record_result(result);
    }
}

impl Drop for BlockingScope {
    fn drop(&mut self) {
        self.entered = None;
        if self.guard.release == Release::Confirmed && !thread::panicking() {
            let _ =
                futures_lite::future::block_on(self.guard.release_confirmed(Origin::BlockedThread));
        }
    }
}

/// Fails unless every lock of the function is held. A subscriber may block, so call it after the
/// body's span is created.
fn start_body(guard: &LockGuard) -> Result<(), LockError> {
    let handles = &guard.held.0.handles;
    handles.iter().for_each(|handle| handle.mark_body_started());
    // An outer attribute that does not cancel may have lost its lock during this one's wait.
    let outer_frames = get_outer_attributes(guard);
    if let Some(frame) = outer_frames.iter().chain([&guard.held.0]).find(|it| !it.is_held()) {
        let held = Held(frame.clone());
        let key = held.find_lost_key();
        return Err(LockError::unavailable(format!(
            "the lock {key:?} was lost before its body started"
        )));
    }
    handles.iter().for_each(|handle| handle.mark_used());
    scope::count_started_body();
    Ok(())
}

/// The frames of the attributes above `guard`'s own on the same function, innermost first.
fn get_outer_attributes(guard: &LockGuard) -> Vec<Arc<Frame>> {
    let mut is_stacked = guard.held.0.is_stacked;
    if !is_stacked {
        return Vec::new();
    }
    let frames = scope::get_enclosing_bodies().into_iter().map(|entry| entry.frame);
    frames.take_while(|frame| mem::replace(&mut is_stacked, frame.is_stacked)).collect()
}

impl LockGuard {
    /// Runs `body` under this lock and then releases it. If the lock is lost, the body continues.
    ///
    /// # Errors
    /// [`LockError::Unavailable`] if the lock was lost before the body started.
    pub fn run_blocking<T>(self, body: impl FnOnce() -> T) -> Result<T, LockError> {
        let _scope = BlockingScope::enter(self)?;
        Ok(body())
    }
}
