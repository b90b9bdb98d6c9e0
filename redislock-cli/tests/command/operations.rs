//! `list`, `show`, `unlock`, `forget` and `check`.

use std::process::Command;

use nix::sys::signal::Signal;
use redislock_core::{Key, LockError};
use redislock_tests::{Server, signal, wait_until_blocking};
use serde_json::Value;

use crate::{Job, create_command, run_json, run_redislock, wait_for_entries};

#[test]
fn list_and_show_print_the_holder() {
    let server = Server::start();
    let client = server.client();
    let guards = ["order_1", "user_1"].map(|key| client.lock(key).acquire_blocking().unwrap());
    server.run("SET REDIS_LOCK_order_2 theirs");

    let (code, table, _) = run_redislock(&server, &["list", "order_*"]);
    let rows: Vec<Vec<_>> = table.lines().map(|row| row.split_whitespace().collect()).collect();
    assert_eq!((code, rows.len()), (0, 3), "{table}");
    let (pid, token) = (std::process::id().to_string(), guards[0].token().to_string());
    assert_eq!([rows[1][0], rows[1][2], rows[1][3]], ["exclusive", &pid, &token]);
    assert_eq!(rows[2], ["foreign", "-", "-", "-", "-", "-", "0", "order_2"]);

    assert_eq!(run_json(&server, &["list"]).as_array().unwrap().len(), 3);
    let lock = run_json(&server, &["show", "user_1"]);
    assert_eq!([&lock["name"], &lock["key"]], ["user_1", "REDIS_LOCK_user_1"]);
    assert_eq!(lock["holders"][0]["token"], guards[1].token());
    assert!(lock["holders"][0]["remaining_ms"].as_u64().unwrap() > 60_000);
}

#[test]
fn a_free_lock_exits_with_one_and_a_pasted_prefix_is_reported() {
    let server = Server::start();
    assert_eq!(run_json(&server, &["show", "k"]), Value::Null);
    for subcommand in ["show", "unlock", "forget"] {
        let (code, _, stderr) = run_redislock(&server, &[subcommand, "REDIS_LOCK_k"]);
        assert!(code == 1 && stderr.contains("the name is \"k\""), "{stderr}");
    }
}

#[test]
fn control_characters_are_escaped() {
    let (server, name) = (Server::start(), "订单\u{1b}[2J\u{9b}\t\n\u{7f}");
    let _guard = server.client().lock(name).label(name).acquire_blocking().unwrap();
    assert_eq!(run_json(&server, &["list"])[0]["name"], name);
    for arguments in [&["list"][..], &["list", "--json"], &["show", name], &["unlock", name]] {
        let (code, output, _) = run_redislock(&server, arguments);
        assert!(code == 0 && output.contains("订单") && output.lines().count() <= 2, "{output:?}");
        assert!(!output.replace('\n', "").contains(char::is_control), "{output:?}");
    }
}

#[test]
fn check_distinguishes_success_invalid_configuration_and_an_outage() {
    let server = Server::start();
    assert_eq!(run_json(&server, &["check"])["servers"][0]["confirming_replicas"], 0);
    let (code, _, stderr) =
        run_redislock(&server, &["check", "--url", "http://u:secret@127.0.0.1:1"]);
    assert!(code == 78 && stderr.contains("redis://") && !stderr.contains("secret"));
    server.kill();
    let (code, _, stderr) = run_redislock(&server, &["check"]);
    assert!(code == 69 && stderr.contains(&server.port.to_string()), "{stderr}");
}

#[test]
fn check_prints_one_line_for_each_protection() {
    let server = Server::with("user default on nopass ~* &* +@all -wait");
    let (code, output, _) = run_redislock(&server, &["check"]);
    let states: Vec<_> = output.lines().skip(1).filter_map(|line| line.split(';').next()).collect();
    assert_eq!(
        states,
        ["eviction: on", "replicas: on", "restart detection: on", "permissions: off"]
    );
    assert!(code == 0 && output.contains("allow +wait"), "{output}");
}

