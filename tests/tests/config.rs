//! The configuration of interop, restarts and stored results.

use redislock_core::{Config, Interop, LockClient, RestartGrace, parse_live_time};
use redislock_tests::*;

fn parse_config(text: &str) -> Config {
    toml::from_str(text).unwrap_or_else(|error| panic!("{error}"))
}

#[test]
fn new_sets_only_the_url() {
    assert_eq!(Config::new("redis://cache"), parse_config("url = 'redis://cache'"));
}

#[test]
fn interop_is_parsed() {
    assert_eq!(parse_config("interop = ' SETNX'").interop, Some(Interop::Setnx));
    assert_eq!(parse_config("interop = 'Redisson'").interop, Some(Interop::Redisson));
    assert_eq!(parse_config("interop = 'none'").interop, None);
}

#[test]
fn restart_grace_is_parsed() {
    assert_eq!(parse_config("restart-grace = 'Auto'").restart_grace, RestartGrace::Auto);
    for (value, expected) in [("'1m 30s'", 90_000), ("90000", 90_000), ("0", 0)] {
        let config = parse_config(&format!("restartGrace = {value}"));
        assert_eq!(config.restart_grace, RestartGrace::MinUptime(ms(expected)), "{value}");
    }
}

#[test]
fn max_result_size_is_parsed() {
    for (value, expected) in [
        ("65536", 65_536),
        ("65536.0", 65_536),
        ("' 64 KiB '", 65_536),
        ("'64Ki'", 65_536),
        ("'64kb'", 64_000),
        ("'1.5 MB'", 1_500_000),
    ] {
        let config = parse_config(&format!("max_result_size = {value}"));
        assert_eq!(config.max_result_size, expected, "{value}");
    }
}

#[test]
fn an_invalid_value_is_refused_with_its_cause() {
    for (text, cause) in [
        ("interop = 'spring'", "\"setnx\", \"redisson\""),
        ("restart_grace = 90", "write \"90s\" or \"90ms\", or \"auto\""),
        ("max_result_size = '64.000'", "is not a size"),
        ("max_result_size = '1,5 MB'", "is not a size"),
        ("max_result_size = -1", "is not a size"),
    ] {
        let error = toml::from_str::<Config>(text).unwrap_err();
        assert!(error.message().contains(cause), "{error}");
    }
    for (text, cause) in [
        ("max_result_size = 0", "1 byte to 512 MiB"),
        ("max_result_size = '1 GiB'", "1 byte to 512 MiB"),
        ("restart_grace = '11 years'", "at most 10 years"),
    ] {
        let config = parse_config(&format!("url = 'memory://'\n{text}"));
        assert_error(LockClient::new(config), 500, cause);
    }
    assert_error(parse_live_time("30"), 500, "needs a unit");
}
