//! One contract on every deployment, and what is particular to each.

mod cluster;
mod command_counts;
mod contract;
mod direct;
mod failover;
mod model;
mod quorum;
mod sentinel;
