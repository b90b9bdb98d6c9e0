//! Tables, JSON and error messages. Text from Redis is untrusted, so control characters are escaped.

use std::io::{self, Write};
use std::time::Duration;

use redislock_core::{CheckReport, Holder, LockInfo};
use serde::Serialize;
use tabwriter::TabWriter;

use crate::escaping::get_name;

const HOLDER_HEADER: &str = "KIND\tHOST\tPID\tTOKEN\tAGE\tLEASE LEFT";

/// A lock, with the name that `show` and `unlock` accept.
#[derive(Serialize)]
pub struct NamedLock<'a> {
    name: &'a str,
    #[serde(flatten)]
    lock: &'a LockInfo,
}

impl<'a> NamedLock<'a> {
    pub fn new(lock: &'a LockInfo, prefix: &str) -> Self {
        Self { name: get_name(lock, prefix), lock }
    }
}

/// Writes `bytes` to stdout. A closed pipe is not an error, so `| head` changes no exit code.
pub fn write_stdout(bytes: &[u8]) -> io::Result<()> {
    match io::stdout().write_all(bytes) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

pub fn print_error(message: &str) {
    let _ = writeln!(io::stderr(), "redislock: {}", escape_controls(message));
}

pub fn print_line(text: &str) -> io::Result<()> {
    write_stdout((escape_controls(text) + "\n").as_bytes())
}

pub fn print_json(value: &impl Serialize) -> io::Result<()> {
    print_line(&serde_json::to_string(value)?)
}

/// Prints one row for each holder of each of `locks`.
pub fn print_locks(locks: &[NamedLock<'_>]) -> io::Result<()> {
    // The name is the last column, so that a long name does not widen the other rows.
    let mut rows = vec![format!("{HOLDER_HEADER}\tWAITERS\tNAME")];
    for NamedLock { name, lock } in locks {
        for (columns, _) in format_holder_rows(lock) {
            rows.push(format!("{columns}\t{}\t{}", lock.waiters, name.escape_debug()));
        }
    }
    print_table(&rows)
}

/// Prints the holders of `lock` with their last renewal and label, and then its waiting clients.
pub fn print_lock_details(lock: &LockInfo) -> io::Result<()> {
    let mut rows = vec![format!("{HOLDER_HEADER}\tRENEWED\tLABEL")];
    for (columns, holder) in format_holder_rows(lock) {
        let since_renewal = holder.and_then(|holder| holder.since_renewal);
        let renewed = since_renewal.map_or("-".into(), |elapsed| format_duration(elapsed) + " ago");
        let label = holder.and_then(|holder| holder.label.as_deref()).unwrap_or("-");
        rows.push(format!("{columns}\t{renewed}\t{}", escape_controls(label)));
    }
    if !lock.waiting.is_empty() {
        rows.push("\nWAITING\tHOST\tPID\tCALLERS".to_owned());
    }
    for (position, client) in (1..).zip(&lock.waiting) {
        let (host, pid, callers) = (client.host.escape_debug(), client.pid, client.callers);
        rows.push(format!("{position}\t{host}\t{pid}\t{callers}"));
    }
    print_table(&rows)
}

/// Prints the holders that `unlock` evicted from the lock `name`.
pub fn print_eviction(name: &str, evicted: &LockInfo) -> io::Result<()> {
    if evicted.foreign {
        return print_line(&format!("unlocked {name:?}: deleted another library's lock"));
    }
    evicted.holders.iter().try_for_each(|holder| {
        let Holder { host, pid, token, .. } = holder;
        let label = holder.label.as_ref().map(|label| format!(", label {label:?}"));
        let label = label.unwrap_or_default();
        print_line(&format!("unlocked {name:?}: evicted {host}, pid {pid}, token {token}{label}"))
    })
}

/// Returns the columns of [`HOLDER_HEADER`] for each holder, or one row if `lock` has no holder.
fn format_holder_rows(lock: &LockInfo) -> Vec<(String, Option<&Holder>)> {
    if lock.holders.is_empty() {
        let kind = if lock.foreign { "foreign" } else { "free" };
        let remaining = lock.expires_in.map_or("-".to_owned(), format_duration);
        return vec![(format!("{kind}\t-\t-\t-\t-\t{remaining}"), None)];
    }
    let format_columns = |holder: &Holder| {
        let kind = format!("{:?}", holder.kind).to_lowercase();
        let (host, pid, token) = (holder.host.escape_debug(), holder.pid, holder.token);
        let [age, remaining] = [holder.age, holder.remaining].map(format_duration);
        format!("{kind}\t{host}\t{pid}\t{token}\t{age}\t{remaining}")
    };
    lock.holders.iter().map(|holder| (format_columns(holder), Some(holder))).collect()
}

pub fn print_report(report: &CheckReport) -> io::Result<()> {
    for server in &report.servers {
        let (address, replicas) = (&server.address, server.confirming_replicas);
        print_line(&format!("{address}: ok; replicas that confirm a lock: {replicas}"))?;
    }
    for entry in &report.protections {
        let state = if entry.is_on { "on" } else { "off" };
        print_line(&format!("{}: {state}; {}", entry.protection, entry.detail))?;
    }
    let is_printed = |warning: &&String| report.protections.iter().any(|it| it.detail == **warning);
    let mut warnings = report.warnings.iter().filter(|warning| !is_printed(warning));
    warnings.try_for_each(|warning| print_line(&format!("warning: {warning}")))
}

/// Aligns and prints `rows`, whose columns are separated by tabs.
fn print_table(rows: &[String]) -> io::Result<()> {
    let mut aligned = Vec::new();
    let mut table = TabWriter::new(&mut aligned);
    rows.iter().try_for_each(|row| writeln!(table, "{row}"))?;
    table.flush()?;
    write_stdout(&aligned)
}

/// Escapes control characters in JSON syntax, including the C1 range that serde_json leaves as is.
fn escape_controls(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            escaped.push_str(&format!("\\u{:04x}", u32::from(character)));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Formats `duration`, truncated to whole seconds if it is at least one second.
fn format_duration(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let truncated = if seconds > 0 { Duration::from_secs(seconds) } else { duration };
    humantime::format_duration(truncated).to_string()
}
