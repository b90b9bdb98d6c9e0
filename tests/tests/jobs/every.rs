//! `every`: one run in each period, over all processes.

use std::time::Duration;

use redislock_core::{HolderKind, LockError, testing};
use redislock_tests::*;

use crate::{DAY, get_unix_time, run_on_both_backends};

#[tokio::test]
async fn three_processes_with_offset_timers_run_a_job_once_in_each_of_twenty_periods() {
    const PERIOD_MS: u64 = 600;
    const PERIOD_COUNT: u64 = 20;
    /// For each job, the three timers' offsets from the boundary. A call may be 30 ms early.
    const OFFSETS_MS: [[i64; 3]; 3] = [[0, 40, 120], [-15, 5, 80], [-25, -15, -5]];
    if let Some(url) = get_child_argument() {
        let client = client(&url);
        client.check().await.unwrap();
        send_to_parent("connected");
        let (process_index, first_period): (u64, u64) =
            serde_json::from_str(&receive_from_parent().await).unwrap();
        let run_timer = async |job: usize| {
            let mut periods_with_run = Vec::new();
            for period in first_period..first_period + PERIOD_COUNT {
                // The offsets rotate, so that each process is the earliest in some period.
                let offset_ms = OFFSETS_MS[job][((process_index + period) % 3) as usize];
                let fires_at = ms((period * PERIOD_MS).strict_add_signed(offset_ms));
                tokio::time::sleep(fires_at.saturating_sub(get_unix_time())).await;
                let request = client.try_lock(format!("job_{job}")).every(ms(PERIOD_MS));
                periods_with_run
                    .extend(request.run(async { period - first_period }).await.unwrap());
            }
            periods_with_run
        };
        let runs = futures_util::future::join_all([0, 1, 2].map(run_timer)).await;
        return send_to_parent(serde_json::to_string(&runs).unwrap());
    }
    let server = Server::start();
    let children = [(); 3].map(|()| TestChild::spawn(&server.url()));
    children.iter().for_each(|child| assert_eq!(child.receive_message(), "connected"));
    let first_period = get_unix_time().as_millis() / u128::from(PERIOD_MS) + 2;
    for (process_index, child) in children.iter().enumerate() {
        child.send_message(&format!("[{process_index}, {first_period}]"));
    }
    let reports: [Vec<Vec<u64>>; 3] =
        children.each_ref().map(|child| serde_json::from_str(&child.receive_message()).unwrap());
    for (job, offsets_ms) in OFFSETS_MS.iter().enumerate() {
        let mut periods: Vec<_> = reports.iter().flat_map(|runs| runs[job].clone()).collect();
        periods.sort_unstable();
        assert_eq!(periods, Vec::from_iter(0..PERIOD_COUNT), "offsets {offsets_ms:?}");
    }
}

#[tokio::test]
async fn a_run_that_outlasts_its_period_excludes_the_next() {
    run_on_both_backends(async |first, second| {
        let guard = first.lock("k").every(ms(100)).await.unwrap();
        assert_busy(second.lock("k").every(ms(100)).wait(ms(350)).await);
        guard.unlock().await.unwrap();
        second.lock("k").every(ms(100)).run_blocking(|| ()).unwrap();
    })
    .await;
}

#[tokio::test]
async fn a_failed_run_uses_its_period_and_force_unlock_allows_another() {
    // A period of ten years, so that the test does not cross a boundary.
    const PERIOD: Duration = DAY.saturating_mul(3650);
    run_on_both_backends(async |first, second| {
        let failing = async { Err::<(), LockError>(testing::config("the body failed")) };
        assert_error(first.lock("k").every(PERIOD).try_run(failing).await, 500, "the body failed");
        assert_busy(first.lock("k").every(PERIOD).await);
        assert_busy(second.lock("k").every(PERIOD).await);
        assert_eq!(second.inspect("k").await.unwrap().unwrap().holders[0].kind, HolderKind::Kept);
        assert_eq!(second.force_unlock("k").await, Ok(true));
        second.lock("k").every(PERIOD).run(async {}).await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn invalid_periods_and_kinds_are_rejected() {
    let client = testing::client();
    assert_error(client.lock("k").every(ms(0)).await, 500, "every");
    assert_error(client.lock("k").every(Duration::MAX).await, 500, "every");
    assert_error(client.lock("k").every(DAY).shared().await, 500, "exclusive");
    assert_error(client.lock("k").every(DAY).permits(2).await, 500, "exclusive");
}
