//! A primary and its replica without Sentinel, as a hosted service runs them.

use crate::{Proxy, Server, wait_until_blocking};

pub struct Pair {
    pub primary: Server,
    pub replica: Server,
    /// The address that clients use, which can move to another server.
    pub address: Proxy,
    /// Carries the replication stream.
    pub link: Proxy,
}

impl Pair {
    pub fn start() -> Self {
        let primary = Server::start();
        let (address, link) = (Proxy::to(primary.port), Proxy::to(primary.port));
        let replica = Server::with(&format!("replicaof 127.0.0.1 {}", link.port));
        wait_for_replication(&primary, &replica);
        Self { primary, replica, address, link }
    }

    /// Kills the primary, promotes the replica and moves the address to it.
    pub fn fail_over(&self) {
        self.primary.kill();
        self.link.close_connections();
        self.replica.run("REPLICAOF NO ONE");
        self.address.set_target(self.replica.port);
    }
}

pub fn wait_for_replication(primary: &Server, replica: &Server) {
    wait_until_blocking("the replica is online", || {
        replica.info("master_link_status") == "up"
            && primary.info("slave0").contains("state=online")
    });
}
