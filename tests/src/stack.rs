//! Complete deployments of real servers.

use std::collections::HashMap;

use redislock_core::{Config, LockClient};

use crate::{Proxy, Server, create_client_with, wait_until_blocking};

const SHARDS: usize = 3;
const SLOTS: usize = 16384;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Deployment {
    Standalone,
    /// A primary, two replicas and three Sentinels.
    Sentinel,
    /// Three shards with one replica each.
    Cluster,
    /// Three independent servers.
    Quorum,
}

pub struct Stack {
    pub deployment: Deployment,
    pub servers: Vec<Server>,
    /// One for each server, or none. Clients, replicas and Sentinels all go through it.
    pub proxies: Vec<Proxy>,
    pub sentinels: Vec<Server>,
}

impl Stack {
    pub fn start(deployment: Deployment) -> Self {
        Self::new(deployment, false, "")
    }

    pub fn start_with_proxies(deployment: Deployment) -> Self {
        Self::new(deployment, true, "")
    }

    /// `config` is appended to every server's configuration file.
    pub fn new(deployment: Deployment, proxied: bool, config: &str) -> Self {
        let (count, deployment_config) = match deployment {
            Deployment::Standalone => (1, ""),
            Deployment::Sentinel | Deployment::Quorum => (3, ""),
            Deployment::Cluster => (
                2 * SHARDS,
                "cluster-enabled yes\ncluster-node-timeout 1500\ncluster-replica-validity-factor 0",
            ),
        };
        let mut stack =
            Self { deployment, servers: Vec::new(), proxies: Vec::new(), sentinels: Vec::new() };
        for index in 0..count {
            let proxy = proxied.then(|| Proxy::to(0));
            let mut lines = vec![deployment_config.to_owned(), config.to_owned()];
            if let Some(Proxy { port, .. }) = &proxy {
                lines.push(format!("replica-announce-port {port}\ncluster-announce-port {port}"));
            }
            if deployment == Deployment::Sentinel && index > 0 {
                lines.push(format!("replicaof 127.0.0.1 {}", stack.get_public_port(0)));
            }
            let server = Server::with(&lines.join("\n"));
            stack.proxies.extend(proxy.inspect(|proxy| proxy.set_target(server.port)));
            stack.servers.push(server);
        }
        match deployment {
            Deployment::Sentinel => stack.start_sentinels(),
            Deployment::Cluster => stack.form_cluster(),
            Deployment::Standalone | Deployment::Quorum => {}
        }
        stack.wait_until_converged();
        stack
    }

    pub fn url(&self) -> String {
        self.build_url_with_ports((0..self.servers.len()).map(|index| self.get_public_port(index)))
    }

    /// Returns the URL with `ports` as the ports of the servers.
    pub fn build_url_with_ports(&self, ports: impl Iterator<Item = u16>) -> String {
        fn join_hosts(ports: impl Iterator<Item = u16>) -> String {
            ports.map(|port| format!("127.0.0.1:{port}")).collect::<Vec<_>>().join(",")
        }
        match self.deployment {
            Deployment::Standalone => format!("redis://{}", join_hosts(ports)),
            Deployment::Sentinel => {
                format!(
                    "redis+sentinel://{}/main",
                    join_hosts(self.sentinels.iter().map(|it| it.port))
                )
            }
            Deployment::Cluster => format!("redis+cluster://{}", join_hosts(ports)),
            Deployment::Quorum => format!("redis+quorum://{}", join_hosts(ports)),
        }
    }

    pub fn client(&self) -> LockClient {
        self.create_client_with(|_| {})
    }

    pub fn create_client_with(&self, configure: impl FnOnce(&mut Config)) -> LockClient {
        create_client_with(&self.url(), configure)
    }

    pub fn get_public_port(&self, index: usize) -> u16 {
        self.proxies.get(index).map_or(self.servers[index].port, |proxy| proxy.port)
    }

    pub fn is_primary(&self, index: usize) -> bool {
        self.servers[index].info("role") == "master"
    }

    /// Returns the index of the primary that serves the full Redis `key`. No server may be frozen.
    pub fn find_primary(&self, key: &str) -> usize {
        let serves = |index: &usize| {
            self.is_primary(*index)
                && self.servers[*index].try_call::<bool>(&["EXISTS", key]).is_ok()
        };
        (0..self.servers.len()).find(serves).expect("a primary serves the key")
    }

    pub fn find_replicas(&self, primary: usize) -> Vec<usize> {
        let port = self.get_public_port(primary).to_string();
        (0..self.servers.len())
            .filter(|index| self.servers[*index].info("master_port") == port)
            .collect()
    }

