//! The holders and the wait queue of one key in a [`MemoryStore`](super::MemoryStore).

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::lock_info::{Holder, HolderKind, LockInfo};
use crate::protocol::Mode;
use crate::protocol::rules::Notification;
use crate::time::ms;

/// A client name and an acquisition id.
pub(super) type EntryId = (Arc<str>, u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum EntryState {
    Waiting {
        position: u64,
        notification: Notification,
    },
    Reserved,
    Held,
    /// Released, and locked until its expiry by `hold_at_least` or `every`.
    Kept,
}

/// A holder or a waiter. Times are server milliseconds.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub id: EntryId,
    pub state: EntryState,
    pub mode: Mode,
    pub lease_ms: u64,
    pub attempt: u32,
    pub caller_count: u32,
    pub label: String,
    pub token: u64,
    /// When the entry entered its state; for a waiter, its latest recorded acquire.
    pub since: u64,
    pub renewed_at: u64,
    pub expiry: u64,
}

impl Entry {
    pub fn format_id(&self) -> String {
        format!("{}/{}", self.id.0, self.id.1)
    }

    pub fn get_notification(&self) -> Option<Notification> {
        match self.state {
            EntryState::Waiting { notification, .. } => Some(notification),
            _ => None,
        }
    }

    /// Whether the entry has been granted the lock, unlike a waiter or a reservation.
    pub fn has_grant(&self) -> bool {
        matches!(self.state, EntryState::Held | EntryState::Kept)
    }
}

/// Entries with indexes that make each operation logarithmic. Reservations count as holders.
#[derive(Default)]
pub(super) struct Lock {
    entries: BTreeMap<EntryId, Entry>,
    queue: BTreeMap<u64, EntryId>,
    holders_by_expiry: BTreeSet<(u64, EntryId)>,
    /// Readers have zero permits.
    holders_by_permits: BTreeSet<(u32, EntryId)>,
}

impl Lock {
    pub fn get(&self, id: &EntryId) -> Option<&Entry> {
        self.entries.get(id)
    }

    /// Inserts `entry`, replacing the one with the same id.
    pub fn insert(&mut self, entry: Entry) {
        self.remove(&entry.id);
        if let EntryState::Waiting { position, .. } = entry.state {
            self.queue.insert(position, entry.id.clone());
        } else {
            self.holders_by_expiry.insert((entry.expiry, entry.id.clone()));
            self.holders_by_permits.insert((entry.mode.get_permits(), entry.id.clone()));
        }
        self.entries.insert(entry.id.clone(), entry);
    }

    pub fn remove(&mut self, id: &EntryId) {
        let Some(entry) = self.entries.remove(id) else { return };
        if let EntryState::Waiting { position, .. } = entry.state {
            self.queue.remove(&position);
        } else {
            self.holders_by_permits.remove(&(entry.mode.get_permits(), id.clone()));
            self.holders_by_expiry.remove(&(entry.expiry, entry.id));
        }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn has_live_entry(&self, now_ms: u64) -> bool {
        self.entries.values().any(|entry| entry.expiry > now_ms)
    }

    /// The holders, soonest expiry first.
    pub fn iter_holders(&self) -> impl Iterator<Item = &Entry> {
        self.holders_by_expiry.iter().filter_map(|(_, id)| self.entries.get(id))
    }

    /// The waiters in queue order, including expired ones that have not been discarded.
    pub fn iter_waiters(&self) -> impl DoubleEndedIterator<Item = &Entry> {
        self.queue.values().filter_map(|id| self.entries.get(id))
    }

    pub fn get_next_position(&self) -> u64 {
        self.queue.last_key_value().map_or(0, |(position, _)| position + 1)
    }

    /// An upper bound of the number of waiters in front of `position`.
    pub fn estimate_rank(&self, position: u64) -> u64 {
        let head = self.queue.first_key_value().map_or(position, |(head, _)| *head);
        (position - head).min(self.queue.len() as u64)
    }

    /// Whether a new holder in `mode` is compatible with the current holders.
    pub fn accepts(&self, mode: Mode) -> bool {
        match (self.holders_by_permits.first(), mode) {
            (None, _) => true,
            (Some((least, _)), Mode::Shared) => *least == 0,
            (Some((least, _)), Mode::Permits(permits)) => {
                self.holders_by_permits.len() < permits.min(*least) as usize
            }
        }
    }

    /// Whether no new holder of any mode is compatible.
    pub fn is_full(&self) -> bool {
        !self.accepts(Mode::Shared) && !self.accepts(Mode::Permits(u32::MAX))
    }

    /// Returns `None` if every entry has expired.
    pub fn describe(&self, key: &str, now_ms: u64) -> Option<LockInfo> {
        let is_live = |entry: &&Entry| entry.expiry > now_ms;
        let expiry = self.entries.values().filter(is_live).map(|entry| entry.expiry).max()?;
        let holders = self.iter_holders().filter(is_live).map(|entry| {
            let kind = HolderKind::from_mode(entry.mode, entry.state == EntryState::Kept);
            let id = entry.format_id();
            let get_elapsed = |time| ms(now_ms.saturating_sub(time));
            Holder::new(&id, kind, entry.token, get_elapsed(entry.since), ms(entry.expiry - now_ms))
                .with_details(get_elapsed(entry.renewed_at), &entry.label)
        });
        let waiters = self.iter_waiters().filter(is_live);
        let waiters = waiters.map(|entry| (&*entry.id.0, entry.caller_count as usize));
        Some(LockInfo::new(key, holders.collect(), waiters, Some(ms(expiry - now_ms))))
    }
}
