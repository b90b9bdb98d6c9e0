//! `run` under an interactive shell on a pseudo-terminal.

use redislock_tests::{Server, WAIT_TIMEOUT, wait_until_blocking};
use rexpect::session::{PtySession, spawn_command};

use crate::{PROGRAM, count_entries, create_default_signal_command, wait_for_entries};

const PROMPT: &str = "ready>";

/// An interactive bash, where `$RL` is the executable. Input is not echoed.
struct Shell(PtySession);

impl Shell {
    fn start(server: &Server) -> Self {
        let mut bash = create_default_signal_command("bash");
        bash.args(["--norc", "--noediting"]).env("REDIS_LOCK_URL", server.url());
        bash.env("TERM", "xterm").env("PS1", PROMPT).env("RL", PROGRAM).env("HISTFILE", "");
        let timeout_ms = WAIT_TIMEOUT.as_millis().try_into().ok();
        let mut shell = Self(spawn_command(bash, timeout_ms).unwrap());
        // An interactive shell ignores the `SIGTERM` that is sent on drop; `SIGKILL` follows this.
        shell.0.process_mut().set_kill_timeout(Some(0));
        shell.expect_output(PROMPT);
        shell
    }

    /// Returns the output that precedes `expected`.
    #[track_caller]
    fn expect_output(&mut self, expected: &str) -> String {
        self.0.exp_string(expected).unwrap()
    }

    #[track_caller]
    fn send_line(&mut self, line: &str, expected: &str) {
        self.0.send_line(line).unwrap();
        self.expect_output(expected);
    }

    /// Presses Ctrl and `key`, and returns the output that precedes the next prompt.
    #[track_caller]
    fn send_control(&mut self, key: char) -> String {
        self.0.send_control(key).unwrap();
        self.expect_output(PROMPT)
    }
}

/// Types a loop over `redislock run k -- COMMAND` and then `input`, directly and as a script.
/// Asserts that Ctrl-C after the output "started" ends the loop and releases the lock.
fn assert_ctrl_c_ends_loop(command: &str, input: &str) {
    let server = Server::start();
    let script = format!("for i in 1 2; do $RL run k -- {command}; echo continued; exit; done");
    let path = server.file("loop.sh");
    std::fs::write(&path, &script).unwrap();
    for line in [script, format!("bash {path:?}")] {
        let mut shell = Shell::start(&server);
        shell.send_line(&format!("{line}{input}"), "started");
        let output = shell.send_control('c');
        assert!(!output.contains("continued"), "{line}: {output}");
        shell.send_line("echo code $?", "code 130");
        assert_eq!(server.list_lock_keys(), [""; 0]);
    }
}

#[test]
fn ctrl_c_ends_a_loop() {
    assert_ctrl_c_ends_loop("sh -c 'echo started; exec sleep 60'", "");
}

#[test]
fn ctrl_c_ends_a_loop_whose_command_has_the_terminal() {
    assert_ctrl_c_ends_loop("sed s/input/started/", "\ninput");
}

#[test]
#[cfg(target_os = "linux")]
fn ctrl_c_reaches_a_step_in_another_process_group() {
    let step = r#"timeout 60 sh -c "echo started; exec sleep 60""#;
    assert_ctrl_c_ends_loop(&format!("sh -c 'read line; {step} & read line'"), "\ninput");
}

#[test]
#[cfg(target_os = "linux")]
fn ctrl_c_reaches_an_orphan_after_the_command_that_had_the_terminal_exits() {
    let server = Server::start();
    let mut shell = Shell::start(&server);
    // The orphan prints once the terminal's foreground process group is no longer the command's.
    let orphan =
        "while [ $(ps -o tpgid= -p $$) = $0 ]; do sleep 0.01; done; echo started; exec sleep 60";
    let script = format!("read line; timeout 60 sh -c '{orphan}' $$ &");
    let path = server.file("orphan.sh");
    std::fs::write(&path, script).unwrap();
    shell.send_line(&format!("$RL run k -- sh {path:?}\ninput"), "started");
    shell.send_control('c');
    assert_eq!(server.list_lock_keys(), [""; 0]);
}

#[test]
fn ctrl_c_ends_a_loop_that_waits_for_the_lock() {
    let server = Server::start();
    let _guard = server.client().lock("k").acquire_blocking().unwrap();
    let mut shell = Shell::start(&server);
    let line = "for i in 1 2; do $RL run k --wait 1m -- true; echo continued; exit; done";
    shell.send_line(line, "waiting for k");
    wait_for_entries(&server, 2);
    assert!(!shell.send_control('c').contains("continued"));
    assert_eq!(count_entries(&server), 1);
}

#[test]
fn a_wait_shows_progress_and_the_command_can_read_the_terminal() {
    let server = Server::start();
    let guard = server.client().lock("k").acquire_blocking().unwrap();
    let mut shell = Shell::start(&server);
    let line = "$RL run k --wait 1m -- sh -c 'echo name?; read name; echo hello $name'";
    shell.send_line(line, "waiting for k");
    drop(guard);
    shell.expect_output("name?");
    shell.send_line("you", "hello you");
    shell.expect_output(PROMPT);
}

#[test]
fn a_nested_command_can_read_the_terminal_and_be_suspended() {
    let server = Server::start();
    let mut shell = Shell::start(&server);
    shell.send_line("$RL run a -- $RL run b -- sed 's/^/got /'\none", "got one");
    assert!(shell.send_control('z').contains("Stopped"));
    shell.send_line("fg\ntwo", "got two");
    shell.send_control('c');
    assert_eq!(server.list_lock_keys(), [""; 0]);
}

#[test]
fn a_suspended_command_resumes_only_if_its_lock_is_held() {
    let server = Server::start();
    let mut shell = Shell::start(&server);
    shell.send_line("$RL run k --live-time 3s -- sed 's/^/got /'\none", "got one");
    assert!(shell.send_control('z').contains("Stopped"));
    shell.send_line("fg\ntwo", "got two");
    assert!(shell.send_control('z').contains("Stopped"));
    wait_until_blocking("the lease expires", || server.list_lock_keys().is_empty());
    shell.send_line("fg; echo code $?", "code 70");
}

#[test]
fn ctrl_z_suspends_the_calling_script_of_a_command_that_has_the_terminal() {
    let server = Server::start();
    let mut shell = Shell::start(&server);
    shell.send_line("sh -c '$RL run k -- sed s/^/got-/; echo code $?'\none", "got-one");
    assert!(shell.send_control('z').contains("Stopped"));
    shell.send_line("fg\ntwo", "got-two");
    assert!(shell.send_control('d').contains("code 0"));
}

#[test]
fn an_orphaned_job_that_needs_the_terminal_releases_its_lock() {
    let server = Server::start();
    let mut shell = Shell::start(&server);
    let line = "($RL run k -- sh -c 'until read line </dev/tty; do :; done' &)";
    shell.send_line(line, "needs the terminal");
    assert_eq!(server.list_lock_keys(), [""; 0]);
}
