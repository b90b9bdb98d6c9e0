//! Calls that wait for several keys.

use futures_util::future::{join_all, try_join_all};
use redislock_core::LockError;
use redislock_tests::*;
use tokio::task::JoinSet;

#[tokio::test]
async fn a_stuck_key_does_not_block_the_other_keys_of_waiting_calls() {
    let server = Server::start();
    let (client, other) = (server.client(), server.client());
    let _stuck = other.lock("sku9").await.unwrap();
    let wait_for_both = |_| client.lock_all(["sku1", "sku9"]).wait(WAIT_TIMEOUT).acquire();
    let _waiters: JoinSet<_> = (0..10).map(wait_for_both).collect();
    wait_for_waiters(&other, "sku9", 1).await;
    for client in [&client, &other] {
        client.lock("sku1").wait(ms(2000)).run(async {}).await.unwrap();
    }
}

#[tokio::test]
async fn a_timed_fair_call_gets_two_contended_keys() {
    let server = Server::start();
    let (client, other) = (server.client(), server.client());
    let contenders = join_all(["a", "a", "a", "b", "b", "b"].map(async |key| {
        loop {
            let request = other.lock(key).fair().wait(WAIT_TIMEOUT);
            request.run(tokio::time::sleep(ms(20))).await.unwrap();
        }
    }));
    let call = async {
        wait_for_waiters(&client, "b", 2).await;
        client.lock_all(["a", "b"]).fair().hold_at_most(ms(60_000)).wait(SHORT_TIMEOUT).await
    };
    tokio::select! {
        guard = call => assert_eq!(guard.unwrap().keys().count(), 2),
        _ = contenders => unreachable!(),
    }
}

#[tokio::test]
async fn busy_keys_that_are_released_in_order_cost_a_linear_number_of_commands() {
    let server = Server::start();
    let (client, other) = (server.client(), server.client());
    let names: Vec<_> = (0..2000).map(|index| format!("{index:04}")).collect();
    let busy_names = names.iter().step_by(40);
    let holders = try_join_all(busy_names.clone().map(|name| other.lock(name).acquire()));
    let holders = holders.await.unwrap();
    let count_commands = || server.info("total_commands_processed").parse::<usize>().unwrap();
    let (all, initial_count) =
        (|| client.lock_all(&names).wait(4 * WAIT_TIMEOUT), count_commands());
    let release_in_order = async {
        for (name, holder) in busy_names.zip(holders) {
            wait_for_waiters(&other, name, 1).await;
            holder.unlock().await.unwrap();
        }
    };
    tokio::join!(all().run(async {}), release_in_order).0.unwrap();
    let contended_count = count_commands() - initial_count;
    all().run(async {}).await.unwrap();
    let uncontended_count = count_commands() - initial_count - contended_count;
    assert!(contended_count < 8 * uncontended_count, "{contended_count} {uncontended_count}");
}

#[tokio::test]
async fn the_error_names_the_busy_key() {
    let server = Server::start();
    let _holder = server.client().lock("b").await.unwrap();
    for timeout in [ms(0), ms(100)] {
        let result = server.client().lock_all(["a", "b", "c"]).wait(timeout).await;
        assert!(matches!(&result, Err(LockError::Busy { key, .. }) if key.ends_with("_b")));
    }
}
