//! `run`: options, exit codes and what the command inherits.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use redislock_tests::Server;

use crate::{Job, create_bash_command, run_json, run_redislock};

#[test]
fn three_concurrent_runs_execute_the_command_once() {
    let server = Server::start();
    let start_job = || Job::start(&server, &["job"], "echo ran; read line; exit 7");
    let jobs = std::thread::scope(|scope| {
        [(); 3].map(|()| scope.spawn(start_job)).map(|thread| thread.join().unwrap())
    });
    let mut results = jobs.map(|mut job| (job.close_stdin_and_wait(), job.first_line.clone()));
    results.sort();
    let expected = [(7, "ran"), (75, ""), (75, "")].map(|(code, line)| (Some(code), line.into()));
    assert_eq!(results, expected);
    assert_eq!(server.list_lock_keys(), [""; 0]);
}

#[test]
fn the_command_gets_verbatim_arguments_and_the_token() {
    let server = Server::start();
    assert_eq!(
        run_redislock(&server, &["run", "k", "--", "echo", "$HOME; *", "--json", "a\nb"]).1,
        "$HOME; * --json a\nb\n"
    );
    let job = Job::start(&server, &["k"], "echo $REDIS_LOCK_TOKEN $REDIS_LOCK_KEY; read line");
    let (token, key) = job.first_line.split_once(' ').unwrap();
    let lock = run_json(&server, &["show", "k"]);
    assert_eq!(
        (lock["holders"][0]["token"].to_string(), &lock["key"]),
        (token.into(), &key.into())
    );
}

#[test]
#[cfg(target_os = "linux")]
fn the_command_inherits_the_same_descriptors_and_signal_state_as_without_redislock() {
    let server = Server::start();
    let run_with_wrapper = |wrapper: &str| {
        let script = format!(
            "exec 7</dev/null; trap '' USR2
             {wrapper} ls /proc/self/fd
             {wrapper} grep SigBlk /proc/self/status
             {wrapper} bash -c 'trap -p USR2 PIPE'
             printf 'a\\nb\\n' | {{ {wrapper} sh -c 'read line; echo got $line'; cat; }}"
        );
        String::from_utf8(create_bash_command(&server, &script).output().unwrap().stdout).unwrap()
    };
    let expected = run_with_wrapper("");
    assert!(expected.contains("7\n") && expected.ends_with("got a\nb\n"), "{expected}");
    assert_eq!(run_with_wrapper("$RL run k --"), expected);
}

#[test]
fn a_script_without_a_shebang_runs_in_the_shell() {
    let server = Server::start();
    let path = server.file("script");
    // Written by another process: a concurrent fork could inherit the descriptor (`ETXTBSY`).
    create_bash_command(&server, &format!("echo 'exit 6' >{path:?}")).status().unwrap();
    fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
    assert_eq!(run_redislock(&server, &["run", "k", "--", path.to_str().unwrap()]).0, 6);
}

#[test]
fn each_failure_has_its_exit_code() {
    let server = Server::start();
    let run_line = |line: &str| run_redislock(&server, &line.split(' ').collect::<Vec<_>>());
    assert_eq!(run_line("run k -- no-such-program").0, 127);
    assert_eq!(run_line("run k -- /").0, 126);
    assert_eq!(run_line("run k --timeout soon -- true").0, 2);
    assert_eq!(run_line("run k --live-time 30 -- true").0, 2);
    assert_eq!(run_line("run k --permits 0 -- true").0, 2);
    assert_eq!(run_line("run k --hold-at-least 2s --hold-at-most 1s -- true").0, 78);
    assert_eq!(run_line("run k --hold-at-least 1M -- true").0, 0);
    assert_eq!(
        run_line("run k other --error taken -- true"),
        (75, "".into(), "redislock: taken\n".into())
    );
    assert_eq!(run_line("run k --on-busy 0 -- echo ran"), (0, "".into(), "".into()));
    assert_eq!(server.list_lock_keys(), ["REDIS_LOCK_k"]);
    server.kill();
    assert_eq!(run_line("run k --on-busy 0 -- true").0, 69);
}

#[test]
fn shared_and_permits_allow_concurrent_commands() {
    let server = Server::start();
    let start_job = |options| Job::start(&server, options, "echo in; read line");
    let shared = [&["a", "--shared"][..], &["a", "--shared"], &["a"]].map(start_job);
    let permits = [&["b", "--permits", "2"][..]; 3].map(start_job);
    for jobs in [shared, permits] {
        assert_eq!(jobs.each_ref().map(|job| &job.first_line), ["in", "in", ""]);
    }
}

#[test]
fn with_on_lost_finish_the_command_keeps_its_exit_code() {
    let server = Server::start();
    let mut job = Job::start(&server, &["k", "--on-lost", "finish"], "echo; read line; exit 5");
    assert_eq!(run_redislock(&server, &["unlock", "k"]).0, 0);
    assert_eq!(job.close_stdin_and_wait(), Some(5));
}

#[test]
fn every_runs_the_command_once_in_a_period() {
    let server = Server::start();
    // So long that the test does not cross the end of a period.
    let run_job =
        |name| run_redislock(&server, &["run", name, "--every", "520weeks", "--", "echo"]);
    assert_eq!(["a", "a", "b"].map(|name| run_job(name).0), [0, 75, 0]);
    assert_eq!(run_json(&server, &["show", "a"])["holders"][0]["kind"], "kept");
}

#[test]
fn every_runs_the_command_again_in_the_next_period() {
    let server = Server::start();
    for _ in 0..2 {
        let arguments = ["run", "k", "--every", "1s", "--timeout", "20s", "--", "echo", "ran"];
        assert_eq!(run_redislock(&server, &arguments).1, "ran\n");
    }
}

#[test]
fn a_label_over_the_limit_is_refused() {
    let server = Server::start();
    let arguments = ["run", "k", "--label", &"x".repeat(257), "--", "echo", "ran"];
    let (code, stdout, stderr) = run_redislock(&server, &arguments);
    assert!(code == 78 && stdout.is_empty() && stderr.contains("256"), "{stderr}");
}
