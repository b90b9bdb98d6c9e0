//! The `redislock` executable, as operators and scripts use it.

mod latency;
mod nesting;
mod operations;
mod processes;
mod run;
mod signals;
mod terminal;

use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};

use redislock_tests::{Server, wait_until_blocking};

const PROGRAM: &str = env!("CARGO_BIN_EXE_redislock");

/// Returns a command for `program` that does not inherit ignored signals, as it would if the tests
/// ran under `nohup` or as a background job.
fn create_default_signal_command(program: &str) -> Command {
    let mut command = Command::new("env");
    command.args(cfg!(target_os = "linux").then_some("--default-signal")).arg(program);
    command
}

fn create_command(server: &Server, arguments: &[&str]) -> Command {
    let mut command = create_default_signal_command(PROGRAM);
    command.args(arguments).env("REDIS_LOCK_URL", server.url()).stdin(Stdio::null());
    command
}

/// Returns a command that runs `script` in bash, where `$RL` is the executable.
fn create_bash_command(server: &Server, script: &str) -> Command {
    let mut command = create_default_signal_command("bash");
    command.args(["-c", script]).env("RL", PROGRAM).env("REDIS_LOCK_URL", server.url());
    command
}

/// Returns the exit code, stdout and stderr.
fn run_redislock(server: &Server, arguments: &[&str]) -> (i32, String, String) {
    let output = create_command(server, arguments).output().unwrap();
    let decode = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), decode(output.stdout), decode(output.stderr))
}

/// Runs with `--json`, and returns the parsed stdout.
fn run_json(server: &Server, arguments: &[&str]) -> serde_json::Value {
    serde_json::from_str(&run_redislock(server, &[arguments, &["--json"]].concat()).1).unwrap()
}

/// Returns the `ps` state of `pid`, such as `T` if it is stopped, or `None` if it has exited.
fn get_process_state(pid: &str) -> Option<char> {
    let output = Command::new("ps").args(["-o", "stat=", "-p", pid]).output().unwrap();
    String::from_utf8(output.stdout).unwrap().trim().chars().next().filter(|state| *state != 'Z')
}

fn wait_for_exit(pid: &str) {
    assert!(pid.parse::<u32>().is_ok(), "expected a pid, got {pid:?}");
    wait_until_blocking("the process exits", || get_process_state(pid).is_none());
}

/// Waits until the stored lock `k` has `count` holder and queue entries in total.
fn wait_for_entries(server: &Server, count: usize) {
    wait_until_blocking("the lock has the expected entries", || count_entries(server) == count);
}

fn count_entries(server: &Server) -> usize {
    let lock = run_json(server, &["show", "k"]);
    lock["holders"].as_array().map_or(0, Vec::len) + lock["waiters"].as_u64().unwrap_or(0) as usize
}

/// A process that has printed its first line or closed stdout. It is killed on drop.
struct Job {
    process: Child,
    stdout: BufReader<ChildStdout>,
    first_line: String,
}

impl Job {
    /// Starts `redislock run OPTIONS -- sh -c SCRIPT`.
    fn start(server: &Server, options: &[&str], script: &str) -> Self {
        let arguments = [&["run"], options, &["--", "sh", "-c", script]].concat();
        Self::spawn(create_command(server, &arguments))
    }

    fn spawn(command: Command) -> Self {
        let mut job = Self::spawn_without_reading(command);
        job.first_line = job.read_line();
        job
    }

    fn spawn_without_reading(mut command: Command) -> Self {
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let stdout = BufReader::new(process.stdout.take().unwrap());
        Self { process, stdout, first_line: String::new() }
    }

    fn read_line(&mut self) -> String {
        let mut line = String::new();
        self.stdout.read_line(&mut line).unwrap();
        line.trim().to_owned()
    }

    fn wait_for_status(&mut self) -> ExitStatus {
        let mut status = None;
        wait_until_blocking("the job exits", || {
            status = self.process.try_wait().unwrap();
            status.is_some()
        });
        status.unwrap()
    }

    fn wait_for_code(&mut self) -> Option<i32> {
        self.wait_for_status().code()
    }

    /// Closes stdin, which ends a `read` in the script, and returns the exit code.
    fn close_stdin_and_wait(&mut self) -> Option<i32> {
        self.process.stdin.take();
        self.wait_for_code()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}
