//! Runs a command with `REDIS_LOCK_URL` set to a temporary server. With `--postgres`, it also
//! sets `DATABASE_URL` to a temporary PostgreSQL.

use std::env;
use std::process::{Command, ExitCode};

use redislock_tests::{Postgres, Server};

fn main() -> ExitCode {
    let mut arguments = env::args_os().skip(1).peekable();
    let postgres = arguments.next_if_eq("--postgres").map(|_| Postgres::start());
    let (server, mut command) = (
        Server::start(),
        Command::new(
            arguments.next().expect("usage: with-server [--postgres] PROGRAM [ARGUMENT]..."),
        ),
    );
    let status = command
        .args(arguments)
        .env("REDIS_LOCK_URL", server.url())
        .envs(postgres.iter().map(|postgres| ("DATABASE_URL", postgres.url())))
        .status()
        .expect("failed to run the program");
    if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
