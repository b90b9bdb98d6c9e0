//! The peers from the registry, each through its quickest way to make one attempt.

use distkit::lock::{LockOptions, Mutex, RwLock};
use distributed_lock_core::traits::*;
use distributed_lock_redis::RedisLockProvider;
use futures_util::future::BoxFuture;
use redis::aio::ConnectionManager;
use rslock::LockManager;

use super::{Call, LEASE, Lock, RETRY, redis_client};
use crate::rows::{PERMITS, Style};

/// Attempts until there is a guard, runs the body, and releases.
macro_rules! run_guarded {
    ($call:ident, $attempt:expr) => {{
        let Some(guard) = $call.retry(|| async { $attempt }).await else { return false };
        $call.run_body().await;
        guard.release().await.unwrap();
        true
    }};
}

pub struct Rslock {
    waiting: LockManager,
    single_attempt: LockManager,
}

impl Rslock {
    pub fn new(servers: &[String], nodelay: bool) -> Self {
        let clients = servers.iter().map(|url| redis_client(url, nodelay));
        let mut waiting = LockManager::from_clients(clients.collect());
        let mut single_attempt = waiting.clone();
        waiting.set_retry(u32::MAX, RETRY);
        single_attempt.set_retry(0, RETRY);
        Self { waiting, single_attempt }
    }
}

impl Lock for Rslock {
    fn run_call<'a>(&'a self, call: &'a Call<'a>) -> BoxFuture<'a, bool> {
        Box::pin(async {
            let manager = if call.waits { &self.waiting } else { &self.single_attempt };
            let Ok(lock) = manager.lock(call.key, LEASE).await else { return false };
            call.run_body().await;
            manager.unlock(&lock).await;
            true
        })
    }
}

pub struct DistributedLockRedis(RedisLockProvider);

impl DistributedLockRedis {
    pub async fn new(servers: &[String]) -> Self {
        Self(RedisLockProvider::builder().urls(servers).build().await.unwrap())
    }
}

impl Lock for DistributedLockRedis {
    fn run_call<'a>(&'a self, call: &'a Call<'a>) -> BoxFuture<'a, bool> {
        Box::pin(async {
            let (provider, key) = (&self.0, call.key);
            match call.row.style {
                Style::Shared if call.reads => {
                    run_guarded!(
                        call,
                        provider.create_reader_writer_lock(key).try_acquire_read().await.unwrap()
                    )
                }
                Style::Shared => {
                    run_guarded!(
                        call,
                        provider.create_reader_writer_lock(key).try_acquire_write().await.unwrap()
                    )
                }
                Style::Permits => {
                    run_guarded!(
                        call,
                        provider.create_semaphore(key, PERMITS).try_acquire().await.unwrap()
                    )
                }
                _ => run_guarded!(call, provider.create_lock(key).try_acquire().await.unwrap()),
            }
        })
    }
}

pub struct Distkit(ConnectionManager);

impl Distkit {
    pub async fn new(url: &str) -> Self {
        Self(redis_client(url, true).get_connection_manager().await.unwrap())
    }
}

impl Lock for Distkit {
    fn run_call<'a>(&'a self, call: &'a Call<'a>) -> BoxFuture<'a, bool> {
        Box::pin(async {
            let key = call.key.to_owned().try_into().unwrap();
            let options = LockOptions::builder(key, self.0.clone()).retry_interval(RETRY).build();
            if call.row.style != Style::Shared {
                let mutex = Mutex::new(options);
                return run_guarded!(call, mutex.try_lock().await.ok());
            }
            let lock = RwLock::new(options);
            // Its own wait keeps a queue entry, but begins with a timer tick.
            if call.reads {
                run_guarded!(call, or_else(lock.try_read().await, lock.read()).await)
            } else {
                run_guarded!(call, or_else(lock.try_write().await, lock.write()).await)
            }
        })
    }
}

async fn or_else<T, E>(first: Result<T, E>, then: impl Future<Output = Result<T, E>>) -> Option<T> {
    if let Ok(guard) = first { Some(guard) } else { then.await.ok() }
}
