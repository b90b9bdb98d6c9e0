//! Parses the value of one configuration field from text. An error describes the expected syntax.

use std::time::Duration;

use bytesize::ByteSize;

use super::schema::{Interop, Replicas, RestartGrace};
use crate::LockError;

/// Parses a duration as the configuration does: milliseconds, or text such as `90s` or `1m 30s`.
///
/// # Errors
/// [`LockError::Config`] if `text` is not a duration.
pub fn parse_duration(text: &str) -> Result<Duration, LockError> {
    parse_timeout(text).map_err(LockError::config)
}

/// Parses a lease as the configuration does: like [`parse_duration`], but a number from 1 to 999
/// needs a unit, since it is as likely to mean seconds as milliseconds.
///
/// # Errors
/// [`LockError::Config`] if `text` is not a duration, or needs a unit.
pub fn parse_live_time(text: &str) -> Result<Duration, LockError> {
    parse_lease(text).map_err(LockError::config)
}

pub(super) fn parse_timeout(text: &str) -> Result<Duration, String> {
    if let Some(milliseconds) = parse_integer(text) {
        return Ok(Duration::from_millis(milliseconds));
    }
    humantime::parse_duration(&text.trim().to_lowercase()).map_err(|error| {
        format!(
            "{text:?} is not a duration ({error}); write whole milliseconds, or a unit as in \"90s\""
        )
    })
}

pub(super) fn parse_lease(text: &str) -> Result<Duration, String> {
    match parse_integer(text) {
        Some(number @ 1..1000) => {
            Err(format!("{number} needs a unit; write \"{number}s\" or \"{number}ms\""))
        }
        _ => parse_timeout(text),
    }
}

pub(super) fn parse_restart_grace(text: &str) -> Result<RestartGrace, String> {
    if text.trim().eq_ignore_ascii_case("auto") {
        return Ok(RestartGrace::Auto);
    }
    parse_lease(text).map(RestartGrace::MinUptime).map_err(|cause| format!("{cause}, or \"auto\""))
}

pub(super) fn parse_size(text: &str) -> Result<usize, String> {
    // `ByteSize` would truncate "64.000" to 64 bytes, so it parses only text that has a unit.
    let byte_count = if text.contains(char::is_alphabetic) {
        text.trim().parse().ok().map(|ByteSize(byte_count)| byte_count)
    } else {
        parse_integer(text)
    };
    byte_count.and_then(|byte_count| byte_count.try_into().ok()).ok_or_else(|| {
        format!("{text:?} is not a size; write whole bytes, or a unit as in \"64 KiB\"")
    })
}

pub(super) fn parse_bool(text: &str) -> Result<bool, String> {
    match text.trim().to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(format!("{text:?} is neither true nor false")),
    }
}

pub(super) fn parse_replicas(text: &str) -> Result<Replicas, String> {
    if text.trim().eq_ignore_ascii_case("auto") {
        return Ok(Replicas::Auto);
    }
    let replica_count = parse_integer(text).and_then(|count| count.try_into().ok());
    replica_count
        .map(Replicas::Exactly)
        .ok_or_else(|| format!("{text:?} is neither \"auto\" nor a number"))
}

pub(super) fn parse_interop(text: &str) -> Result<Option<Interop>, String> {
    match text.trim().to_lowercase().as_str() {
        "setnx" => Ok(Some(Interop::Setnx)),
        "redisson" => Ok(Some(Interop::Redisson)),
        "" | "none" | "off" | "false" => Ok(None),
        _ => Err(format!("{text:?} is not \"setnx\", \"redisson\" or \"none\"")),
    }
}

/// Accepts `750` and `750.0`, but not `90.000`, where the point may be a thousands separator.
fn parse_integer(text: &str) -> Option<u64> {
    let text = text.trim();
    text.strip_suffix(".0").or(text.strip_suffix(".00")).unwrap_or(text).parse().ok()
}
