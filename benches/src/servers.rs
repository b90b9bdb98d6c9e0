//! The servers of one row, and the addresses under which contenders reach them.

use redislock_tests::{Deployment, Proxy, Server, Stack, ms, wait_for_replication};

use crate::rows::Topology;

const CLUSTER_SHARD_COUNT: usize = 3;

pub struct Servers {
    pub stack: Stack,
    /// The URL for redislock.
    pub url: String,
    /// One URL for each primary.
    pub primary_urls: Vec<String>,
    /// How many replicas each primary has.
    pub replica_count: u32,
    _replica: Option<Server>,
    _proxies: Vec<Proxy>,
}

impl Servers {
    pub fn start(topology: Topology, is_remote: bool) -> Self {
        let (deployment, primary_count, replica_count) = match topology {
            Topology::Standalone => (Deployment::Standalone, 1, 0),
            Topology::Replicated => (Deployment::Standalone, 1, 1),
            Topology::Sentinel => (Deployment::Sentinel, 1, 2),
            Topology::Cluster => (Deployment::Cluster, CLUSTER_SHARD_COUNT, 1),
            Topology::Quorum => (Deployment::Quorum, 3, 0),
        };
        let stack = Stack::start(deployment);
        let primaries = &stack.servers[..primary_count];
        let replica = (topology == Topology::Replicated).then(|| {
            let replica = Server::with(&format!("replicaof 127.0.0.1 {}", primaries[0].port));
            wait_for_replication(&primaries[0], &replica);
            replica
        });
        let proxies: Vec<_> =
            primaries.iter().filter(|_| is_remote).map(|server| Proxy::to(server.port)).collect();
        proxies.iter().for_each(|proxy| proxy.set_round_trip(ms(1)));
        let (url, primary_urls) = if is_remote {
            let ports = proxies.iter().map(|proxy| proxy.port);
            (stack.build_url_with_ports(ports), proxies.iter().map(Proxy::url).collect())
        } else {
            (stack.url(), primaries.iter().map(Server::url).collect())
        };
        Self { stack, url, primary_urls, replica_count, _replica: replica, _proxies: proxies }
    }
}
