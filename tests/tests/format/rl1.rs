//! Upgrading from version 0.1.0: its stored values and its ACL.

use futures_util::StreamExt;
use redislock_core::HolderKind;
use redislock_tests::*;

/// The server time in milliseconds at which [`VALUES`] were read.
const CAPTURED_AT: u64 = 1_799_335_987_283;
/// Values that version 0.1.0 wrote to a real server.
const VALUES: [(&str, &str); 4] = [
    ("alone", "RL1\nvm:25515:3b3fceef09508dae/4294967297 1 h 1799335987238392 1799335987238 0"),
    (
        "kept",
        "RL1\nvm:25515:3b3fceef09508dae/4294967298 1 k 1799335987250653 1799335987250 1799336587251",
    ),
    (
        "permits",
        "RL1\nvm:25515:3b3fceef09508dae/4294967299 3 h 1799335987282456 1799335987282 1799336077282\
         \nvm:25515:c84f8c9f28129faf/4294967299 3 h 1799335987282760 1799335987282 1799336077282",
    ),
    (
        "readers",
        "RL1\nvm:25515:3b3fceef09508dae/12884901890 0 h 1799335987258831 1799335987258 1799336077258\
         \nvm:25515:c84f8c9f28129faf/4294967297 0 h 1799335987260233 1799335987260 1799336077274\
         \nvm:25515:c84f8c9f28129faf/4294967298 1 w 1 3000 1799335992274",
    ),
];

/// Stores [`VALUES`] with their times shifted as if they had been read at now + `offset_ms`.
fn store_values(server: &Server, offset_ms: i64) {
    let now = (server.query::<(u64, u64)>("TIME").0 * 1000).strict_add_signed(offset_ms);
    let shift_word = |word: &str| {
        let digits = word.trim_end();
        match digits.parse::<u64>() {
            Ok(time) if digits.len() == 13 => {
                word.replace(digits, &(time + now - CAPTURED_AT).to_string())
            }
            _ => word.to_owned(),
        }
    };
    for (name, value) in VALUES {
        let value: String = value.split_inclusive([' ', '\n']).map(shift_word).collect();
        let key = format!("REDIS_LOCK_{name}");
        server.try_call::<()>(&["SET", &key, &value, "PX", "600000"]).unwrap();
    }
}

#[tokio::test]
async fn values_are_listed_with_every_holder_and_waiter() {
    let server = Server::start();
    store_values(&server, 30_000);
    let locks = server.client().list("*").await.unwrap();
    let summaries: Vec<_> =
        locks.iter().map(|it| (it.holders.len(), it.waiters, it.foreign)).collect();
    assert_eq!(summaries, [(1, 0, false), (1, 0, false), (2, 0, false), (2, 1, false)]);
    let kinds: Vec<_> = locks.iter().map(|lock| lock.holders[0].kind).collect();
    assert_eq!(
        kinds,
        [HolderKind::Exclusive, HolderKind::Kept, HolderKind::Permit, HolderKind::Shared]
    );
    let kept = &locks[1].holders[0];
    assert_eq!((&*kept.host, kept.pid, kept.token), ("vm", 25515, 1_799_335_987_250_653));
    assert!(kept.remaining > ms(590_000) && locks[0].holders[0].remaining > ms(560_000));
}

#[tokio::test]
async fn value_is_busy_and_unchanged_until_it_expires() {
    let server = Server::start();
    let client = server.client();
    store_values(&server, 0);
    let value: String = server.query("GET REDIS_LOCK_kept");
    assert_busy(client.lock("kept").wait(ms(100)).await);
    assert_busy(client.lock("readers").shared().await);
    assert_busy(client.lock("permits").permits(3).await);
    assert_eq!(server.query::<String>("GET REDIS_LOCK_kept"), value);
    server.run("PEXPIRE REDIS_LOCK_kept 100");
    acquire_with_wait(&client, "kept").await.unlock().await.unwrap();
}

#[tokio::test]
async fn forced_unlock_deletes_the_value_and_notifies_its_holders() {
    let server = Server::start();
    store_values(&server, 0);
    let subscriber = redis::Client::open(server.url()).unwrap();
    let mut subscriber = subscriber.get_async_pubsub().await.unwrap();
    subscriber.subscribe("REDIS_LOCK_vm:25515:c84f8c9f28129faf").await.unwrap();
    assert_eq!(server.client().force_unlock("permits").await, Ok(true));
    assert!(!server.query::<bool>("EXISTS REDIS_LOCK_permits"));
    let message = subscriber.on_message().next().await.unwrap();
    assert_eq!(message.get_payload::<String>().unwrap(), "x 4294967299");
}

#[tokio::test]
async fn expired_entries_are_neither_shown_nor_evicted() {
    let server = Server::start();
    store_values(&server, -100_000);
    assert_eq!(server.client().inspect("readers").await, Ok(None));
    assert_eq!(server.client().force_unlock("readers").await, Ok(false));
}

#[tokio::test]
async fn old_acl_reports_the_commands_to_add_and_stores_nothing() {
    let server = Server::with(
        "user app on >pw ~REDIS_LOCK_* -@all +eval +evalsha +info +time +get +mget +set +del +pttl +pexpire",
    );
    let client = client(&format!("redis://app:pw@127.0.0.1:{}", server.port));
    let error = client.lock("k").await.unwrap_err();
    assert_eq!((error.http_status(), server.list_lock_keys().len()), (500, 0), "{error}");
    let rules = error.to_string().split('`').nth(1).unwrap().to_owned();
    server.run(&format!("ACL SETUSER app {rules}"));
    client.lock("k").await.unwrap().unlock().await.unwrap();
}
