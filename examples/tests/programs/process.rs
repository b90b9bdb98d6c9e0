//! A running example and its output.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use redislock_tests::{WAIT_TIMEOUT, wait_until_blocking};

/// Killed when dropped.
pub struct Process {
    pub child: Child,
    lines: Receiver<String>,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let (stdout, (sender, lines)) = (child.stdout.take().unwrap(), mpsc::channel());
        let stdout_lines = BufReader::new(stdout).lines();
        thread::spawn(move || {
            stdout_lines.map_while(Result::ok).try_for_each(|it| sender.send(it))
        });
        Self { child, lines }
    }

    #[track_caller]
    pub fn read_line(&mut self) -> String {
        self.lines.recv_timeout(WAIT_TIMEOUT).expect("the example prints a line")
    }

    /// Waits for a successful exit, and returns the unread lines.
    pub fn wait_for_output(mut self) -> Vec<String> {
        wait_until_blocking("the example exits", || self.child.try_wait().unwrap().is_some());
        let (status, lines) = (self.child.wait().unwrap(), self.lines.iter().collect());
        assert!(status.success(), "{status} after {lines:?}");
        lines
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

pub fn run_to_completion(command: &mut Command) -> Vec<String> {
    Process::spawn(command).wait_for_output()
}
