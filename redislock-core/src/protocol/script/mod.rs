//! Encodes operations as calls of the Lua script, and decodes its replies.
//!
//! A call has operations of one [`BatchKind`].
//!
//! | part | content |
//! |---|---|
//! | `KEYS` | each operation's lock key; each one's companion key, if any; then `Context::internal_keys` |
//! | `ARGV[1..=7]` | the verb, the TTL, the deadline, the end of the restart grace, the route, the proposed token, the options |
//! | further `ARGV` | each operation's item, `<tag> <id> <request>`; then each one's details, on the detailed route |
//! | reply | the server time, then an index, a code and a value for each operation that did not simply succeed |
//!
//! An acquire that simply succeeds has the server time as its token. If all operations do, the
//! reply is that time alone, or zero if the call did not read the clock. A space and another token for
//! those acquires may follow the time.

mod companion;
mod decode;
mod encode;
mod source;
mod stored;
#[cfg(test)]
mod tests;

pub(crate) use self::decode::{FIELD_TTL_COMMANDS, REQUIRED_COMMANDS, decode};
use self::encode::BatchKind;
pub(crate) use self::encode::{Context, encode};
use super::Operation;

/// The most operations in one call, which bounds the time for which it blocks the server.
pub(crate) const MAX_BATCH: usize = 256;

/// Sorts operations that can share a call next to each other. Acquires keep their order if one
/// is `fair`.
pub(crate) fn sort_operations(operations: &mut [Operation]) {
    if operations.array_windows().all(|[first, second]| can_share_call(first, second)) {
        return;
    }
    let has_fair = operations.iter().any(|operation| operation.lock_options.fair);
    operations.sort_by_key(|operation| {
        let keeps_order = has_fair && operation.is_acquire();
        (keeps_order, (!keeps_order).then(|| BatchKind::from_operation(operation)))
    });
}

/// Splits `operations` into the slices that each make one call, keeping their order.
pub(crate) fn split_into_calls(operations: &[Operation]) -> impl Iterator<Item = &[Operation]> {
    operations.chunk_by(can_share_call).flat_map(|similar| similar.chunks(MAX_BATCH))
}

fn can_share_call(first: &Operation, second: &Operation) -> bool {
    let has_same_fields = first.action == second.action
        && first.lock_options == second.lock_options
        && first.get_once().is_some() == second.get_once().is_some();
    has_same_fields || BatchKind::from_operation(first) == BatchKind::from_operation(second)
}
