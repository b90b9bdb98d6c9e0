//! At most one timer for each entry of a table.

use std::collections::BTreeSet;

use slotmap::{Key, SecondaryMap};

use crate::time::MonotonicTime;

#[derive(Default)]
pub(super) struct Timers<K: Key> {
    ordered: BTreeSet<(MonotonicTime, K)>,
    by_key: SecondaryMap<K, MonotonicTime>,
}

impl<K: Key> Timers<K> {
    /// Makes the timer of `key` fire no later than `time`. An earlier timer is kept: handlers
    /// tolerate firing early, and most timers are cancelled before they fire.
    pub fn schedule_timer(&mut self, key: K, time: MonotonicTime) {
        if time < self.by_key.get(key).copied().unwrap_or(MonotonicTime::NEVER) {
            self.cancel_timer(key);
            self.by_key.insert(key, time);
            self.ordered.insert((time, key));
        }
    }

    pub fn cancel_timer(&mut self, key: K) {
        if let Some(time) = self.by_key.remove(key) {
            self.ordered.remove(&(time, key));
        }
    }

    pub fn get_next_timeout(&self) -> MonotonicTime {
        self.ordered.first().map_or(MonotonicTime::NEVER, |(time, _)| *time)
    }

    pub fn pop_expired(&mut self, now: MonotonicTime) -> Option<K> {
        let &(_, key) = self.ordered.first().filter(|(time, _)| *time <= now)?;
        self.cancel_timer(key);
        Some(key)
    }
}

#[cfg(test)]
mod tests {
    use slotmap::{DefaultKey, SlotMap};

    use super::*;

    #[test]
    fn each_key_fires_once_at_its_earliest_time() {
        let (mut keys, mut timers) = (SlotMap::new(), Timers::<DefaultKey>::default());
        let [first, second, cancelled] = [(); 3].map(|()| keys.insert(()));
        for (key, time) in [(second, 5), (second, 9), (first, 8), (first, 3), (cancelled, 1)] {
            timers.schedule_timer(key, MonotonicTime(time));
        }
        timers.cancel_timer(cancelled);
        assert_eq!(timers.get_next_timeout(), MonotonicTime(3));
        let fired = [2, 3, 4, 5, 9].map(|time| timers.pop_expired(MonotonicTime(time)));
        assert_eq!(fired, [None, Some(first), None, Some(second), None]);
    }
}
