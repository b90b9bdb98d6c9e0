//! Hash slots, and the fencing counter that is stored in each.

use std::sync::OnceLock;

pub(crate) use crate::protocol::slot::{SLOT_COUNT, get_slot};

/// For each slot, the least number that, appended to the counter's name, hashes to it. A hash tag
/// would be simpler, but braces in the prefix could defeat it.
#[derive(Default)]
pub(super) struct SlotCounters(OnceLock<Vec<u32>>);

impl SlotCounters {
    /// Returns the name of the counter in the slot of `key`.
    pub fn get_counter_key(&self, base_name: &str, key: &str) -> String {
        let suffixes = self.0.get_or_init(|| find_suffixes(base_name));
        format!("{base_name}{}", suffixes[get_slot(key)])
    }
}

fn find_suffixes(base_name: &str) -> Vec<u32> {
    let mut suffixes = vec![0; SLOT_COUNT];
    // A hash tag in the prefix puts every key in one slot.
    if get_slot(&format!("{base_name}0")) == get_slot(&format!("{base_name}1")) {
        return suffixes;
    }
    let mut base_state = crc16::State::<crc16::XMODEM>::new();
    base_state.update(base_name.as_bytes());
    let hash_suffix = |suffix: u32| {
        let mut state = base_state;
        state.update(suffix.format_into(&mut core::fmt::NumBuffer::new()).as_bytes());
        usize::from(state.get()) % SLOT_COUNT
    };
    let mut missing_count = SLOT_COUNT;
    for suffix in 1..=u32::MAX {
        let found = &mut suffixes[hash_suffix(suffix)];
        if *found == 0 {
            *found = suffix;
            missing_count -= 1;
            if missing_count == 0 {
                break;
            }
        }
    }
    suffixes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_counter_shares_the_slot_of_its_key_with_any_prefix() {
        for prefix in ["", "REDIS_LOCK_", "{app}:", "a{", "{}", "}x{"] {
            let (counters, name) = (SlotCounters::default(), format!("{prefix}~redislock~fence"));
            for key in ["a", "{b}", "c}", "{}", "}x{", "订单"] {
                let key = format!("{prefix}{key}");
                assert_eq!(
                    get_slot(&counters.get_counter_key(&name, &key)),
                    get_slot(&key),
                    "{key}"
                );
            }
        }
    }

    #[test]
    fn only_the_first_nonempty_hash_tag_is_hashed() {
        assert_eq!(get_slot("123456789"), 0x31C3);
        assert_eq!(get_slot("a{123456789}{b}"), 0x31C3);
        assert_ne!(get_slot("{}{123456789}"), 0x31C3);
    }
}