#[test]
fn a_closed_pipe_changes_no_exit_code() {
    let server = Server::start();
    let _guard = server.client().lock("held").acquire_blocking().unwrap();
    for (arguments, expected_code) in
        [("show free --json", 1), ("unlock free --json", 1), ("show held", 0), ("list", 0)]
    {
        let (_, writer) = std::io::pipe().unwrap();
        let mut command = create_command(&server, &arguments.split(' ').collect::<Vec<_>>());
        let output = command.stdout(writer).output().unwrap();
        assert_eq!(output.status.code(), Some(expected_code), "{arguments}");
    }
}

#[test]
fn list_matches_an_escaped_name_by_its_unescaped_text() {
    let server = Server::start();
    let client = server.client();
    let _guards = ["org_42", "org-42", "5%_off"]
        .map(|part| client.lock(Key::new("plan").part(part).part(7)).acquire_blocking().unwrap());
    for (pattern, expected_name) in [
        ("*org_42*", "plan_org%5F42_7"),
        ("*org%5F42*", "plan_org%5F42_7"),
        ("plan_org_4?_7", "plan_org%5F42_7"),
        ("*%5F42*", "plan_org%5F42_7"),
        ("*5%_off*", "plan_5%25%5Foff_7"),
        ("plan_5??off_7", "plan_5%25%5Foff_7"),
        ("*5%2*", "plan_5%25%5Foff_7"),
        ("*%25%*", "plan_5%25%5Foff_7"),
    ] {
        let locks = run_json(&server, &["list", pattern]);
        let names: Vec<_> = locks.as_array().unwrap().iter().map(|lock| &lock["name"]).collect();
        assert_eq!(names, [expected_name], "{pattern}");
    }
}

#[test]
fn show_and_unlock_suggest_the_escaped_name() {
    let server = Server::start();
    let key = Key::new("user_plan").part("org_42").part("5%").part("a_b");
    let guard = server.client().lock(&key).acquire_blocking().unwrap();
    for subcommand in ["show", "unlock"] {
        for name in ["user_plan_org_42_5%_a_b", "REDIS_LOCK_user_plan_org_42_5%_a_b"] {
            let (code, _, stderr) = run_redislock(&server, &[subcommand, name]);
            assert!(code == 1 && stderr.contains(&format!("\"{key}\"")), "{stderr}");
        }
    }
    assert_eq!(server.list_lock_keys(), [guard.key()]);
}

#[test]
fn the_bash_completion_script_completes_subcommands_and_flags() {
    let script = r#"eval "$("$0" completions bash)"
        complete_word() { COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _redislock "$1" "${@: -1}" "${@: -2:1}"; }
        complete_word redislock unl; echo "${COMPREPLY[@]}"
        complete_word redislock run --hold-at-l; echo "${COMPREPLY[@]}""#;
    let output = Command::new("bash").args(["-c", script, crate::PROGRAM]).output().unwrap();
    assert_eq!(String::from_utf8(output.stdout).unwrap(), "unlock\n--hold-at-least\n");
}

