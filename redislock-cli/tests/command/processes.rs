//! `run`: which processes it waits for and kills.

use nix::sys::signal::Signal;
use redislock_tests::{Server, signal};

use crate::{Job, run_redislock, wait_for_exit};

/// Prints the pid of a grandchild that only `SIGKILL` terminates.
const IGNORE_SIGNALS: &str = "trap '' TERM HUP INT; sleep 60 & echo $!; wait";

#[test]
fn a_lost_lock_kills_the_process_group() {
    let server = Server::start();
    let mut job = Job::start(&server, &["k"], IGNORE_SIGNALS);
    assert_eq!(run_redislock(&server, &["unlock", "k"]).0, 0);
    assert_eq!(job.wait_for_code(), Some(70));
    wait_for_exit(&job.first_line);
    let mut job = Job::start(&server, &["k", "--hold-at-most", "1s"], IGNORE_SIGNALS);
    assert_eq!(job.wait_for_code(), Some(70));
}

#[test]
fn killing_redislock_kills_the_command() {
    let server = Server::start();
    let job = Job::start(&server, &["k"], IGNORE_SIGNALS);
    signal(&job.process, Signal::SIGKILL);
    wait_for_exit(&job.first_line);
}

#[test]
fn killing_the_supervisor_kills_the_command_and_releases_the_lock() {
    let server = Server::start();
    let mut job = Job::start(&server, &["k"], "sleep 60 & echo $!; kill -9 $PPID; wait");
    assert_eq!((job.wait_for_code(), server.list_lock_keys()), (Some(74), vec![]));
    wait_for_exit(&job.first_line);
}

#[cfg(target_os = "linux")]
mod linux {
    use std::io::Read;
    use std::process::Stdio;

    use nix::sys::signal::kill;
    use nix::unistd::Pid;

    use super::*;
    use crate::{create_bash_command, get_process_state};

    /// Prints the pid of a process in another process group.
    const TIMEOUT_STEP: &str = "timeout 60 sh -c 'echo $$; exec sleep 60'";

    fn assert_running_and_kill(pid: &str) {
        assert!(matches!(get_process_state(pid), Some('S' | 'R' | 'D')), "{pid} is not running");
        kill(Pid::from_raw(pid.parse().unwrap()), Signal::SIGKILL).unwrap();
    }

    #[test]
    fn the_lock_is_held_until_an_orphan_exits() {
        let server = Server::start();
        let script = "exec 3<&0; (while kill -0 $$ 2>&-; do :; done; echo; read line <&3) & exit 4";
        let mut job = Job::start(&server, &["k"], script);
        assert_eq!(run_redislock(&server, &["run", "k", "--wait", "300", "--", "true"]).0, 75);
        assert_eq!(job.close_stdin_and_wait(), Some(4));
    }

    #[test]
    fn a_daemon_is_neither_waited_for_nor_killed() {
        let server = Server::start();
        let mut job = Job::start(&server, &["k"], "setsid sh -c 'echo $$; exec sleep 60' &");
        assert_eq!(job.wait_for_code(), Some(0));
        assert_running_and_kill(&job.first_line);
    }

    #[test]
    fn other_process_groups_are_killed_on_a_loss_and_with_redislock() {
        let server = Server::start();
        let child = format!("echo; {TIMEOUT_STEP}; :");
        // Each line is printed once the subshell has exited and has orphaned `timeout`.
        let orphan =
            format!("({TIMEOUT_STEP} &) | head -1 | {{ read pid; echo; echo $pid; }}; read line");
        for (name, script) in [("child", child), ("orphan", orphan)] {
            let mut job = Job::start(&server, &[name], &script);
            let pid = job.read_line();
            assert_eq!(run_redislock(&server, &["unlock", name]).0, 0);
            assert_eq!(job.wait_for_code(), Some(70));
            wait_for_exit(&pid);

            let mut job = Job::start(&server, &[name], &script);
            let pid = job.read_line();
            signal(&job.process, Signal::SIGKILL);
            wait_for_exit(&pid);
        }
    }

