//! Tests of batching and of the script's source.

use super::source::{LUA_FILES, get_source};
use super::*;
use crate::protocol::{Action, LockOptions};

fn create_operation(id: u64, lease_ms: u64, fair: bool, action: Action) -> Operation {
    let operation = Operation::unowned("k".into(), action);
    let lock_options = LockOptions { lease_ms, fair, ..operation.lock_options };
    Operation { id, lock_options, ..operation }
}

fn arrange_ids(mut operations: Vec<Operation>) -> Vec<Vec<u64>> {
    sort_operations(&mut operations);
    split_into_calls(&operations)
        .map(|call| call.iter().map(|operation| operation.id).collect())
        .collect()
}

#[test]
fn releases_go_first_and_no_acquire_overtakes_a_fair_one() {
    let acquire =
        Action::Acquire { queue: true, reserve_tokens: false, waiter_count: 1, proposed_token: 0 };
    let create_operations = |fair| {
        vec![
            create_operation(1, 9, fair, acquire),
            create_operation(2, 5, false, acquire),
            create_operation(3, 9, false, acquire),
            create_operation(4, 9, false, Action::Release { used: true }),
        ]
    };
    assert_eq!(arrange_ids(create_operations(false)), [&[4][..], &[2], &[1, 3]]);
    assert_eq!(arrange_ids(create_operations(true)), [[4], [1], [2], [3]]);
}

/// Lua converts these through a C `long`, which has 32 bits on a 32-bit server.
#[test]
fn script_has_no_integer_format_specifier() {
    for line in get_source().lines().filter(|line| line.contains("format(")) {
        assert!(!["%d", "%i", "%u", "%x"].iter().any(|it| line.contains(it)), "{line}");
    }
}

#[test]
fn no_lua_function_exceeds_50_lines() {
    for function in LUA_FILES.iter().flat_map(|(_, file)| file.split("local function ").skip(1)) {
        let line_count = function.lines().position(|line| line == "end").unwrap() + 1;
        assert!(line_count <= 50, "{line_count} lines: {function}");
    }
}

#[test]
fn every_constant_in_the_script_is_substituted() {
    let words = get_source().split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let is_constant = |word: &&str| word.contains('_') && word.starts_with(char::is_uppercase);
    assert_eq!(words.filter(is_constant).collect::<Vec<_>>(), [""; 0]);
}
