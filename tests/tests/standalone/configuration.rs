//! Parsing of the configuration from files, variables and URLs.

use std::process::Command;

use redislock_core::{Config, LockClient, LockError, default_client, redis_lock, set_default};
use redislock_tests::*;
use serde_json::json;

fn build_expected_config() -> Config {
    let mut config = Config::default();
    config.url = "redis://cache:6379".into();
    (config.live_time, config.timeout) = (ms(90_000), ms(1500));
    (config.allow_eviction, config.replicas) = (true, 2.into());
    config.tls.ca_file = Some("ca.pem".into());
    config
}

#[test]
fn every_spelling_parses_to_the_same_configuration() {
    let from_toml = r#"
        URL = " redis://cache:6379 "
        live-time = "1m 30S"
        Timeout = 1500
        allowEviction = "Yes"
        replicas = " 2"
        tls = { ca-file = "ca.pem" }
    "#;
    let from_json = r#"{"url": "redis://cache:6379", "liveTime": 90000, "timeout": "1.5 s", "password": null,
        "allow_eviction": true, "replicas": 2, "tls.caFile": "ca.pem"}"#;
    assert_eq!(toml::from_str::<Config>(from_toml).unwrap(), build_expected_config());
    assert_eq!(serde_json::from_str::<Config>(from_json).unwrap(), build_expected_config());
    assert_eq!(serde_json::from_str::<Config>("{}").unwrap(), Config::default());
}