    #[test]
    fn a_process_substitution_is_not_waited_for() {
        let server = Server::start();
        let script = "$RL run k -- echo logged > >(tee /dev/null); exit $?";
        let mut job = Job::spawn(create_bash_command(&server, script));
        assert_eq!((job.wait_for_code(), &*job.first_line), (Some(0), "logged"));
        assert_eq!(server.list_lock_keys(), [""; 0]);
    }

    #[test]
    fn an_inherited_child_is_not_waited_for_signalled_or_killed() {
        let server = Server::start();
        let script = "sleep 60 & exec $RL run k -- sh -c \"echo $!; read line; exit 3\"";
        let actions: [fn(&Server, &mut Job); 3] = [
            |_, job| assert_eq!(job.close_stdin_and_wait(), Some(3)),
            |_, job| signal(&job.process, Signal::SIGTERM),
            |server, _| assert_eq!(run_redislock(server, &["unlock", "k"]).0, 0),
        ];
        for end_command in actions {
            let mut job = Job::spawn(create_bash_command(&server, script));
            end_command(&server, &mut job);
            job.wait_for_status();
            assert_running_and_kill(&job.first_line);
        }
    }

    #[test]
    fn an_orphan_of_an_inherited_child_is_not_waited_for() {
        let server = Server::start();
        // The inherited child orphans a new process group once the command has written to `fifo`.
        let fifo = server.file("fifo");
        let script = format!(
            "mkfifo {fifo:?}; (read line <{fifo:?}; ({TIMEOUT_STEP} &)) &
             exec $RL run k -- sh -c 'echo >{fifo:?}; read line; exit 3'"
        );
        let mut job = Job::spawn(create_bash_command(&server, &script));
        assert_eq!(job.close_stdin_and_wait(), Some(3));
        assert_running_and_kill(&job.first_line);
    }

    /// Starts a command as `nobody`, under a `redislock` without permission to signal it.
    fn start_as_other_user(server: &Server, options: &str) -> Option<Job> {
        if procfs::process::Process::myself().unwrap().uid().unwrap() != 0 {
            eprintln!("skipped: only root can start a process as another user");
            return None;
        }
        let script = format!(
            "exec setpriv --bounding-set -kill $RL run k {options} -- \\
             setpriv --reuid 65534 sh -c 'echo $$; read line; exit 3'"
        );
        let mut command = create_bash_command(server, &script);
        std::os::unix::process::CommandExt::process_group(&mut command, 0).stderr(Stdio::piped());
        Some(Job::spawn(command))
    }

    #[test]
    fn a_process_of_another_user_is_reported_as_still_running_after_a_loss() {
        let server = Server::start();
        let Some(mut job) = start_as_other_user(&server, "") else { return };
        assert_eq!(run_redislock(&server, &["unlock", "k"]).0, 0);
        assert_eq!(job.wait_for_code(), Some(70));
        assert_running_and_kill(&job.first_line);
        let mut stderr = String::new();
        job.process.stderr.take().unwrap().read_to_string(&mut stderr).unwrap();
        assert!(stderr.contains("still running") && stderr.contains(&job.first_line), "{stderr}");
    }

    #[test]
    fn renewals_continue_if_a_process_of_another_user_cannot_be_suspended() {
        let server = Server::start();
        let Some(mut job) = start_as_other_user(&server, "--live-time 1500") else { return };
        signal(&job.process, Signal::SIGTSTP);
        assert_eq!(run_redislock(&server, &["run", "k", "--wait", "3s", "--", "true"]).0, 75);
        assert_eq!(job.close_stdin_and_wait(), Some(3));
    }

    #[test]
    fn a_real_time_signal_returns_its_exit_code() {
        let server = Server::start();
        assert_eq!(Job::start(&server, &["k"], "kill -40 $$").wait_for_code(), Some(168));
    }

    #[test]
    fn an_orphan_terminated_by_a_real_time_signal_has_no_effect() {
        let server = Server::start();
        let script = "pid=$(sleep 60 >&- & echo $!); kill -40 $pid
                      while kill -0 $pid 2>&-; do :; done; echo; read line; exit 3";
        assert_eq!(Job::start(&server, &["k"], script).close_stdin_and_wait(), Some(3));
    }
}
