//! The command-line interface.

use std::ffi::OsString;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum, ValueHint};
use clap_complete::Shell;
use redislock_core::{parse_duration, parse_live_time};

const AFTER_HELP: &str = "\
The configuration is read from the REDIS_LOCK_* variables. A NAME is a key without its prefix.

Exit codes: 1 not found, 2 usage error, 69 Redis unavailable, 70 lock lost, 74 system error, 75 lock
busy, 78 invalid configuration, 126 command not executable, 127 command not found. Otherwise `run`
exits with its command's code.";

/// Lists, inspects and unlocks Redis locks, or runs a command under one.
#[derive(Parser)]
#[command(name = "redislock", version, after_help = AFTER_HELP)]
pub struct Arguments {
    /// The Redis URL [default: REDIS_LOCK_URL]
    #[arg(long, global = true)]
    pub url: Option<String>,
    /// The key prefix [default: REDIS_LOCK_PREFIX, or "REDIS_LOCK_"]
    #[arg(long, global = true)]
    pub prefix: Option<String>,
    /// Prints JSON instead of text
    #[arg(long, global = true)]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    #[command(flatten)]
    Operation(Operation),
    /// Runs a command under a lock, with REDIS_LOCK_TOKEN and REDIS_LOCK_KEY set
    Run(Box<RunArguments>),
    /// Prints the completion script for a shell
    Completions { shell: Shell },
}

#[derive(Subcommand)]
pub enum Operation {
    /// Lists locks and their holders
    List {
        /// A glob: * matches any text and ? matches one character
        #[arg(default_value = "*")]
        pattern: String,
    },
    /// Shows a lock's holders and waiting clients
    Show { name: String },
    /// Evicts a lock's holders, notifies them and prints them
    Unlock {
        name: String,
        /// Evicts only the holder for which `show` prints this token
        #[arg(long)]
        token: Option<u64>,
    },
    /// Deletes a `once` record, so that the next call runs its body
    Forget { name: String },
    /// Tests the address, credentials, permissions, replicas and eviction policy
    Check,
}

#[derive(Args)]
#[command(after_help = "A DURATION is milliseconds, or text such as 90s or \"1m 30s\".")]
pub struct RunArguments {
    /// The lock's name; several locks are acquired all or none
    #[arg(required = true, value_name = "NAME")]
    pub names: Vec<String>,
    /// Waits for a busy lock, up to REDIS_LOCK_TIMEOUT
    #[arg(long)]
    pub blocked: bool,
    /// Waits for a busy lock, up to DURATION
    #[arg(long, visible_alias = "wait", value_name = "DURATION", value_parser = parse_duration)]
    pub timeout: Option<Duration>,
    /// The error message for a busy lock
    #[arg(long, value_name = "TEXT")]
    pub error: Option<String>,
    /// Exits with CODE and prints nothing if the lock is busy
    #[arg(long, value_name = "CODE")]
    pub on_busy: Option<u8>,
    /// The lease: how long the lock outlives a crash [default: REDIS_LOCK_LIVE_TIME, or 90s]
    #[arg(long, value_name = "DURATION", value_parser = parse_live_time)]
    pub live_time: Option<Duration>,
    /// Whether the lease is renewed
    #[arg(long, value_name = "BOOL", default_value = "true", action = clap::ArgAction::Set)]
    #[arg(value_parser = BoolishValueParser::new())]
    pub watchdog: bool,
    /// The action on the command when the lock is lost
    #[arg(long, value_name = "ACTION", default_value = "cancel", ignore_case = true)]
    pub on_lost: OnLost,
    /// Grants the lock in strict arrival order
    #[arg(long)]
    pub fair: bool,
    /// Acquires a read lock
    #[arg(long, conflicts_with = "permits")]
    pub shared: bool,
    /// Allows COUNT concurrent holders
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    pub permits: Option<u32>,
    /// Keeps the key locked for at least DURATION after the grant
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub hold_at_least: Option<Duration>,
    /// Loses the lock DURATION after the grant
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub hold_at_most: Option<Duration>,
    /// Runs at most once in each period of DURATION, over all hosts; other runs are busy
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    #[arg(conflicts_with_all = ["shared", "permits"])]
    pub every: Option<Duration>,
    /// Text that `show` prints with the holder, at most 256 bytes
    #[arg(long, value_name = "TEXT")]
    pub label: Option<String>,
    /// The program and its arguments, executed without a shell
    #[arg(last = true, required = true, value_hint = ValueHint::CommandName)]
    pub command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum OnLost {
    /// Kills the command's processes
    Cancel,
    /// Lets the command continue
    Finish,
}
