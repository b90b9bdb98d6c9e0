//! The `redislock` command.

mod arguments;
mod error;
mod escaping;
mod operations;
mod output;
mod run;

use std::process::ExitCode;
use std::time::Duration;

use clap::{CommandFactory, Parser};
use redislock_core::{Config, LockClient};

use crate::arguments::{Arguments, Command};
use crate::error::Error;
use crate::run::{Exit, Signals};

fn main() -> ExitCode {
    let result = run::dispatch_helper().unwrap_or_else(|| execute_command(Arguments::parse()));
    ExitCode::from(result.unwrap_or_else(|error| {
        output::print_error(&error.to_string());
        error.to_exit_code()
    }))
}

/// Returns the exit code.
fn execute_command(Arguments { url, prefix, json, command }: Arguments) -> Result<u8, Error> {
    match command {
        Command::Operation(operation) => {
            with_client(url, prefix, async |client| operation.execute(client, json).await)
        }
        Command::Run(arguments) => {
            // The client's threads must inherit the signal mask, so this comes first.
            let mut signals = Signals::intercept()?;
            let result = with_client(url, prefix, async |client| {
                run::run_locked(client, &arguments, &mut signals).await
            });
            signals.raise_pending_interrupt();
            result.map(Exit::raise_or_get_code)
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "redislock", &mut script);
            output::write_stdout(&script)?;
            Ok(0)
        }
    }
}

/// Runs `task` with a new client, and then shuts the client down whatever the result, so that no
/// key or queue entry outlives the process.
fn with_client<T>(
    url: Option<String>,
    prefix: Option<String>,
    task: impl AsyncFnOnce(&LockClient) -> Result<T, Error>,
) -> Result<T, Error> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut config = Config::from_env()?;
    config.url = url.unwrap_or(config.url);
    config.prefix = prefix.unwrap_or(config.prefix);
    let client = LockClient::new(config)?;
    let result = runtime.block_on(task(&client));
    runtime.block_on(client.shutdown(Duration::ZERO));
    result
}
