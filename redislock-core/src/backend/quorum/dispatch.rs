//! Sends operations to every member in the same order.
//!
//! The state machine continues once a majority has replied, so only this order keeps a slow member
//! from executing a release before its acquire. Requests that arrive while a majority is busy form
//! one *round*, in which they share script calls.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::sync::{Notify, Semaphore};
use tokio::task::JoinSet;

use super::membership::{admit_unmarked_members, review_exclusions};
use super::tally::count_majority;
use crate::connection::Server;
use crate::protocol::{
    Action, BackendError, BackendErrorKind, MAX_LOCAL_HANDOFFS, Operation, Outcome, script,
};

/// The most requests in one round, and the most rounds that wait for one member.
const QUEUE_CAPACITY: usize = 1024;

/// Receives one member's outcomes for a request. It has capacity for every member.
pub(super) type ReplySender = Sender<Vec<Outcome>>;

/// Its tasks end when it is dropped and they have sent what is queued.
pub(super) struct Dispatcher {
    requests: Sender<Request>,
    members: Arc<[MemberQueue]>,
    /// The least token that the next acquire may propose.
    next_token: Arc<AtomicU64>,
}

struct Request {
    operations: Vec<Operation>,
    replies: ReplySender,
}

struct Round {
    operations: Vec<Operation>,
    /// The operation count and the reply channel of each request, in the order of `operations`.
    requests: Vec<(usize, ReplySender)>,
    /// Has one permit for each member that has finished the round.
    completions: Semaphore,
}

struct MemberQueue {
    server: Arc<Server>,
    rounds: Sender<Arc<Round>>,
}

impl Dispatcher {
    pub fn start(servers: &Arc<[Arc<Server>]>) -> Self {
        let start_member = |(index, server): (usize, &Arc<Server>)| {
            let (rounds, receiver) = mpsc::channel(QUEUE_CAPACITY);
            tokio::spawn(serve_member(servers.clone(), index, receiver));
            MemberQueue { server: server.clone(), rounds }
        };
        let members: Arc<[_]> = servers.iter().enumerate().map(start_member).collect();
        let ((requests, receiver), next_token) = (mpsc::channel(QUEUE_CAPACITY), Arc::default());
        tokio::spawn(form_rounds(receiver, members.clone(), Arc::clone(&next_token)));
        Self { requests, members, next_token }
    }

    pub async fn send_to_all(&self, operations: Vec<Operation>, replies: ReplySender) {
        // The receiving task outlives the sender.
        let _ = self.requests.send(Request { operations, replies }).await;
    }

    /// Sends `operations` ahead of every later request, and discards their outcomes.
    pub fn send_to_member(&self, index: usize, operations: Vec<Operation>) {
        let round = Round { operations, requests: Vec::new(), completions: Semaphore::new(0) };
        self.members[index].enqueue_round(Arc::new(round));
    }

    /// Makes later proposals exceed `token` and the tokens reserved after it.
    pub fn record_token(&self, token: u64) {
        self.next_token.fetch_max(token + MAX_LOCAL_HANDOFFS + 1, Relaxed);
    }
}

impl MemberQueue {
    fn enqueue_round(&self, round: Arc<Round>) {
        if let Err(rejection) = self.rounds.try_send(round) {
            let (round, label) = (rejection.into_inner(), self.server.get_address().to_string());
            let cause = format!("{QUEUE_CAPACITY} earlier requests are waiting for this server");
            let error = BackendError::new(BackendErrorKind::Transient, &label, cause);
            round.deliver_outcomes(self.server.reject_operations(&round.operations, error));
        }
    }
}

impl Round {
    fn deliver_outcomes(&self, outcomes: impl IntoIterator<Item = Outcome>) {
        let mut outcomes = outcomes.into_iter();
        for (operation_count, replies) in &self.requests {
            // The channel is closed if the other members have decided the request.
            let _ = replies.try_send(outcomes.by_ref().take(*operation_count).collect());
        }
        outcomes.for_each(drop);
        self.completions.add_permits(1);
    }
}

async fn form_rounds(
    mut receiver: Receiver<Request>,
    members: Arc<[MemberQueue]>,
    next_token: Arc<AtomicU64>,
) {
    let majority = u32::try_from(count_majority(members.len())).unwrap_or(u32::MAX);
    let mut pending = Vec::new();
    while receiver.recv_many(&mut pending, QUEUE_CAPACITY).await > 0 {
        // Acquires come last and are adjacent, so that they share calls.
        pending.sort_by_key(|request| request.operations.iter().any(Operation::is_acquire));
        let (mut operations, mut requests) = (Vec::new(), Vec::new());
        for mut request in pending.drain(..) {
            requests.push((request.operations.len(), request.replies));
            operations.append(&mut request.operations);
        }
        let clocks = members.iter().filter_map(|member| member.server.get_min_server_time());
        if let Some(server_time_us) = clocks.max() {
            next_token.fetch_max(server_time_us, Relaxed);
            propose_tokens(&mut operations, &next_token);
        }
        let round = Arc::new(Round { operations, requests, completions: Semaphore::new(0) });
        members.iter().for_each(|member| member.enqueue_round(round.clone()));
        drop(round.completions.acquire_many(majority).await);
    }
}

/// Assigns the acquires of each script call one proposal, which exceeds that of the call before.
fn propose_tokens(mut operations: &mut [Operation], next_token: &AtomicU64) {
    for length in script::split_into_calls(operations).map(<[_]>::len).collect::<Vec<_>>() {
        let mut token = None;
        for operation in operations.split_off_mut(..length).unwrap_or_default() {
            if let Action::Acquire { proposed_token, .. } = &mut operation.action {
                *proposed_token = *token
                    .get_or_insert_with(|| next_token.fetch_add(MAX_LOCAL_HANDOFFS + 1, Relaxed));
            }
        }
    }
}

/// Executes the rounds of `servers[index]`, with one pipeline in flight.
async fn serve_member(
    servers: Arc<[Arc<Server>]>,
    index: usize,
    mut receiver: Receiver<Arc<Round>>,
) {
    let (server, rejection) = (&servers[index], Arc::new(Notify::new()));
    let _review =
        JoinSet::from_iter([review_exclusions(servers.clone(), index, rejection.clone())]);
    let mut rounds = Vec::new();
    while receiver.recv_many(&mut rounds, QUEUE_CAPACITY).await > 0 {
        let operations: Cow<'_, [Operation]> = match &rounds[..] {
            [round] => Cow::Borrowed(&round.operations),
            _ => rounds.iter().flat_map(|round| round.operations.iter().cloned()).collect(),
        };
        let outcomes = server.execute(&operations, false).await;
        let has_error = |kind: BackendErrorKind| {
            outcomes.iter().any(|it| matches!(it, Outcome::Failed(error) if error.kind == kind))
        };
        // Before the replies, so that the state machine's retry finds the members admitted.
        if has_error(BackendErrorKind::MissingQuorumMark) {
            admit_unmarked_members(&servers, server).await;
            rejection.notify_one();
        } else if has_error(BackendErrorKind::Unreachable) {
            rejection.notify_one();
        }
        let mut outcomes = outcomes.into_iter();
        for round in rounds.drain(..) {
            round.deliver_outcomes(outcomes.by_ref().take(round.operations.len()));
        }
    }
}