#[test]
fn an_invalid_field_is_refused_with_its_cause() {
    for (text, cause) in [
        ("livetme = 5", "unknown setting \"livetme\""),
        ("live_time = \"soon\"", "live_time: \"soon\" is not a duration"),
        ("timeout = -1", "timeout: \"-1\" is not a duration"),
        ("timeout = 1.5", "whole milliseconds"),
        ("live_time = 1000\nliveTime = 2000", "set twice"),
        ("replicas = \"all\"", "neither \"auto\" nor a number"),
        ("timeout = '90.000'", "whole milliseconds"),
        ("live_time = 30", "write \"30s\" or \"30ms\""),
        ("live_time = 90.0", "needs a unit"),
        ("password = 4711.50", "password: expected a string"),
        ("sentinel_password = true", "enclose the value in quotes"),
        ("prefix = 0x10", "enclose the value in quotes"),
        ("tls = true", "rediss://"),
    ] {
        let error = toml::from_str::<Config>(text).unwrap_err().message().to_owned();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn an_invalid_url_is_refused_without_its_password() {
    for (url, cause) in [
        ("", "REDIS_LOCK_URL"),
        ("cache:6379", "use redis://"),
        ("http://u:hunter2@cache", "use redis://"),
        ("redis://u:hunter2@a,b", "several hosts"),
        ("redis://u:hunter2/x@a", "%2F"),
        ("redis://u:hunter2", "url ="),
        ("redis://a?password=hunter2", "no options"),
        ("rediss://u:hunter2@a#insecure", "no options"),
        ("redis+quorum://u:hunter2@a,b", "three"),
        ("redis://hunter2@a", "write :password@"),
        ("redis://a?protocol=resp3&password=hunter2", "no options"),
        ("redis://:hunter2@a,:hunter2@b", "several hosts"),
        ("redis+cluster://:hunter2@a,:hunter2x@b", "different credentials"),
        ("redis+cluster://redis://:hunter2@a,redis://:hunter2@b", "scheme once"),
        ("redis+quorum://a,b,A:6379", "twice"),
        ("redis+sentinel://u:hunter2@a", "name"),
    ] {
        let mut config = Config::default();
        config.url = url.into();
        let (debug_output, result) = (format!("{config:?}"), LockClient::new(config));
        assert!(
            !format!("{debug_output} {result:?}").contains("hunter2"),
            "{debug_output} {result:?}"
        );
        assert_error(result, 500, cause);
    }
}

#[test]
fn a_whole_number_may_have_a_decimal_point() {
    let config: Config =
        serde_json::from_str(r#"{"timeout": 750.0, "live_time": 3e4, "replicas": 2.0}"#).unwrap();
    assert_eq!(
        (config.timeout, config.live_time, config.replicas),
        (ms(750), ms(30_000), 2.into())
    );
}

/// Asserts that two clients with this configuration authenticate and exclude each other.
async fn assert_locks(config: &Config) {
    let create_client = || LockClient::new(config.clone()).unwrap();
    let guard = create_client().lock("k").await.unwrap_or_else(|error| panic!("{error}"));
    assert_busy(create_client().lock("k").await);
    guard.unlock().await.unwrap();
}

#[tokio::test]
async fn a_url_may_have_a_protocol_option_or_only_a_username() {
    let server = Server::with(
        "user app on >p@ss,word ~* &* +@all\nuser default on nopass +@all -@scripting",
    );
    let address = format!("127.0.0.1:{}", server.port);
    for table in [
        json!({"url": format!("redis://app:p@ss,word@{address}/1?protocol=resp3")}),
        json!({"url": format!("redis://app@{address}"), "password": "p@ss,word\r\n"}),
    ] {
        assert_locks(&serde_json::from_value(table).unwrap()).await;
    }
}

#[tokio::test]
async fn each_host_of_a_list_may_repeat_the_password() {
    let server_config = "user app on >secret ~* &* +@all\nuser default on nopass +@all -@scripting";
    let servers = [(); 3].map(|()| Server::with(server_config));
    let hosts = servers.each_ref().map(|server| format!("app:secret@127.0.0.1:{}", server.port));
    let mut config = Config::default();
    config.url = format!("redis+quorum://{}", hosts.join(","));
    assert_locks(&config).await;
}

/// Variables and the default client belong to a process, so this reruns `test` in a subprocess.
/// Returns whether the caller is that subprocess.
fn enter_subprocess(test: &str, variables: &[(&str, &str)]) -> bool {
    if std::env::var_os("IS_TEST_SUBPROCESS").is_some() {
        return true;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args(["--exact", test])
        .env_clear()
        .env("IS_TEST_SUBPROCESS", "1")
        .envs(variables.iter().copied());
    let output = String::from_utf8(command.output().unwrap().stdout).unwrap();
    assert!(output.contains("ok. 1 passed"), "{output}");
    false
}

#[test]
fn environment_variables_parse_to_the_same_configuration() {
    let variables = [
        ("REDIS_LOCK_URL", "redis://cache:6379 "),
        ("redis_lock_live_time", "90 Seconds"),
        ("REDIS_LOCK_TIMEOUT", " 1500"),
        ("REDIS_LOCK_ALLOW_EVICTION", "ON"),
        ("REDIS_LOCK_REPLICAS", "2"),
        ("REDIS_LOCK_TLS_CA_FILE", "ca.pem"),
        ("REDIS_LOCK_COMMAND_TIMEOUT", ""),
    ];
    if enter_subprocess(
        "configuration::environment_variables_parse_to_the_same_configuration",
        &variables,
    ) {
        assert_eq!(Config::from_env().unwrap(), build_expected_config());
    }
}

#[test]
fn a_variable_with_retained_quotes_is_refused() {
    let test = "configuration::a_variable_with_retained_quotes_is_refused";
    for variable in [
        ("REDIS_LOCK_PREFIX", "\"APP_\""),
        ("REDIS_LOCK_PREFIX", "''"),
        ("REDIS_LOCK_URL", "\"redis://cache\"\r"),
        ("REDIS_LOCK_PASSWORD", "'secret'"),
    ] {
        if enter_subprocess(test, &[variable]) {
            assert_error(Config::from_env(), 500, "enclosed in quotes");
        }
    }
}

#[test]
fn a_variable_with_a_retained_comment_is_refused() {
    let test = "configuration::a_variable_with_a_retained_comment_is_refused";
    if enter_subprocess(test, &[("REDIS_LOCK_PREFIX", "APP_  # production")]) {
        assert_error(Config::from_env(), 500, "REDIS_LOCK_PREFIX: the value contains a # comment");
    }
}

#[test]
fn a_password_variable_loses_only_its_trailing_line_break() {
    let test = "configuration::a_password_variable_loses_only_its_trailing_line_break";
    if enter_subprocess(test, &[("REDIS_LOCK_PASSWORD", " se\"cret \r\n")]) {
        assert_eq!(Config::from_env().unwrap().password.unwrap(), " se\"cret ");
    }
}

#[test]
fn the_default_client_needs_a_url_and_is_set_once() {
    #[redis_lock("k", global)]
    fn run_locked() -> Result<(), LockError> {
        Ok(())
    }

    if enter_subprocess("configuration::the_default_client_needs_a_url_and_is_set_once", &[]) {
        assert_error(run_locked(), 500, "REDIS_LOCK_URL");
        assert_error(run_locked(), 500, "set_default");
        set_default(client("memory://")).unwrap();
        let _guard = default_client().unwrap().lock("k").acquire_blocking().unwrap();
        assert_busy(run_locked());
        assert_error(set_default(client("memory://")), 500, "exists already");
    }
}
