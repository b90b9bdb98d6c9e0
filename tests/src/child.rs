//! Runs a test's scenario in a process of its own, for global hooks and for what happens at exit.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{self, Child, Command, Output, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::{env, thread};

use crate::WAIT_TIMEOUT;

const ARGUMENT_VARIABLE: &str = "REDISLOCK_TEST_ARGUMENT";
/// Distinguishes a child's messages from the output of the test runner.
const MESSAGE_MARKER: &str = "@message ";

/// In a process that [`run_test_in_child`] started, the argument that it was given.
pub fn get_child_argument() -> Option<String> {
    env::var(ARGUMENT_VARIABLE).ok()
}

/// Runs the calling test again in a new process, where [`get_child_argument`] returns `argument`.
pub fn run_test_in_child(argument: &str) -> Output {
    build_command(argument).output().unwrap()
}

fn build_command(argument: &str) -> Command {
    let test_name = thread::current().name().expect("a test thread has a name").to_owned();
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([&test_name, "--exact", "--nocapture"]).env(ARGUMENT_VARIABLE, argument);
    command.env("REDIS_LOCK_URL", argument);
    command
}

/// Runs `scenario` in a new process, and fails if it does.
pub fn isolate_in_child(scenario: impl FnOnce()) {
    if get_child_argument().is_some() {
        return scenario();
    }
    let output = run_test_in_child("isolated");
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    print!("{text}");
    assert!(output.status.success() && text.contains("1 passed"), "the child process failed");
}

/// A process that runs the calling test again and exchanges messages with it. Killed when dropped.
pub struct TestChild {
    pub process: Child,
    messages: Receiver<String>,
}

impl TestChild {
    /// Like [`run_test_in_child`], but returns while the child runs.
    pub fn spawn(argument: &str) -> Self {
        let mut command = build_command(argument);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (stdout, (sender, messages)) = (process.stdout.take().unwrap(), mpsc::channel());
        thread::spawn(move || {
            for line in BufReader::new(stdout).lines().map_while(Result::ok) {
                line.split_once(MESSAGE_MARKER).map(|(_, text)| sender.send(text.to_owned()));
            }
        });
        Self { process, messages }
    }

    /// Sends a line for [`receive_from_parent`].
    pub fn send_message(&self, message: &str) {
        writeln!(self.process.stdin.as_ref().unwrap(), "{message}").unwrap();
    }

    /// Waits for the child's next [`send_to_parent`].
    #[track_caller]
    pub fn receive_message(&self) -> String {
        self.messages.recv_timeout(WAIT_TIMEOUT).expect("the child sends a message")
    }

    pub fn try_receive_message(&self) -> Option<String> {
        self.messages.try_recv().ok()
    }
}

impl Drop for TestChild {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

pub fn send_to_parent(message: impl std::fmt::Display) {
    println!("{MESSAGE_MARKER}{message}");
}

/// Waits for the next [`TestChild::send_message`], and exits if the parent has.
pub async fn receive_from_parent() -> String {
    let read_line = || io::stdin().lines().next().unwrap_or_else(|| process::exit(1)).unwrap();
    tokio::task::spawn_blocking(read_line).await.unwrap()
}
