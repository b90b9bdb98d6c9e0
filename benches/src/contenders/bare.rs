//! Minimal locks, which show what the round trips alone cost.

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Cmd, Connection, Script};
use redislock_tests::Deployment;

use super::{BlockingLock, Call, Lock, redis_client};
use crate::servers::Servers;

fn set_nx(key: &str) -> Cmd {
    let mut command = redis::cmd("SET");
    command.arg(key).arg("owner").arg("NX").arg("PX").arg(90_000);
    command
}

const RELEASE: &str = "return redis.call('GET', KEYS[1]) == ARGV[1] and redis.call('DEL', KEYS[1])";
const ACQUIRE_WITH_TOKEN: &str =
    "return redis.call('SET', KEYS[1], ARGV[1], 'NX', 'PX', 90000) and redis.call('TIME')[2]";
const SLOT_COUNT: usize = 16384;

/// One script to acquire and read a token, `WAIT` if there are replicas, and one script to release.
/// On a quorum it waits for a majority. It has no watchdog, queue or retry.
pub struct Floor {
    connections: Vec<MultiplexedConnection>,
    is_quorum: bool,
    replica_count: u32,
    script_hashes: [String; 2],
}

impl Floor {
    pub async fn new(servers: &Servers) -> Self {
        let (scripts, mut connections) = ([ACQUIRE_WITH_TOKEN, RELEASE].map(Script::new), vec![]);
        for url in &servers.primary_urls {
            let client = redis_client(url, true);
            let config = AsyncConnectionConfig::new().set_response_timeout(None);
            let connection = client.get_multiplexed_async_connection_with_config(&config).await;
            let mut connection = connection.unwrap();
            for script in &scripts {
                script.load_async(&mut connection).await.unwrap();
            }
            connections.push(connection);
        }
        let is_quorum = servers.stack.deployment == Deployment::Quorum;
        let script_hashes = scripts.map(|script| script.get_hash().to_owned());
        Self { connections, is_quorum, replica_count: servers.replica_count, script_hashes }
    }

    async fn run_script(&self, hash: &str, key: &str, replica_count: u32) {
        let mut pipeline = redis::pipe();
        pipeline.cmd("EVALSHA").arg(hash).arg(1).arg(key).arg("owner");
        if replica_count > 0 {
            pipeline.cmd("WAIT").arg(replica_count).arg(1000);
        }
        let send = async |index: usize| {
            pipeline.exec_async(&mut self.connections[index].clone()).await.unwrap();
        };
        let server_count = self.connections.len();
        if self.is_quorum {
            let replies: FuturesUnordered<_> = (0..server_count).map(send).collect();
            replies.take(server_count / 2 + 1).count().await;
        } else {
            let slot =
                usize::from(crc16::State::<crc16::XMODEM>::calculate(key.as_bytes())) % SLOT_COUNT;
            send((1..server_count).filter(|it| it * SLOT_COUNT / server_count <= slot).count())
                .await;
        }
    }
}

impl Lock for Floor {
    fn run_call<'a>(&'a self, call: &'a Call<'a>) -> BoxFuture<'a, bool> {
        Box::pin(async {
            let [acquire, release] = &self.script_hashes;
            self.run_script(acquire, call.key, self.replica_count).await;
            self.run_script(release, call.key, 0).await;
            true
        })
    }
}

pub struct Synchronous {
    connection: Connection,
    release: Script,
}

impl Synchronous {
    pub fn new(url: &str) -> Self {
        Self {
            connection: redis_client(url, true).get_connection().unwrap(),
            release: Script::new(RELEASE),
        }
    }
}

impl BlockingLock for Synchronous {
    fn run_call(&mut self, key: &str) {
        assert!(set_nx(key).query::<bool>(&mut self.connection).unwrap());
        assert!(self.release.key(key).arg("owner").invoke::<bool>(&mut self.connection).unwrap());
    }
}
