//! A temporary PostgreSQL server, for the example that locks around transactions.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::server::find_free_port;
use crate::{signal, wait_until_blocking};

/// The user and group id of `nobody`. PostgreSQL refuses to run as root.
const UNPRIVILEGED_ID: u32 = 65534;

/// Stopped when dropped.
pub struct Postgres {
    port: u16,
    process: Child,
    _directory: TempDir,
}

impl Postgres {
    pub fn start() -> Self {
        let (port, directory) = (find_free_port(), TempDir::new().unwrap());
        let is_root = directory.path().metadata().unwrap().uid() == 0;
        if is_root {
            chown(&directory, Some(UNPRIVILEGED_ID), Some(UNPRIVILEGED_ID)).unwrap();
        }
        let (data_path, log_path) = (directory.path().join("data"), directory.path().join("log"));
        let log = fs::File::create(&log_path).unwrap();
        let spawn_program = |program: &str, arguments: &str| {
            let mut command = Command::new(program);
            if is_root {
                command.uid(UNPRIVILEGED_ID).gid(UNPRIVILEGED_ID);
            }
            command.args(arguments.split(' ')).env("PGDATA", &data_path).current_dir(&directory);
            command.stdout(log.try_clone().unwrap()).stderr(log.try_clone().unwrap());
            command.spawn().expect("initdb and postgres are on PATH; scripts/test installs them")
        };
        let read_log = || fs::read_to_string(&log_path).unwrap();
        let mut initdb = spawn_program("initdb", "--no-sync --no-locale -A trust -U postgres");
        assert!(initdb.wait().unwrap().success(), "initdb failed:\n{}", read_log());
        let arguments = format!("-F -h 127.0.0.1 -p {port} --unix_socket_directories=");
        let process = spawn_program("postgres", &arguments);
        let mut postgres = Self { port, process, _directory: directory };
        wait_until_blocking("PostgreSQL accepts connections", || {
            let status = postgres.process.try_wait().unwrap();
            assert!(status.is_none(), "postgres exited:\n{}", read_log());
            read_log().contains("ready to accept connections")
        });
        postgres
    }

    pub fn url(&self) -> String {
        format!("postgres://postgres@127.0.0.1:{}", self.port)
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        if let Ok(None) = self.process.try_wait() {
            // Unlike `SIGKILL`, this also ends its child processes.
            signal(&self.process, Signal::SIGQUIT);
            let _ = self.process.wait();
        }
    }
}
