//! Finds locks by an unescaped name. In a key part, `_` is stored as `%5F` and `%` as `%25`, but an
//! operator types the value as the application shows it.

use futures_util::future::join_all;
use redislock_core::{LockClient, LockError, LockInfo};
use wildmatch::WildMatch;

const ESCAPED_CHARACTERS: [char; 2] = ['_', '%'];

/// Limits [`find_escaped_names`] to 255 lookups.
const MAX_VARIED_CHARACTERS: usize = 8;

/// Lists the locks whose name matches `pattern`, either as stored or with both unescaped.
pub async fn list_matching_locks(
    client: &LockClient,
    pattern: &str,
) -> Result<Vec<LockInfo>, LockError> {
    let (literal, unescaped) = (WildMatch::new(pattern), WildMatch::new(&unescape_name(pattern)));
    // Each of these characters, and each `?`, may match a three-character escape sequence.
    let superset = unescape_name(pattern).replace(['_', '%', '?'], "*");
    let mut locks = client.list(&superset).await?;
    locks.retain(|lock| {
        let name = get_name(lock, &client.config().prefix);
        literal.matches(name) || unescaped.matches(&unescape_name(name))
    });
    Ok(locks)
}

/// Returns the names of existing locks that differ from `name` only by escaping. It looks up each
/// candidate, because a `SCAN` would cost time proportional to the size of the database.
pub async fn find_escaped_names(client: &LockClient, name: &str) -> Vec<String> {
    let mut candidates = vec![name.to_owned()];
    let matches: Vec<_> =
        name.match_indices(ESCAPED_CHARACTERS).take(MAX_VARIED_CHARACTERS).collect();
    // In reverse order, so that a replacement does not shift the remaining indices.
    for (index, character) in matches.into_iter().rev() {
        let sequence = if character == "_" { "%5F" } else { "%25" };
        for mut candidate in candidates.clone() {
            candidate.replace_range(index..=index, sequence);
            candidates.push(candidate);
        }
    }
    let lookups = candidates.into_iter().skip(1).map(async |candidate| {
        matches!(client.inspect(&candidate).await, Ok(Some(_))).then_some(candidate)
    });
    join_all(lookups).await.into_iter().flatten().collect()
}

/// Returns the key of `lock` without `prefix`.
pub fn get_name<'a>(lock: &'a LockInfo, prefix: &str) -> &'a str {
    lock.key.strip_prefix(prefix).unwrap_or(&lock.key)
}

fn unescape_name(name: &str) -> String {
    name.replace("%5F", "_").replace("%25", "%")
}
