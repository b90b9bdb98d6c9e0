//! `run`: forwarding and re-raising signals.

use std::os::unix::process::ExitStatusExt;

use nix::sys::signal::Signal::{self, *};
use redislock_tests::{Flow, Proxy, Server, signal, wait_until_blocking};

use crate::{Job, count_entries, create_bash_command, create_command, get_process_state};
use crate::{run_redislock, wait_for_entries};

const TERMINATING_SIGNALS: [Signal; 7] =
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];

#[track_caller]
fn assert_terminated_by(job: &mut Job, expected: Signal) {
    let status = job.wait_for_status();
    assert_eq!((status.signal(), status.core_dumped()), (Some(expected as i32), false), "{status}");
}

#[test]
fn a_signal_that_terminates_the_command_is_raised_after_the_release() {
    let server = Server::start();
    for sent in TERMINATING_SIGNALS {
        let mut job = Job::start(&server, &["k"], "ulimit -c 0; echo; read line");
        signal(&job.process, sent);
        assert_terminated_by(&mut job, sent);
        assert_eq!(server.list_lock_keys(), [""; 0]);
    }
}

#[test]
fn a_trap_that_exits_with_128_plus_the_signal_counts_as_a_termination() {
    let server = Server::start();
    let mut job = Job::start(&server, &["k"], "trap 'exit 130' INT; echo; read line");
    signal(&job.process, SIGINT);
    assert_terminated_by(&mut job, SIGINT);
}

#[test]
fn a_command_that_handles_a_signal_keeps_its_exit_code() {
    let server = Server::start();
    let mut job = Job::start(&server, &["k"], "trap 'exit 9' TERM; echo; while :; do :; done");
    signal(&job.process, SIGTERM);
    assert_eq!((job.wait_for_code(), server.list_lock_keys()), (Some(9), vec![]));
}

#[test]
fn a_signal_sent_only_to_the_command_returns_an_exit_code() {
    let server = Server::start();
    assert_eq!(Job::start(&server, &["k"], "kill -TERM $$").wait_for_code(), Some(143));
}

#[test]
fn a_signal_to_the_commands_parent_reaches_redislock() {
    let server = Server::start();
    assert_terminated_by(&mut Job::start(&server, &["k"], "kill $PPID; echo; read line"), SIGTERM);
}

#[tokio::test]
async fn an_interrupt_during_the_release_is_raised() {
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    let mut job = Job::start(&server, &["k", "--url", &proxy.url()], "echo; read line; true");
    let release = proxy.hold(Flow::ToServer, Proxy::RELEASE);
    job.process.stdin.take();
    release.wait_until_triggered().await;
    signal(&job.process, SIGINT);
    proxy.set_round_trip(redislock_tests::ms(400));
    release.release().await;
    assert_terminated_by(&mut job, SIGINT);
    assert_eq!(server.list_lock_keys(), [""; 0]);
}

#[test]
fn a_signal_during_the_wait_removes_the_queue_entry_and_is_raised() {
    let server = Server::start();
    let _guard = server.client().lock("k").acquire_blocking().unwrap();
    for sent in TERMINATING_SIGNALS {
        let command = create_command(&server, &["run", "k", "--wait", "1h", "--", "true"]);
        let mut job = Job::spawn_without_reading(command);
        wait_for_entries(&server, 2);
        signal(&job.process, sent);
        assert_terminated_by(&mut job, sent);
        assert_eq!(count_entries(&server), 1, "{sent}");
    }
}

#[test]
fn an_ignored_signal_does_not_end_the_wait() {
    let server = Server::start();
    let _guard = server.client().lock("k").acquire_blocking().unwrap();
    let script = "trap '' HUP INT; exec $RL run k --wait 1h -- true";
    let mut job = Job::spawn_without_reading(create_bash_command(&server, script));
    wait_for_entries(&server, 2);
    [SIGHUP, SIGINT, SIGTERM].into_iter().for_each(|sent| signal(&job.process, sent));
    assert_terminated_by(&mut job, SIGTERM);
}

#[test]
fn under_nohup_sighup_does_not_end_the_command() {
    let server = Server::start();
    let script = r#"exec nohup $RL run k -- sh -c "trap 'exit 9' USR1; echo; while :; do :; done""#;
    let mut job = Job::spawn(create_bash_command(&server, script));
    signal(&job.process, SIGHUP);
    signal(&job.process, SIGUSR1);
    assert_eq!(job.wait_for_code(), Some(9));
}

#[test]
fn an_ignored_sigchld_does_not_discard_the_exit_code() {
    let server = Server::start();
    let script = "trap '' CHLD; exec $RL run k -- sh -c 'exit 3'";
    assert_eq!(Job::spawn(create_bash_command(&server, script)).wait_for_code(), Some(3));
}

#[test]
fn sigttin_does_not_stop_renewals() {
    let server = Server::start();
    let mut job = Job::start(&server, &["k", "--live-time", "900ms"], "echo; read line; true");
    signal(&job.process, SIGTTIN);
    assert_eq!(run_redislock(&server, &["run", "k", "--wait", "2s", "--", "true"]).0, 75);
    assert_eq!(job.close_stdin_and_wait(), Some(0));
}

#[test]
#[cfg(target_os = "linux")]
fn sigterm_reaches_a_step_in_another_process_group() {
    let server = Server::start();
    let step = "timeout 60 sh -c 'echo $$; exec sleep 60'";
    for script in [format!("{step}; :"), format!("({step} &); read line")] {
        let mut job = Job::start(&server, &["k"], &script);
        signal(&job.process, SIGTERM);
        assert_terminated_by(&mut job, SIGTERM);
        assert_eq!((get_process_state(&job.first_line), server.list_lock_keys()), (None, vec![]));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn sigterm_reaches_a_stopped_command() {
    let server = Server::start();
    let mut job = Job::start(&server, &["k"], "trap 'exit 9' TERM; echo $$; kill -STOP $$");
    wait_until_blocking("the command stops", || get_process_state(&job.first_line) == Some('T'));
    signal(&job.process, SIGTERM);
    assert_eq!(job.wait_for_code(), Some(9));
}
