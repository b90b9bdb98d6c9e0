//! Decides when a member without a valid quorum mark may vote.
//!
//! Such a member is new, or has restarted and may have lost its votes. If a majority has no mark,
//! the quorum is new. All founders are marked before any may vote, so that a concurrent client does
//! not mistake the rest for members that lost their data.
//!
//! Otherwise the member is excluded for the longest TTL that the quorum has ever granted. A long
//! exclusion is then shortened to the latest expiry of the locks that the other members store. That
//! reads the locks themselves, so it covers those of every version of this library.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::mark::Step;
use super::tally::count_majority;
use crate::backend::scan::scan_servers;
use crate::connection::Server;
use crate::key::RESERVED_MARKER;
use crate::protocol::script::MAX_BATCH;
use crate::protocol::{Action, Operation, Outcome};

/// Any set of this many members includes one from every majority.
fn count_witnesses(servers: &[Arc<Server>]) -> usize {
    servers.len() - count_majority(servers.len()) + 1
}

/// `unmarked` is known to lack a valid mark, and is handled even if the others reply first.
pub(super) async fn admit_unmarked_members(servers: &[Arc<Server>], unmarked: &Arc<Server>) {
    let mut replies: FuturesUnordered<_> = servers
        .iter()
        .map(|server| async move { Some((server, Step::Read.apply_to(server).await?)) })
        .collect();
    let (mut reached, mut longest_ttl, mut valid_count) = (Vec::new(), None, 0);
    while valid_count < count_witnesses(servers) {
        let Some(reply) = replies.next().await else { break };
        if let Some((server, mark)) = reply {
            reached.push(server);
            longest_ttl = longest_ttl.max(mark.get_longest_ttl());
            valid_count += usize::from(mark.get_remaining_exclusion().is_some());
        }
    }
    let first_step = match longest_ttl {
        Some(ttl) if valid_count >= count_witnesses(servers) || reached.len() == servers.len() => {
            Some(Step::Exclude(ttl.max(unmarked.get_environment().live_time)))
        }
        None if reached.len() >= count_majority(servers.len()) => Some(Step::Found),
        Some(_) => None,
        None => return,
    };
    if !reached.iter().any(|server| Arc::ptr_eq(server, unmarked)) {
        reached.push(unmarked);
    }
    for step in first_step.into_iter().chain([Step::Admit]) {
        join_all(reached.iter().map(|server| step.apply_to(server))).await;
    }
}

/// Tries to shorten the exclusion of `servers[index]` after each `rejection`, once per exclusion.
pub(super) async fn review_exclusions(
    servers: Arc<[Arc<Server>]>,
    index: usize,
    rejection: Arc<Notify>,
) {
    let retry_delay = servers[index].get_environment().timeouts.command;
    loop {
        rejection.notified().await;
        let remaining = shorten_exclusion(&servers, &servers[index]).await;
        sleep(remaining.unwrap_or_default().max(retry_delay)).await;
    }
}

/// Returns what remains of the exclusion, or `None` if too few members replied.
async fn shorten_exclusion(servers: &[Arc<Server>], excluded: &Server) -> Option<Duration> {
    let environment = excluded.get_environment();
    let mark = Step::Read.apply_to(excluded).await?;
    let remaining = mark.get_remaining_exclusion()?;
    if remaining <= environment.live_time + environment.timeouts.acquire_expiry {
        return Some(remaining);
    }
    // An operation that has one of the lost votes may still be in flight to another member.
    sleep(environment.timeouts.acquire_expiry).await;
    let checks = servers.iter().map(async |server| may_vote(server).await.then_some(server));
    let witnesses: Vec<_> = join_all(checks).await.into_iter().flatten().collect();
    let mut longest_ttl = environment.live_time;
    for witness in witnesses.get(..count_witnesses(servers))? {
        longest_ttl = longest_ttl.max(find_longest_ttl(witness).await?);
    }
    Step::Shorten(longest_ttl, &mark).apply_to(excluded).await?.get_remaining_exclusion()
}

async fn may_vote(server: &Server) -> bool {
    let mark = Step::Read.apply_to(server).await;
    mark.and_then(|mark| mark.get_remaining_exclusion()) == Some(Duration::ZERO)
}

/// Returns the longest remaining TTL of any lock on `server`, unless it fails or loses data.
async fn find_longest_ttl(server: &Arc<Server>) -> Option<Duration> {
    let prefix = server.get_environment().identity.prefix.chars();
    let glob: String = prefix.flat_map(|character| ['\\', character]).chain(['*']).collect();
    let keys: BTreeSet<_> = scan_servers(std::slice::from_ref(server), 0, &glob).await.ok()?;
    let lock_keys = keys.into_iter().filter(|key| !key.contains(RESERVED_MARKER));
    let inspections: Vec<_> =
        lock_keys.map(|key| Operation::unowned(key, Action::Inspect)).collect();
    let mut longest_ttl = None;
    for batch in inspections.chunks(MAX_BATCH) {
        for outcome in server.execute(batch, false).await {
            match outcome {
                Outcome::Found(lock) => longest_ttl = longest_ttl.max(lock.expires_in),
                Outcome::Failed(_) => return None,
                _ => {}
            }
        }
    }
    may_vote(server).await.then_some(longest_ttl.unwrap_or_default())
}