    /// Waits until every server runs in its role and all agree on the roles.
    pub fn wait_until_converged(&self) {
        let primaries = match self.deployment {
            Deployment::Standalone | Deployment::Quorum => return,
            Deployment::Sentinel => 1,
            Deployment::Cluster => SHARDS,
        };
        wait_until_blocking("the deployment converges", || {
            // Each attempt sends dozens of commands.
            std::thread::sleep(crate::ms(50));
            let (primary_indices, replica_indices): (Vec<_>, Vec<_>) =
                (0..self.servers.len()).partition(|index| self.is_primary(*index));
            let count_online_replicas = |index: &usize| {
                (0..2)
                    .filter(|n| {
                        self.servers[*index].info(&format!("slave{n}")).contains("state=online")
                    })
                    .count()
            };
            primary_indices.len() == primaries
                && primary_indices.iter().map(count_online_replicas).sum::<usize>()
                    == replica_indices.len()
                && replica_indices
                    .iter()
                    .all(|index| self.servers[*index].info("master_link_status") == "up")
                && self
                    .sentinels
                    .iter()
                    .all(|sentinel| self.is_sentinel_converged(sentinel, primary_indices[0]))
                && (self.deployment != Deployment::Cluster
                    || self.servers.iter().all(is_cluster_healthy))
        });
    }

    /// Moves the slot of the full Redis `key` to another shard, and calls `on_step` before and
    /// after its keys move.
    pub fn migrate(&self, key: &str, mut on_step: impl FnMut()) {
        let from = self.find_primary(key);
        let to = (1..self.servers.len())
            .map(|step| (from + step) % self.servers.len())
            .find(|it| self.is_primary(*it));
        let (source, target) = (&self.servers[from], &self.servers[to.expect("another shard")]);
        let slot: u16 = source.try_call(&["CLUSTER", "KEYSLOT", key]).unwrap();
        let [source_id, target_id] =
            [source, target].map(|server| server.query::<String>("CLUSTER MYID"));
        target.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {source_id}"));
        source.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {target_id}"));
        on_step();
        wait_until_blocking("the slot is empty", || {
            let keys: Vec<String> = source.query(&format!("CLUSTER GETKEYSINSLOT {slot} 100"));
            for key in &keys {
                source
                    .try_call::<()>(&[
                        "MIGRATE",
                        "127.0.0.1",
                        &target.port.to_string(),
                        key,
                        "0",
                        "5000",
                    ])
                    .unwrap();
            }
            keys.is_empty()
        });
        on_step();
        for server in [target, source] {
            server.run(&format!("CLUSTER SETSLOT {slot} NODE {target_id}"));
        }
    }

    fn start_sentinels(&mut self) {
        wait_until_blocking("the primary has its replicas", || {
            self.servers[0].info("connected_slaves") == "2"
        });
        let config = format!(
            "sentinel monitor main 127.0.0.1 {} 2\nsentinel down-after-milliseconds main 1000\n\
             sentinel failover-timeout main 2000\nsentinel parallel-syncs main 2",
            self.get_public_port(0)
        );
        self.sentinels = (0..3).map(|_| Server::with(&config)).collect();
    }

    fn is_sentinel_converged(&self, sentinel: &Server, primary: usize) -> bool {
        type Record = HashMap<String, String>;
        let master: Record = sentinel.query("SENTINEL MASTER main");
        let replicas: Vec<Record> = sentinel.query("SENTINEL REPLICAS main");
        master["port"] == self.get_public_port(primary).to_string()
            && master["flags"] == "master"
            && master["num-other-sentinels"] == "2"
            && replicas
                .iter()
                .filter(|it| it["flags"] == "slave" && it["master-link-status"] == "ok")
                .count()
                == 2
    }

    fn form_cluster(&self) {
        let (primaries, replicas) = self.servers.split_at(SHARDS);
        for (shard, server) in primaries.iter().enumerate() {
            let slots = shard * SLOTS / SHARDS..(shard + 1) * SLOTS / SHARDS;
            let slots: Vec<_> = slots.map(|slot| slot.to_string()).collect();
            server.run(&format!("CLUSTER ADDSLOTS {}", slots.join(" ")));
        }
        for (index, server) in self.servers.iter().enumerate() {
            server.run(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
        }
        for (index, server) in self.servers.iter().enumerate() {
            for other in 0..index {
                let bus_port = self.servers[other].port + 10_000;
                server.run(&format!(
                    "CLUSTER MEET 127.0.0.1 {} {bus_port}",
                    self.get_public_port(other)
                ));
            }
        }
        for (primary, replica) in primaries.iter().zip(replicas) {
            let id: String = primary.query("CLUSTER MYID");
            wait_until_blocking("the replica knows its primary", || {
                replica.try_call::<()>(&["CLUSTER", "REPLICATE", &id]).is_ok()
            });
        }
    }
}

fn is_cluster_healthy(server: &Server) -> bool {
    let [state, nodes] = ["INFO", "NODES"]
        .map(|subcommand| server.try_call::<String>(&["CLUSTER", subcommand]).unwrap_or_default());
    state.contains("cluster_state:ok")
        && nodes.matches("slave ").count() == SHARDS
        && !nodes.contains("fail")
}
