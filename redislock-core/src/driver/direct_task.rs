//! A direct connection's task, which sends its batches and delivers their outcomes.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::task::coop;

use super::direct::{DirectId, NewConnection, NextStep};
use super::runtime_probe::has_io_driver;
use super::shared::Driver;
use crate::connection::{Batch, DirectChannel, Server};
use crate::protocol::{Operation, Outcome};
use crate::time::{MonotonicTime, ms};

/// Outcomes are not delayed on a runtime that takes longer than this to poll the task again.
const MAX_DELIVERY_DELAY: Duration = ms(1);
/// A yield wakes another worker thread, which costs few callers more than larger batches save.
const MAX_ACQUISITIONS_WITHOUT_YIELD: usize = 10;

impl Driver {
    pub(super) fn spawn_connection(&self, NewConnection { id, runtime, server }: NewConnection) {
        if let Some(driver) = self.this.upgrade() {
            runtime.spawn(run_connection(CloseGuard { driver, id }, server));
        }
    }
}

async fn run_connection(guard: CloseGuard, server: Arc<Server>) {
    if !has_io_driver() {
        return;
    }
    let Some(channel) = server.connect_direct().await else { return };
    // The backend decides how long a server lives.
    drop(server);
    let mut task = DirectTask {
        driver: &guard.driver,
        id: guard.id,
        channel,
        quota: usize::MAX,
        delayed_since: None,
        received: VecDeque::new(),
        replies: Vec::new(),
        batches: Vec::new(),
    };
    // Its work in one poll is bounded by the quota, so it needs no share of tokio's budget.
    coop::unconstrained(poll_fn(|cx| task.poll_connection(cx))).await;
}

/// Closes the connection however its task ends, also when its runtime is dropped.
struct CloseGuard {
    driver: Arc<Driver>,
    id: DirectId,
}

impl Drop for CloseGuard {
    fn drop(&mut self) {
        if !self.driver.is_inherited() {
            self.driver.apply_event(|shared, now| shared.close_direct_connection(now, self.id));
        }
    }
}

struct DirectTask<'a> {
    driver: &'a Driver,
    id: DirectId,
    channel: DirectChannel,
    quota: usize,
    /// When it woke its quota of callers and delayed further outcomes.
    delayed_since: Option<MonotonicTime>,
    /// Replies that have yet to be delivered, oldest first.
    received: VecDeque<(Batch, Vec<Outcome>)>,
    /// These two are empty between polls, and are kept for their allocations.
    replies: Vec<(Batch, Vec<Outcome>)>,
    batches: Vec<Batch>,
}

impl DirectTask<'_> {
    /// Is ready when the connection must be closed.
    fn poll_connection(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.driver.is_inherited() {
            return Poll::Pending;
        }
        let Some(mut needs_poll) = self.collect_replies(cx) else { return Poll::Ready(()) };
        let next_step = self.driver.apply_event(|shared, now| {
            for (batch, outcomes) in self.replies.drain(..) {
                if shared.direct_connections.complete_batch(now, self.id, &batch) {
                    shared.handle_outcomes(now, &batch, outcomes);
                }
            }
            let may_yield = shared.machine.count_acquisitions() > MAX_ACQUISITIONS_WITHOUT_YIELD;
            let connections = &mut shared.direct_connections;
            connections.take_batches(self.id, cx.waker(), may_yield, &mut self.batches)
        });
        match next_step {
            NextStep::Stop => return Poll::Ready(()),
            NextStep::Yield => needs_poll = true,
            NextStep::Send { quota } => self.quota = quota,
        }
        let channel = &mut self.channel;
        let enqueued = self.batches.drain(..).try_for_each(|batch| channel.enqueue_batch(batch));
        if enqueued.and_then(|()| channel.write_batches(cx)).is_none() {
            return Poll::Ready(());
        }
        if needs_poll {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }

    /// Takes a quota of outcomes, so that those callers' next requests are sent before it takes
    /// more. Returns whether a reply was delayed, or `None` if the connection has failed.
    fn collect_replies(&mut self, cx: &mut Context<'_>) -> Option<bool> {
        let mut remaining_quota = match self.delayed_since.take() {
            None => self.quota,
            Some(since) if self.driver.now() - since < MAX_DELIVERY_DELAY => 0,
            Some(_) => usize::MAX,
        };
        while let Poll::Ready(reply) = self.channel.poll_reply(cx) {
            self.received.push_back(reply?);
        }
        while remaining_quota > 0 && !self.received.is_empty() {
            // Releases go first: their calls can end while their memory is still in the cache.
            let is_release =
                |(batch, _): &(Batch, _)| batch.first().is_some_and(Operation::is_release);
            let reply =
                self.received.remove(self.received.iter().position(is_release).unwrap_or(0))?;
            remaining_quota = remaining_quota.saturating_sub(reply.1.len());
            self.replies.push(reply);
        }
        let has_delayed = !self.received.is_empty();
        self.delayed_since = (has_delayed && !self.replies.is_empty()).then(|| self.driver.now());
        Some(has_delayed)
    }
}
