//! A deterministic simulation: several state machines and one memory store, on one thread and a
//! virtual clock. A seed determines a whole run. `docs/simulation.md` lists the faults and checks.

mod callers;
mod checker;
mod clock;
mod faults;
mod network;
mod scenario;
mod world;

use std::panic;
use std::time::Instant;

use self::world::{Report, World};

/// Panics with the seed if the run violates an invariant.
fn run_seed(seed: u64, is_traced: bool) -> Report {
    panic::catch_unwind(|| World::new(seed, is_traced).run_to_end()).unwrap_or_else(|_| {
        panic!("seed {seed} failed; replay it with `scripts/simulate --seed {seed} --trace`")
    })
}

fn read_number(variable: &str) -> Option<u64> {
    let text = std::env::var(variable).ok().filter(|text| !text.is_empty())?;
    Some(text.parse().unwrap_or_else(|error| panic!("{variable}={text}: {error}")))
}

#[test]
fn invariants_hold_in_a_short_run() {
    let acquisition_count: u64 = (0..150).map(|seed| run_seed(seed, false).acquisition_count).sum();
    assert!(acquisition_count > 10_000, "only {acquisition_count} calls got their lock");
}

#[test]
fn a_seed_determines_every_event() {
    for seed in 0..10 {
        let report = run_seed(seed, false);
        assert_eq!(report, run_seed(seed, false));
        assert_ne!(report.digest, run_seed(seed + 1, false).digest);
    }
}

#[test]
#[ignore = "scripts/simulate runs it"]
fn invariants_hold_in_a_long_run() {
    let requested_seed = read_number("SIMULATION_SEED");
    let first_seed = requested_seed.unwrap_or_else(|| fastrand::u32(..).into());
    let default_run_count = if requested_seed.is_some() { 1 } else { 10_000 };
    let run_count = read_number("SIMULATION_RUNS").unwrap_or(default_run_count);
    let is_traced = read_number("SIMULATION_TRACE").is_some();
    println!("{run_count} runs from seed {first_seed}");
    let (started_at, mut acquisition_count, mut event_count) = (Instant::now(), 0, 0);
    for index in 0..run_count {
        let report = run_seed(first_seed.wrapping_add(index), is_traced);
        acquisition_count += report.acquisition_count;
        event_count += report.event_count;
    }
    let elapsed = started_at.elapsed();
    println!("{acquisition_count} acquisitions and {event_count} events in {elapsed:.1?}");
}
