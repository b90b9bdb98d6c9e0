//! Redis Cluster's mapping of keys to hash slots.

use crc16::{State, XMODEM};

pub(crate) const SLOT_COUNT: usize = 16384;

/// The `redis` crate computes the same hash, but does not expose the slot's number.
pub(crate) fn get_slot(key: &str) -> usize {
    hash_bytes(find_hash_tag(key).unwrap_or(key).as_bytes())
}

pub(super) fn find_hash_tag(key: &str) -> Option<&str> {
    let (tag, _) = key.split_once('{')?.1.split_once('}')?;
    (!tag.is_empty()).then_some(tag)
}

/// The slot of `bytes`, ignoring any hash tag.
pub(super) fn hash_bytes(bytes: &[u8]) -> usize {
    usize::from(State::<XMODEM>::calculate(bytes)) % SLOT_COUNT
}
