//! A model of Redisson's protocol, not Redisson: a hash for each lock, a published release, and
//! one woken waiter in each client, who then races. It has no watchdog and subscribes only once,
//! both of which favour it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use redis::Script;
use redis::aio::MultiplexedConnection;
use tokio::sync::Notify;

use super::{Call, Lock, redis_client};

const ACQUIRE: &str = "
    local key, owner = KEYS[1], ARGV[1]
    local taken = redis.call('EXISTS', key) == 1 and redis.call('HEXISTS', key, owner) == 0
    if taken then return redis.call('PTTL', key) end
    redis.call('HINCRBY', key, owner, 1)
    redis.call('PEXPIRE', key, 90000)";
const RELEASE: &str = "
    local key, owner = KEYS[1], ARGV[1]
    if redis.call('HEXISTS', key, owner) == 1 and redis.call('HINCRBY', key, owner, -1) == 0 then
      redis.call('DEL', key)
      redis.call('PUBLISH', key, 0)
    end";

type ReleaseSignals = Arc<Mutex<HashMap<String, Arc<Notify>>>>;

pub struct Model {
    connection: MultiplexedConnection,
    subscriptions: redis::aio::PubSubSink,
    signals: ReleaseSignals,
    acquire: Script,
    release: Script,
}

impl Model {
    pub async fn new(url: &str) -> Self {
        let client = redis_client(url, true);
        let (subscriptions, mut releases) = client.get_async_pubsub().await.unwrap().split();
        let signals = ReleaseSignals::default();
        let notified_signals = signals.clone();
        tokio::spawn(async move {
            while let Some(release) = releases.next().await {
                notified_signals.lock().unwrap()[release.get_channel_name()].notify_one();
            }
        });
        let connection = client.get_multiplexed_async_connection().await.unwrap();
        Self {
            connection,
            subscriptions,
            signals,
            acquire: Script::new(ACQUIRE),
            release: Script::new(RELEASE),
        }
    }

    async fn await_release(&self, key: &str, expiry: Duration) {
        let known = self.signals.lock().unwrap().get(key).cloned();
        match known {
            Some(signal) => drop(tokio::time::timeout(expiry, signal.notified()).await),
            None => {
                self.signals.lock().unwrap().entry(key.to_owned()).or_default();
                self.subscriptions.clone().subscribe(key).await.unwrap();
            }
        }
    }
}

impl Lock for Model {
    fn run_call<'a>(&'a self, call: &'a Call<'a>) -> BoxFuture<'a, bool> {
        static OWNERS: AtomicU64 = AtomicU64::new(0);
        Box::pin(async {
            let (mut connection, owner) =
                (self.connection.clone(), OWNERS.fetch_add(1, Ordering::Relaxed));
            let mut acquire = self.acquire.key(call.key);
            acquire.arg(owner);
            while let Some(expiry) = acquire.invoke_async(&mut connection).await.unwrap() {
                if !call.waits {
                    return false;
                }
                self.await_release(call.key, Duration::from_millis(expiry)).await;
            }
            call.run_body().await;
            self.release
                .key(call.key)
                .arg(owner)
                .invoke_async::<()>(&mut connection)
                .await
                .unwrap();
            true
        })
    }
}
