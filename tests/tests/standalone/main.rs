//! The lock on a standalone Redis server, with server and network faults injected.

mod cancellation;
mod configuration;
mod errors;
mod hosted;
mod nesting;
mod network;
mod operations;
mod permits;
mod runtimes;
mod security;
mod telemetry;
mod test_support;
mod waiting;
mod watchdog;
mod web;
