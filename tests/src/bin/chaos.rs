//! The command behind `scripts/chaos`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::thread;

use clap::{Parser, ValueEnum};
use redislock_tests::Deployment;
use redislock_tests::chaos::mixed_versions::{Programs, check_mixed_versions};
use redislock_tests::chaos::{Plan, run_plan};

/// Runs workers against real servers under a seeded schedule of faults, and checks the history.
/// Exits with 3 if the checker finds a violation.
#[derive(Parser)]
struct Arguments {
    /// The deployments, which run concurrently [default: all]
    deployments: Vec<Deployment>,
    /// The number of faults for each deployment
    #[arg(long, default_value_t = 20)]
    faults: usize,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Injects no faults, and runs this worker program of version 0.1 beside the current one
    #[arg(long, value_name = "PROGRAM", conflicts_with_all = ["deployments", "faults", "seed"])]
    released_worker: Option<PathBuf>,
}

fn main() -> ExitCode {
    let Arguments { mut deployments, faults, seed, released_worker } = Arguments::parse();
    let worker_program = std::env::current_exe().unwrap().with_file_name("worker");
    let violation_count = if let Some(released) = &released_worker {
        let violations = check_mixed_versions(&Programs { released, current: &worker_program });
        println!("  violations: {}", violations.len());
        violations.iter().take(10).for_each(|violation| println!("    {violation}"));
        violations.len()
    } else {
        if deployments.is_empty() {
            deployments = Deployment::value_variants().to_vec();
        }
        let run_deployment = |deployment| {
            let worker_program = worker_program.clone();
            let report = run_plan(&Plan { deployment, seed, fault_count: faults, worker_program });
            println!("{deployment:?}, seed {seed}\n{report}");
            report.violations.len()
        };
        thread::scope(|scope| {
            let runs = deployments.into_iter().map(|it| scope.spawn(move || run_deployment(it)));
            Vec::from_iter(runs).into_iter().map(|run| run.join().unwrap()).sum()
        })
    };
    ExitCode::from(if violation_count == 0 { 0 } else { 3 })
}
