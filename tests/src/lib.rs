//! The harness: real servers on loopback, a proxy that injects faults, and worker processes.

pub mod chaos;
pub mod checker;
mod child;
mod clock;
mod command_proxy;
pub mod history;
mod pair;
mod postgres;
mod probe;
mod proxy;
mod server;
mod stack;
mod wait;
pub mod windows;
pub mod workload;

use std::time::Duration;

use redislock_core::{Config, LockClient};

pub use crate::child::*;
pub use crate::clock::STEPPABLE_CLOCK;
pub use crate::command_proxy::{CommandProxy, Forward};
pub use crate::pair::{Pair, wait_for_replication};
pub use crate::postgres::Postgres;
pub use crate::probe::*;
pub use crate::proxy::{Flow, Proxy, Trap};
pub use crate::server::{Server, signal};
pub use crate::stack::{Deployment, Stack};
pub use crate::wait::{WAIT_TIMEOUT, wait_until, wait_until_blocking};

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub fn client(url: &str) -> LockClient {
    create_client_with(url, |_| {})
}

pub fn create_client_with(url: &str, configure: impl FnOnce(&mut Config)) -> LockClient {
    let mut config = Config::default();
    config.url = url.to_owned();
    configure(&mut config);
    LockClient::new(config).expect("the configuration is valid")
}
