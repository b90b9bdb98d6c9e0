//! A short run of `scripts/chaos` on each deployment.

use redislock_tests::Deployment;
use redislock_tests::chaos::{Plan, run_plan};

fn assert_no_violation(deployment: Deployment) {
    let plan = Plan { deployment, seed: 7, fault_count: 6, worker_program: super::WORKER.into() };
    let report = run_plan(&plan);
    assert!(report.violations.is_empty() && report.body_count > 30, "{report}");
}

#[test]
fn a_short_fault_schedule_violates_no_invariant_on_a_standalone_server() {
    assert_no_violation(Deployment::Standalone);
}

#[test]
fn a_short_fault_schedule_violates_no_invariant_under_sentinel() {
    assert_no_violation(Deployment::Sentinel);
}

#[test]
fn a_short_fault_schedule_violates_no_invariant_on_a_cluster() {
    assert_no_violation(Deployment::Cluster);
}

#[test]
fn a_short_fault_schedule_violates_no_invariant_on_a_quorum() {
    assert_no_violation(Deployment::Quorum);
}
