//! The script's source, and the constants that it shares with the codec.

use foldhash::HashMap;
use once_cell::race::OnceBox;
use redis::Script;

use crate::protocol::MAX_LOCAL_HANDOFFS;

/// Pairs the name of each constant with its value as a Lua literal.
macro_rules! list_literals {
    ($($name:ident),* $(,)?) => {
        [$((stringify!($name), format!("{:?}", $name))),*]
    };
}

/// Defines constants, and `list_wire_literals` to return them for the script.
macro_rules! define_wire_constants {
    ($($(#[$attribute:meta])* $name:ident: $type:ty = $value:expr;)*) => {
        $($(#[$attribute])* pub(super) const $name: $type = $value;)*

        fn list_wire_literals() -> impl Iterator<Item = (&'static str, String)> {
            list_literals!($($name),*).into_iter()
        }
    };
}

define_wire_constants! {
    // Verbs.
    ACQUIRE: &str = "t";
    ACQUIRE_RESERVING: &str = "T";
    RENEW: &str = "r";
    RESTORE: &str = "s";
    RELEASE: &str = "f";
    INSPECT: &str = "i";
    EVICT: &str = "x";
    FORGET: &str = "d";
    /// Fails each operation with its item as the reason.
    REJECT: &str = "e";

    // Routes. The first two try the fast path.
    ROUTE_KEY_TTL: &str = "K";
    ROUTE_FIELD_TTL: &str = "F";
    ROUTE_DETAILED: &str = "D";
    HEADER_ARGUMENT_COUNT: usize = 7;

    // Options.
    FLAG_FIELD_TTL: &str = "F";
    FLAG_COMPANION: &str = "C";
    FLAG_ONCE: &str = "O";
    FLAG_QUEUE: &str = "Q";
    FLAG_USED: &str = "U";
    NO_INTEROP: &str = "-";
    INTEROP_SETNX: &str = "s";
    INTEROP_REDISSON: &str = "r";

    // Result codes.
    GRANTED_RESERVING: u64 = 1;
    GRANTED: u64 = 2;
    BUSY: u64 = 3;
    ABSENT: u64 = 4;
    FAILED: u64 = 5;
    LATE: u64 = 6;
    MISSING_MARK: u64 = 7;
    EXCLUDED: u64 = 8;
    FOUND: u64 = 9;
    RECORDED: u64 = 10;
    IN_GRACE: u64 = 11;
    ENTRY_LIMIT: u64 = 12;
    NOT_A_LOCK: u64 = 13;
    MISCONFIGURED: u64 = 14;

    // The stored format.
    RL1_TAG: &str = "RL1";
    KEY_TTL_TAG: &str = "RL2";
    FIELD_TTL_TAG: &str = "RL2F";
    MODE_FIELD: &str = "mode";
    RECORD_FIELD: &str = "record";
    /// The target of writes that must change nothing.
    UNUSED_FIELD: &str = "~redislock~";
    /// Stands in the position of the holder's id in the expanded form.
    HEADER_ID: &str = "*";
    HOLDER_PREFIX: &str = "h";
    WAITER_PREFIX: &str = "w";
    INTENT_SUFFIX: &str = "/0";

    // Entry states.
    HELD: &str = "h";
    RESERVED: &str = "r";
    KEPT: &str = "k";
    WAITS_FOR_GRANT: &str = "w";
    WAITS_FOR_RESERVATION: &str = "v";
    WAITS_FOR_RECORD: &str = "o";
    WAITS_BY_POLLING: &str = "p";
    INTENT: &str = "i";

    // The first letter of a `once` record's content.
    RECORD_UNFINISHED: &str = "s";
    RECORD_FAILED: &str = "f";
    RECORD_MISMATCH: &str = "m";

    // The first word of a push.
    PUSH_GRANTED: &str = "g";
    PUSH_RESERVED: &str = "r";
    PUSH_EVICTED: &str = "x";

    /// Two sweeps of a key are at least one millisecond apart for each this many holders.
    SWEPT_HOLDERS_PER_MS: u64 = 16;
    /// Even, so that no chunk of `HSET` splits a pair.
    MAX_COMMAND_ARGUMENTS: u64 = 2000;
    INTEROP_POLL_INTERVAL_MS: u64 = 10;
    /// Under `interop`, waiting calls leave a just released key free for the first
    /// `YIELD_WINDOW_MS` of each period.
    YIELD_PERIOD_MS: u64 = 50;
    YIELD_WINDOW_MS: u64 = 15;
}

// The script treats these as the default cases, and so never names them.
pub(super) const ROUTE_GENERAL: &str = "G";
pub(super) const RECORD_VALUE: &str = "v";
pub(super) const RECORD_UNSTORABLE: &str = "u";

/// The files of the script in order, each with the Lua condition under which it runs. Every call
/// pays for the functions that it defines, so it skips those of other operations. The locals of a
/// conditional file are private to it.
pub(super) const LUA_FILES: [(Option<&str>, &str); 17] = [
    (None, include_str!("../lua/fast_release.lua")),
    (None, include_str!("../lua/quorum_mark.lua")),
    (None, include_str!("../lua/fast_path.lua")),
    (None, include_str!("../lua/timing.lua")),
    (
        Some("route == ROUTE_KEY_TTL and #KEYS <= 2 and operation_count == 1 and not is_in_grace"),
        include_str!("../lua/fast_handoff.lua"),
    ),
    (None, include_str!("../lua/call.lua")),
    (None, include_str!("../lua/entries.lua")),
    (None, include_str!("../lua/storage.lua")),
    (None, include_str!("../lua/queue.lua")),
    (Some("options.has_once"), include_str!("../lua/once.lua")),
    (Some("options.interop or verb == EVICT"), include_str!("../lua/interop.lua")),
    (Some("is_acquire"), include_str!("../lua/acquire.lua")),
    (Some("verb == RENEW or verb == RESTORE"), include_str!("../lua/renew.lua")),
    (Some("verb == RELEASE"), include_str!("../lua/release.lua")),
    (Some("verb == EVICT"), include_str!("../lua/evict.lua")),
    (Some("verb == INSPECT or verb == FORGET"), include_str!("../lua/inspect.lua")),
    (None, include_str!("../lua/dispatch.lua")),
];

/// The script without comment lines, and with each constant replaced by its value. As locals the
/// constants would exceed Lua's limit of 200, and make every closure more expensive.
fn build_source() -> String {
    let literals: HashMap<_, _> = list_wire_literals().chain(list_rule_literals()).collect();
    let is_name_part = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let files = LUA_FILES.map(|(condition, file)| match condition {
        Some(condition) => format!("if {condition} then\n{file}end\n"),
        None => file.to_owned(),
    });
    let mut source = String::new();
    for line in files.iter().flat_map(|file| file.split_inclusive('\n')) {
        if line.trim_start().starts_with("--") {
            continue;
        }
        for piece in line.split_inclusive(|c| !is_name_part(c)) {
            let name = piece.trim_end_matches(|c| !is_name_part(c));
            source.extend([literals.get(name).map_or(name, String::as_str), &piece[name.len()..]]);
        }
    }
    source
}

/// Not a `LazyLock`: a child that is forked during its initialization would wait for it for ever.
pub(super) fn get_source() -> &'static str {
    static SOURCE: OnceBox<String> = OnceBox::new();
    SOURCE.get_or_init(|| Box::new(build_source()))
}

pub(super) fn get_source_hash() -> &'static str {
    static SCRIPT: OnceBox<Script> = OnceBox::new();
    SCRIPT.get_or_init(|| Box::new(Script::new(get_source()))).get_hash()
}

fn list_rule_literals() -> impl Iterator<Item = (&'static str, String)> {
    #[allow(clippy::wildcard_imports, reason = "the list below names them")]
    use crate::protocol::rules::*;

    list_literals!(
        BACKLOG_POLL_INTERVAL_MS,
        CLOCK_STEP_US,
        EARLY_WINDOW_DIVISOR,
        INTENT_TTL_MS,
        INTERVALS_PER_ENTRY,
        MAX_ADMISSION_STEPS,
        MAX_COUNTER_LEAD_US,
        MAX_EARLY_MS,
        MAX_ENTRIES,
        MAX_LOCAL_HANDOFFS,
        MAX_POLL_INTERVAL_MS,
        POLL_INTERVAL_MS,
        POLL_MARGIN_MS,
        POSITIONS_PER_INTERVAL,
        PUSH_WINDOW_DIVISOR,
        PUSH_WINDOW_MS,
        RESERVATION_MS,
        UNSUBSCRIBED_POLL_INTERVAL_MS,
    )
    .into_iter()
}
