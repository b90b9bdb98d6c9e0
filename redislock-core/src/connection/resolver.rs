//! DNS lookups. Each runs on a thread of its own, since `getaddrinfo` cannot be cancelled.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::thread;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::refresh::{Completion, RefreshedValue};
use crate::time::Clock;

pub(super) struct Resolver {
    hosts: Mutex<HashMap<String, Arc<RefreshedValue<Vec<SocketAddr>>>>>,
    clock: Clock,
}

impl Resolver {
    pub fn new(clock: Clock) -> Self {
        Self { hosts: Mutex::default(), clock }
    }

    /// Returns the last good addresses of `host` while a lookup is slow or failing.
    pub async fn resolve_host(&self, host: &str, port: u16) -> Result<Vec<SocketAddr>, String> {
        if let Ok(ip) = host.parse::<IpAddr>() {
            return Ok(vec![SocketAddr::new(ip, port)]);
        }
        let create = || Arc::new(RefreshedValue::new(self.clock.clone()));
        let entry = self.hosts.lock().entry(host.to_owned()).or_insert_with(create).clone();
        let reading = entry.read(|completion| start_lookup(host.to_owned(), completion)).await;
        let mut addresses = reading.map_err(|cause| format!("the DNS lookup {cause}"))?.value;
        addresses.iter_mut().for_each(|address| address.set_port(port));
        Ok(addresses)
    }
}

fn start_lookup(host: String, completion: Completion<Vec<SocketAddr>>) {
    // If the thread cannot start, dropping `completion` reports it.
    let _ = thread::Builder::new().name("redislock-dns".into()).spawn(move || {
        completion.complete(match (host, 0).to_socket_addrs().map(Vec::from_iter) {
            Ok(addresses) if addresses.is_empty() => Err("returned no address".to_owned()),
            result => result.map_err(|error| format!("failed: {error}")),
        });
    });
}
