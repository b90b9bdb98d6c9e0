//! The handles that this client has issued and that are not yet released, by key.
//!
//! Redis can grant a key to a local waiter while a local body still runs under it, if that body has
//! lost its lock and cannot be cancelled. This table detects the conflict.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;
use slotmap::SecondaryMap;
use smallvec::SmallVec;

use super::handle::LockHandle;
use super::ids::AcquisitionId;
use crate::protocol::Mode;

#[derive(Default)]
pub(super) struct LocalHolders {
    by_key: HashMap<Arc<str>, KeyHolders>,
    /// Each handle's index in `KeyHolders::handles`.
    indexes: SecondaryMap<AcquisitionId, usize>,
}

#[derive(Default)]
struct KeyHolders {
    handles: SmallVec<Arc<LockHandle>, 1>,
    /// Counts `handles`, so that the usual check needs no scan.
    modes: ModeCounts,
}

/// The number of holders in each mode.
#[derive(Default)]
struct ModeCounts(SmallVec<(Mode, usize), 1>);

impl ModeCounts {
    fn add_holder(&mut self, mode: Mode) {
        match self.0.iter_mut().find(|(counted, _)| *counted == mode) {
            Some((_, count)) => *count += 1,
            None => self.0.push((mode, 1)),
        }
    }

    fn remove_holder(&mut self, mode: Mode) {
        self.0.retain_mut(|(counted, count)| {
            *count -= usize::from(*counted == mode);
            *count > 0
        });
    }

    fn can_admit(&self, mode: Mode) -> bool {
        let holder_count: usize = self.0.iter().map(|(_, count)| count).sum();
        self.0.iter().all(|(counted, _)| match (*counted, mode) {
            (Mode::Shared, Mode::Shared) => true,
            (Mode::Permits(first), Mode::Permits(second)) => {
                holder_count < first.min(second) as usize
            }
            _ => false,
        })
    }
}

impl LocalHolders {
    pub fn add_handle(&mut self, handle: &Arc<LockHandle>) {
        let holders = self.by_key.entry(handle.key.clone()).or_default();
        self.indexes.insert(handle.acquisition, holders.handles.len());
        holders.handles.push(handle.clone());
        holders.modes.add_holder(handle.mode);
    }

    pub fn remove_handle(&mut self, handle: &LockHandle) {
        let Some(index) = self.indexes.remove(handle.acquisition) else { return };
        let Entry::Occupied(mut entry) = self.by_key.entry(handle.key.clone()) else { return };
        let holders = entry.get_mut();
        holders.handles.swap_remove(index);
        holders.modes.remove_holder(handle.mode);
        if let Some(moved) = holders.handles.get(index) {
            self.indexes.insert(moved.acquisition, index);
        } else if holders.handles.is_empty() {
            entry.remove();
        }
    }

    /// Whether a new holder in `mode` would overlap running bodies that it must exclude. A bare
    /// guard does not count: a program may keep a lost guard while it locks the key again.
    pub fn has_conflicting_body(&self, key: &str, mode: Mode) -> bool {
        self.by_key.get(key).filter(|holders| !holders.modes.can_admit(mode)).is_some_and(
            |holders| {
                let mut body_modes = ModeCounts::default();
                for handle in holders.handles.iter().filter(|handle| handle.has_body()) {
                    body_modes.add_holder(handle.mode);
                }
                !body_modes.can_admit(mode)
            },
        )
    }

    pub fn count_handles(&self) -> usize {
        self.indexes.len()
    }
}

#[cfg(test)]
mod tests {
    use slotmap::SlotMap;

    use super::*;
    use crate::time::MonotonicTime;

    fn create_holders(modes: &[Mode]) -> (LocalHolders, Vec<Arc<LockHandle>>) {
        let (mut holders, mut ids) = (LocalHolders::default(), SlotMap::with_key());
        let add_handle = |mode: &Mode| {
            let (id, deadline) = (ids.insert(()), MonotonicTime::NEVER);
            let handle = Arc::new(LockHandle::new("key".into(), "".into(), *mode, id, 1, deadline));
            holders.add_handle(&handle);
            handle
        };
        let handles = modes.iter().map(add_handle).collect();
        (holders, handles)
    }

    #[test]
    fn only_running_bodies_conflict_and_the_smallest_limit_applies() {
        use Mode::{Permits, Shared};
        for (held, requested, expected) in [
            (&[Shared, Shared][..], Shared, false),
            (&[Shared], Permits(2), true),
            (&[Permits(2)], Shared, true),
            (&[Permits(3), Permits(3)], Permits(3), false),
            (&[Permits(3), Permits(3)], Permits(2), true),
            (&[Permits(3), Permits(2)], Permits(3), true),
        ] {
            let (holders, handles) = create_holders(held);
            assert!(!holders.has_conflicting_body("key", requested));
            handles.iter().for_each(|handle| handle.mark_body_started());
            assert_eq!(holders.has_conflicting_body("key", requested), expected, "{held:?}");
        }
    }

    #[test]
    fn handles_are_removed_in_any_order() {
        let (mut holders, handles) = create_holders(&[Mode::Permits(3); 3]);
        for (index, expected_count) in [(0, 2), (2, 1), (2, 1), (1, 0)] {
            holders.remove_handle(&handles[index]);
            assert_eq!(holders.count_handles(), expected_count);
        }
        assert!(holders.by_key.is_empty());
    }
}
