//! One address with the default configuration, through restarts, failovers and the limits of hosted services.

mod connecting;
mod credentials;
mod eviction;
mod failover;
mod hosted;
mod outages;
#[cfg(target_os = "linux")]
mod process;
mod restart;
