//! `run` inside `run`.
#![cfg(target_os = "linux")]

use nix::sys::signal::Signal;
use redislock_tests::{Server, signal};

use crate::{Job, PROGRAM, create_bash_command, create_command, wait_for_entries};

fn start_script(server: &Server, script: &str) -> Job {
    Job::spawn_without_reading(create_bash_command(server, &format!("exec {script}")))
}

#[test]
fn waiting_for_the_lock_of_an_enclosing_run_fails_at_once() {
    let server = Server::start();
    for (outer, inner) in [
        ("a", "a"),
        ("a", "a --shared"),
        ("a --shared", "a"),
        ("a --permits 2", "a --permits 1"),
        ("a b", "c a"),
        ("a -- $RL run b", "a"),
        ("a --permits 2 -- $RL run a --permits 2", "a --permits 2"),
    ] {
        let script = format!(
            "$RL run {outer} -- env -i $RL --url $REDIS_LOCK_URL run {inner} --timeout 1h -- true 2>&1"
        );
        let mut job = start_script(&server, &script);
        assert_eq!(job.wait_for_code(), Some(75), "{script}");
        assert!(job.read_line().contains("\"a\" is held by the enclosing"), "{script}");
        assert_eq!(server.list_lock_keys(), [""; 0]);
    }
    let script = "$RL run a -- $RL run a --blocked --on-busy 3 -- true";
    assert_eq!(start_script(&server, script).wait_for_code(), Some(3));
}

#[test]
fn a_compatible_nested_run_is_granted() {
    let server = Server::start();
    for options in ["--shared", "--permits 2"] {
        let script = format!("$RL run a {options} -- $RL run a {options} --timeout 1h -- true");
        assert_eq!(start_script(&server, &script).wait_for_code(), Some(0), "{script}");
    }
}

#[test]
fn a_nested_run_waits_for_another_holder() {
    let server = Server::start();
    let guard = server.client().lock("k").acquire_blocking().unwrap();
    let mut job = start_script(&server, "$RL run outer -- $RL run k --timeout 1h -- true");
    wait_for_entries(&server, 2);
    drop(guard);
    assert_eq!(job.wait_for_code(), Some(0));
}

#[test]
fn a_nested_reader_behind_a_queued_writer_fails_at_once() {
    let server = Server::start();
    let script = format!("echo; read line; {PROGRAM:?} run k --shared --timeout 1h -- true");
    let mut reader = Job::start(&server, &["k", "--shared"], &script);
    let mut writer = start_script(&server, "$RL run k --timeout 1h -- true");
    wait_for_entries(&server, 2);
    assert_eq!((reader.close_stdin_and_wait(), writer.wait_for_code()), (Some(75), Some(0)));
}

#[test]
fn a_daemon_may_wait_for_the_lock_of_the_run_that_started_it() {
    let server = Server::start();
    let script = format!("setsid {PROGRAM:?} run k --timeout 1m -- echo ran & echo; read line");
    let mut job = Job::start(&server, &["k"], &script);
    wait_for_entries(&server, 2);
    job.close_stdin_and_wait();
    assert_eq!(job.read_line(), "ran");
}

#[test]
fn a_nested_command_receives_a_signal_once() {
    let server = Server::start();
    let script = "count=0; trap 'count=$((count + 1)); echo' USR1; trap 'exit $count' TERM
                  echo; while :; do :; done";
    let arguments = ["run", "a", "--", PROGRAM, "run", "b", "--", "sh", "-c", script];
    let mut job = Job::spawn(create_command(&server, &arguments));
    signal(&job.process, Signal::SIGUSR1);
    job.read_line();
    signal(&job.process, Signal::SIGTERM);
    assert_eq!(job.wait_for_code(), Some(1));
}
