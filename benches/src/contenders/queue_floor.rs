//! The floor of a contended key, for clients with one caller each.

use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use redis::Script;
use redis::aio::{MultiplexedConnection, PubSub};
use tokio::sync::Mutex;

use super::{Call, Lock, redis_client};

const ACQUIRE: &str = "
    if redis.call('SET', KEYS[1], ARGV[1], 'NX', 'PX', 90000) then return redis.call('TIME')[2] end
    redis.call('RPUSH', KEYS[2], ARGV[1])";
const RELEASE: &str = "
    if redis.call('GET', KEYS[1]) ~= ARGV[1] then return end
    local successor = redis.call('LPOP', KEYS[2])
    if not successor then return redis.call('DEL', KEYS[1]) end
    redis.call('SET', KEYS[1], successor, 'PX', 90000)
    redis.call('PUBLISH', successor, redis.call('TIME')[2])";

/// One script joins a list, and one hands the lock and a token to the list's head by a message.
/// Nobody polls, and a waiter that has gone would block the key.
pub struct QueueFloor {
    owner: String,
    connection: MultiplexedConnection,
    grants: Mutex<PubSub>,
    scripts: [Script; 2],
}

impl QueueFloor {
    pub async fn new(url: &str) -> Self {
        static NEXT_OWNER: AtomicU64 = AtomicU64::new(0);
        let owner = NEXT_OWNER.fetch_add(1, Ordering::Relaxed).to_string();
        let client = redis_client(url, true);
        let mut grants = client.get_async_pubsub().await.unwrap();
        grants.subscribe(&owner).await.unwrap();
        let connection = client.get_multiplexed_async_connection().await.unwrap();
        let scripts = [ACQUIRE, RELEASE].map(Script::new);
        Self { owner, connection, grants: Mutex::new(grants), scripts }
    }

    async fn run_script(&self, script: &Script, key: &str) -> Option<u64> {
        let mut invocation = script.key(key);
        invocation.key(format!("{key}-queue")).arg(&self.owner);
        invocation.invoke_async(&mut self.connection.clone()).await.unwrap()
    }
}

impl Lock for QueueFloor {
    fn run_call<'a>(&'a self, call: &'a Call<'a>) -> BoxFuture<'a, bool> {
        Box::pin(async {
            let [acquire, release] = &self.scripts;
            if self.run_script(acquire, call.key).await.is_none() {
                self.grants.lock().await.on_message().next().await.unwrap();
            }
            call.run_body().await;
            self.run_script(release, call.key).await;
            true
        })
    }
}
