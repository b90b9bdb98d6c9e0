//! Runs a handler to completion once it has entered a locked body.
//!
//! A server drops a handler's future when the HTTP client disconnects. Inside a locked body, that
//! would release the lock with the work half done, and the client's retry would repeat the work.

use std::pin::Pin;
use std::task::{Context, Poll};

use tracing::{Instrument, Span};

use crate::LockClient;
use crate::client::get_scoped_client;
use crate::scope::{current, get_started_body_count};

/// Polls a handler in the caller's task. If it is dropped after the handler has entered a locked
/// body, it passes the handler to `spawn`; before that, a drop cancels the handler.
pub(super) struct DetachOnDrop<F> {
    /// `None` after the handler has returned or panicked.
    handler: Option<Pin<Box<F>>>,
    /// Set by the first poll that enters a locked body and returns `Pending`.
    caller_context: Option<CallerContext>,
    spawn: fn(DetachedHandler<F>),
}

/// The state of the caller's task that a detached handler inherits.
struct CallerContext {
    scoped_client: Option<LockClient>,
    span: Span,
}

impl<F> DetachOnDrop<F> {
    pub fn new(handler: F, spawn: fn(DetachedHandler<F>)) -> Self {
        Self { handler: Some(Box::pin(handler)), caller_context: None, spawn }
    }
}

impl<F: Future> Future for DetachOnDrop<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let mut handler = self.handler.take().expect("a future is not polled after completion");
        let previous_body_count = get_started_body_count();
        let poll = handler.as_mut().poll(cx);
        if poll.is_pending() {
            self.handler = Some(handler);
            // If a locked body encloses this layer, a detached handler would outlive that lock.
            if self.caller_context.is_none()
                && get_started_body_count() != previous_body_count
                && current().is_none()
            {
                let (scoped_client, span) = (get_scoped_client(), Span::current());
                self.caller_context = Some(CallerContext { scoped_client, span });
            }
        }
        poll
    }
}

impl<F> Drop for DetachOnDrop<F> {
    fn drop(&mut self) {
        if let Some((handler, context)) = self.handler.take().zip(self.caller_context.take()) {
            (self.spawn)(DetachedHandler { handler, context });
        }
    }
}

/// A handler whose response has no receiver.
pub(super) struct DetachedHandler<F> {
    handler: Pin<Box<F>>,
    context: CallerContext,
}

impl<F: Future> DetachedHandler<F> {
    pub async fn run_to_completion(self) {
        let handler = self.handler.instrument(self.context.span);
        match self.context.scoped_client {
            Some(client) => drop(client.scope(handler).await),
            None => drop(handler.await),
        }
    }
}
