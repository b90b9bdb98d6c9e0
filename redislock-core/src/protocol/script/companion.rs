//! The name of a lock's companion key, which is in the same cluster slot as the lock.
//!
//! A hash tag cannot achieve that for every key: one that contains `{}` is always hashed whole.
//! So the name ends in four letters that correct its checksum. CRC16 is linear, so the letters
//! follow from the difference between the two checksums.

use once_cell::race::OnceBox;

use crate::key::RESERVED_MARKER;
use crate::protocol::slot::{SLOT_COUNT, find_hash_tag, hash_bytes};

/// A letter is this byte with any low four bits.
const BASE_LETTER: u8 = b'@';

/// For each slot difference, the smallest low bits of four letters that cause it.
fn get_corrections() -> &'static [u16] {
    // Unlike a `LazyLock`, it cannot block a child that is forked during its initialization.
    static CORRECTIONS: OnceBox<Vec<u16>> = OnceBox::new();
    CORRECTIONS.get_or_init(|| {
        let mut corrections = vec![0; SLOT_COUNT];
        for bits in (0..=u16::MAX).rev() {
            corrections[hash_bytes(&split_nibbles(bits))] = bits;
        }
        Box::new(corrections)
    })
}

pub(super) fn get_companion_key(key: &str) -> Vec<u8> {
    let mut name = [key.as_bytes(), RESERVED_MARKER.as_bytes(), &[BASE_LETTER; 4]].concat();
    if find_hash_tag(key).is_none() {
        let bits = get_corrections()[hash_bytes(key.as_bytes()) ^ hash_bytes(&name)];
        name.truncate(name.len() - 4);
        name.extend(split_nibbles(bits).map(|nibble| BASE_LETTER | nibble));
    }
    name
}

fn split_nibbles(bits: u16) -> [u8; 4] {
    let [high, low] = bits.to_be_bytes();
    [high >> 4, high & 0xf, low >> 4, low & 0xf]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::slot::get_slot;

    #[test]
    fn every_slot_difference_has_a_correction() {
        for (difference, bits) in get_corrections().iter().enumerate() {
            assert_eq!(hash_bytes(&split_nibbles(*bits)), difference);
        }
    }

    #[test]
    fn companion_key_is_in_the_slot_of_its_lock_for_any_braces() {
        let parts = ["", "a", "REDIS_LOCK_", "{app}:", "a{", "{}", "}x{", "}", "{{", "订单"];
        for key in parts.iter().flat_map(|prefix| parts.map(|name| format!("{prefix}{name}"))) {
            let companion = String::from_utf8(get_companion_key(&key)).unwrap();
            assert_eq!(get_slot(&companion), get_slot(&key), "{companion}");
        }
    }
}