#[test]
fn show_prints_a_killed_holder_and_its_waiters_and_a_stale_token_evicts_nobody() {
    let server = Server::start();
    let stale_token = run_redislock(&server, &["run", "k", "--", "printenv", "REDIS_LOCK_TOKEN"]).1;
    let holder =
        Job::start(&server, &["k", "--label", "order 7"], "echo $REDIS_LOCK_TOKEN; read line");
    signal(&holder.process, Signal::SIGKILL);
    let mut waiters = [2, 3, 4].map(|entry_count| {
        let command = create_command(&server, &["run", "k", "--timeout", "1m", "--", "true"]);
        let waiter = Job::spawn_without_reading(command);
        wait_for_entries(&server, entry_count);
        waiter
    });
    wait_until_blocking("the last renewal is a second old", || {
        run_json(&server, &["show", "k"])["holders"][0]["since_renewal_ms"].as_u64() >= Some(1000)
    });

    let (code, table, _) = run_redislock(&server, &["show", "k"]);
    let rows: Vec<Vec<_>> = table.lines().map(|row| row.split_whitespace().collect()).collect();
    assert_eq!((code, rows.len()), (0, 7), "{table}");
    let (host, pid, token) = (rows[1][1], holder.process.id().to_string(), &*holder.first_line);
    assert_eq!(rows[1][..4], ["exclusive", host, &pid, token]);
    let [.., since_renewal, "ago", "order", "7"] = rows[1][..] else { panic!("{table}") };
    assert!(humantime::parse_duration(since_renewal).unwrap().as_secs() >= 1, "{table}");
    for (row, waiter) in rows[4..].iter().zip(&waiters) {
        assert_eq!(row[1..], [host, &waiter.process.id().to_string(), "1"]);
    }

    let (code, stdout, stderr) =
        run_redislock(&server, &["unlock", "k", "--token", stale_token.trim()]);
    assert!(code == 1 && stdout.is_empty() && stderr.contains("no holder with token"), "{stderr}");
    let lock = run_json(&server, &["show", "k"]);
    assert_eq!(lock["holders"][0]["token"].to_string(), token);
    assert_eq!(lock["waiting"].as_array().unwrap().len(), 3);

    let (code, stdout, _) = run_redislock(&server, &["unlock", "k", "--token", token]);
    let expected = format!("evicted {host}, pid {pid}, token {token}, label \"order 7\"\n");
    assert!(code == 0 && stdout.ends_with(&expected), "{stdout}");
    assert_eq!(waiters.each_mut().map(Job::wait_for_code), [Some(0); 3]);
}

#[test]
fn unlock_with_a_token_evicts_one_of_several_holders() {
    let server = Server::start();
    let start_reader = |label| {
        Job::start(&server, &["k", "--shared", "--label", label], "echo $REDIS_LOCK_TOKEN; cat")
    };
    let [mut first, mut second] = ["first", "second"].map(start_reader);
    let result = run_json(&server, &["unlock", "k", "--token", &second.first_line]);
    assert_eq!(result["evicted"].as_array().unwrap().len(), 1);
    assert_eq!(
        (&result["unlocked"], &result["evicted"][0]["label"]),
        (&true.into(), &"second".into())
    );
    assert_eq!((second.wait_for_code(), first.close_stdin_and_wait()), (Some(70), Some(0)));
}

#[test]
fn unlock_deletes_a_foreign_lock_but_no_application_data() {
    let server = Server::start();
    server.run("SET lock theirs EX 100");
    server.run("RPUSH orders 7");
    let run_unlock = |name| run_redislock(&server, &["--prefix", "", "unlock", name]);
    assert_eq!(run_unlock("lock").1, "unlocked \"lock\": deleted another library's lock\n");
    assert_eq!(run_unlock("orders").0, 78);
    assert_eq!(server.list_lock_keys(), ["orders"]);
}

#[test]
fn forget_makes_the_next_once_call_run() {
    let server = Server::start();
    let client = server.client();
    let call_once = |value: u32| {
        let request = client.lock("k").once(redislock_tests::ms(600_000));
        request.try_run_blocking(|| Ok::<_, LockError>(value)).unwrap()
    };
    assert_eq!([1, 2].map(call_once), [1, 1]);
    assert_eq!(run_redislock(&server, &["forget", "k"]).0, 0);
    let (code, _, stderr) = run_redislock(&server, &["forget", "k"]);
    assert!(code == 1 && stderr.contains("no once record"), "{stderr}");
    assert_eq!(call_once(3), 3);
    assert_eq!(run_json(&server, &["forget", "k"])["forgotten"], true);
}
