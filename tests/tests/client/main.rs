//! The client's own process: foreign code, forks, exits, outages and nested calls.

mod foreign_code;
mod leases;
mod nesting;
mod outages;
mod process;
mod several_keys;
