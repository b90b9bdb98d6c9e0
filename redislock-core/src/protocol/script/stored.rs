//! Decodes stored `RL1` and `RL2` values for `inspect`.

use super::source::{HELD, KEPT, RESERVED, RL1_TAG};
use crate::lock_info::{Holder, HolderKind, LockInfo};
use crate::protocol::Mode;
use crate::time::ms;

pub(super) enum StoredValue<'a> {
    /// An `RL1` string or the compact form of `RL2`; anything else is foreign.
    Text(&'a str),
    /// The fields and values of the expanded form of `RL2`.
    Hash(Vec<(&'a str, &'a str)>),
}

/// A holder or waiter. Times are server milliseconds.
struct Entry<'a> {
    id: &'a str,
    state: &'a str,
    token: u64,
    since: u64,
    expiry: u64,
    /// The position in the queue.
    index: u64,
    request: Request<'a>,
}

struct Request<'a> {
    permits: u32,
    /// The TTL that the latest grant or renewal left; `None` in `RL1`.
    lease_ms: Option<u64>,
    caller_count: usize,
    label: &'a str,
}

/// Returns `None` if every entry has expired. A value that does not parse is foreign.
pub(super) fn decode_lock(
    key: &str,
    value: &StoredValue<'_>,
    ttl_ms: Option<u64>,
    now_ms: u64,
) -> Option<LockInfo> {
    // The holder of a key that someone made persistent is still shown.
    let key_expiry = now_ms + ttl_ms.unwrap_or(1);
    let Some(mut entries) = parse_entries(value, key_expiry) else {
        return Some(LockInfo {
            foreign: true,
            ..LockInfo::new(key, Vec::new(), [], ttl_ms.map(ms))
        });
    };
    entries.retain(|entry| entry.expiry > now_ms);
    entries.sort_by_key(|entry| entry.index);
    let expiry = entries.iter().map(|entry| entry.expiry).max()?;
    let (holders, waiters): (Vec<_>, Vec<_>) =
        entries.iter().partition(|entry| matches!(entry.state, HELD | RESERVED | KEPT));
    let holders = holders.into_iter().map(|entry| entry.to_holder(now_ms)).collect();
    let waiters = waiters.into_iter().map(|entry| {
        (
            entry.id.split_once('/').map_or(entry.id, |(client, _)| client),
            entry.request.caller_count,
        )
    });
    Some(LockInfo::new(key, holders, waiters, ttl_ms.map(|_| ms(expiry - now_ms))))
}

fn parse_entries<'a>(value: &StoredValue<'a>, key_expiry: u64) -> Option<Vec<Entry<'a>>> {
    match value {
        StoredValue::Text(text) if let Some((RL1_TAG, lines)) = text.split_once('\n') => {
            lines.split('\n').map(|line| parse_rl1_line(line, key_expiry)).collect()
        }
        StoredValue::Text(text) => Some(vec![parse_compact_form(text, key_expiry)?]),
        StoredValue::Hash(fields) => fields
            .iter()
            .filter(|(field, _)| field.contains('/'))
            .map(|(id, text)| parse_entry(id, text))
            .collect(),
    }
}

/// Parses `<id> <permits> <state> <token> <since> <expiry>`, where expiry zero is the key's.
fn parse_rl1_line(line: &str, key_expiry: u64) -> Option<Entry<'_>> {
    let [id, permits, state, token, since, expiry] = split_words(line)?;
    Some(Entry {
        id,
        state,
        token: token.parse().ok()?,
        since: since.parse().ok()?,
        expiry: if expiry == "0" { key_expiry } else { expiry.parse().ok()? },
        index: 0,
        request: Request {
            permits: permits.parse().ok()?,
            lease_ms: None,
            caller_count: 1,
            label: "",
        },
    })
}

/// Parses `<tag> <id> <request> <state> <token> <since>`.
fn parse_compact_form(text: &str, expiry: u64) -> Option<Entry<'_>> {
    let [_tag, id, rest] = split_words(text)?;
    let [since, token, state, request] =
        rest.rsplitn(4, ' ').collect::<Vec<_>>().try_into().ok()?;
    let (token, since, request) =
        (token.parse().ok()?, since.parse().ok()?, parse_request(request)?);
    Some(Entry { id, state, token, since, expiry, index: 0, request })
}

/// Parses `<state> <token> <since> <expiry> <index> <request>`.
fn parse_entry<'a>(id: &'a str, text: &'a str) -> Option<Entry<'a>> {
    let [state, token, since, expiry, index, request] = split_words(text)?;
    Some(Entry {
        id,
        state,
        token: token.parse().ok()?,
        since: since.parse().ok()?,
        expiry: expiry.parse().ok()?,
        index: index.parse().ok()?,
        request: parse_request(request)?,
    })
}

/// Parses `<permits> <lease> <attempt> <callers> <label>`.
fn parse_request(text: &str) -> Option<Request<'_>> {
    let [permits, lease_ms, _attempt, caller_count, label] = split_words(text)?;
    Some(Request {
        permits: permits.parse().ok()?,
        lease_ms: Some(lease_ms.parse().ok()?),
        caller_count: caller_count.parse().ok()?,
        label,
    })
}

/// Splits `text` at its first `N - 1` spaces.
fn split_words<const N: usize>(text: &str) -> Option<[&str; N]> {
    text.splitn(N, ' ').collect::<Vec<_>>().try_into().ok()
}

impl Entry<'_> {
    fn to_holder(&self, now_ms: u64) -> Holder {
        let Request { permits, lease_ms, label, .. } = self.request;
        let mode = if permits == 0 { Mode::Shared } else { Mode::Permits(permits) };
        let kind = HolderKind::from_mode(mode, self.state == KEPT);
        let (age, remaining) = (ms(now_ms.saturating_sub(self.since)), ms(self.expiry - now_ms));
        let holder = Holder::new(self.id, kind, self.token, age, remaining);
        match lease_ms {
            Some(lease_ms) => holder.with_details(ms(lease_ms).saturating_sub(remaining), label),
            None => holder,
        }
    }
}
