//! Backends: each routes operations to the responsible servers, and knows nothing of waiting,
//! renewal or loss.

mod cluster;
mod interface;
mod memory;
mod quorum;
mod scan;
mod sentinel;
mod standalone;

use std::sync::Arc;

pub(crate) use self::interface::Backend;
use self::memory::MemoryBackend;
#[cfg(test)]
pub(crate) use self::memory::{MemoryStore, StoreClient};
pub(crate) use self::scan::retry_transient;
use crate::config::Location;
pub(crate) use crate::connection::{Environment, Listener};

pub(crate) fn build(location: Location, environment: Environment) -> Box<dyn Backend> {
    let environment = Arc::new(environment);
    match location {
        Location::Memory(name) => Box::new(MemoryBackend::open(name, environment)),
        Location::Standalone(address) => {
            Box::new(standalone::Standalone::new(address, environment))
        }
        Location::Quorum(addresses) => Box::new(quorum::Quorum::new(addresses, &environment)),
        Location::Cluster(seeds) => Box::new(cluster::Cluster::new(seeds, environment)),
        Location::Sentinel { sentinels, name, connector } => {
            Box::new(sentinel::Sentinel::new(sentinels, name, *connector, environment))
        }
    }
}
