//! The rules of the stored format, asserted on both implementations, and the script's cost.

use std::collections::BTreeMap;

use std::ops::Range;
use std::sync::Arc;

use super::server::EPOCH_US;
use super::{Comparison, EXCLUSIVE, TestClient};
use crate::LockInfo;
use crate::protocol::script::MAX_BATCH;
use crate::protocol::{
    Action, Details, GrantRecord, LockOptions, Mode, OnceOptions, OnceRecord, OnceResult,
    Operation, Outcome, Push, Waiting,
};
use crate::time::{MonotonicTime, ms};

const ACQUIRE: Action =
    Action::Acquire { queue: true, reserve_tokens: false, waiter_count: 1, proposed_token: 0 };
const RENEW: Action = Action::Renew { token: 0, grant: None };
const RELEASE: Action = Action::Release { used: true };
const SHARED: LockOptions = LockOptions { mode: Mode::Shared, ..EXCLUSIVE };

fn create_clients<const N: usize>() -> [TestClient; N] {
    std::array::from_fn(|index| TestClient::new(index, Waiting::Handoff, false))
}

impl Comparison {
    fn send(
        &mut self,
        client: &TestClient,
        id: u64,
        options: LockOptions,
        action: Action,
    ) -> Outcome {
        self.apply(client, &self.create_operation(id, options, action))
    }

    fn send_each(
        &mut self,
        client: &TestClient,
        ids: Range<u64>,
        options: LockOptions,
        action: Action,
    ) {
        ids.for_each(|id| drop(self.send(client, id, options, action)));
    }

    /// Sends batches to the script alone.
    fn send_batches(
        &mut self,
        client: &TestClient,
        ids: Range<u64>,
        options: LockOptions,
        action: Action,
    ) {
        let operations: Vec<_> = ids.map(|id| self.create_operation(id, options, action)).collect();
        for batch in operations.chunks(MAX_BATCH) {
            let outcomes = self.server.execute(self.now, &client.identity, client.field_ttl, batch);
            assert!(!outcomes.iter().any(|it| matches!(it, Outcome::Failed(_))), "{outcomes:?}");
        }
    }

    fn inspect(&mut self, client: &TestClient) -> Option<Box<LockInfo>> {
        match self.send(client, 0, EXCLUSIVE, Action::Inspect) {
            Outcome::Found(info) => Some(info),
            _ => None,
        }
    }

    fn get_pushes(&self) -> Vec<Push> {
        self.pushes.iter().map(|(_, push)| *push).collect()
    }
}

#[track_caller]
fn assert_granted(outcome: Outcome) -> u64 {
    let Outcome::Granted(grant) = outcome else { panic!("{outcome:?}") };
    grant.token
}

#[track_caller]
fn assert_busy(outcome: Outcome) -> u128 {
    let Outcome::Busy { retry_in } = outcome else { panic!("{outcome:?}") };
    retry_in.as_millis()
}

#[test]
fn push_carries_the_whole_lease_only_within_the_push_window() {
    let (mut comparison, [client]) = (Comparison::new(), create_clients());
    comparison.send_each(&client, 1..4, EXCLUSIVE, ACQUIRE);
    comparison.advance(ms(500));
    comparison.send(&client, 1, EXCLUSIVE, RELEASE);
    assert!(matches!(comparison.get_pushes()[..], [Push::Granted { id: 2, .. }]));
    assert_eq!(comparison.inspect(&client).unwrap().holders[0].remaining, ms(90_000));
    comparison.advance(ms(1));
    comparison.send(&client, 2, EXCLUSIVE, RELEASE);
    assert_eq!(comparison.get_pushes(), [Push::Reserved { id: 3 }]);
    assert_eq!(comparison.inspect(&client).unwrap().holders[0].remaining, ms(3000));
    assert_granted(comparison.send(&client, 3, EXCLUSIVE, ACQUIRE));
    assert_eq!(comparison.inspect(&client).unwrap().holders[0].remaining, ms(90_000));
}

#[test]
fn poll_interval_grows_with_the_queue_rank() {
    let (mut comparison, [client]) = (Comparison::new(), create_clients());
    assert_granted(comparison.send(&client, 1, EXCLUSIVE, ACQUIRE));
    let delays: Vec<_> =
        (2..102).map(|id| assert_busy(comparison.send(&client, id, EXCLUSIVE, ACQUIRE))).collect();
    assert_eq!([delays[0], delays[16], delays[99]], [1000, 2000, 5000]);
    comparison.advance(ms(89_700));
    assert_busy(comparison.send(
        &client,
        200,
        EXCLUSIVE,
        Action::Acquire { queue: false, reserve_tokens: false, waiter_count: 1, proposed_token: 0 },
    ));
    comparison.send_each(&client, 2..102, EXCLUSIVE, RELEASE);
    assert_eq!(assert_busy(comparison.send(&client, 201, EXCLUSIVE, ACQUIRE)), 300);
}

#[test]
fn frozen_client_costs_one_reservation_for_all_its_waiters() {
    let (mut comparison, [live, frozen]) = (Comparison::new(), create_clients());
    comparison.send(&live, 1, EXCLUSIVE, ACQUIRE);
    comparison.send_each(&frozen, 1..100, EXCLUSIVE, ACQUIRE);
    comparison.send(&live, 2, EXCLUSIVE, ACQUIRE);
    comparison.advance(ms(600));
    comparison.send(&live, 1, EXCLUSIVE, RELEASE);
    comparison.advance(ms(3000));
    assert_granted(comparison.send(&live, 2, EXCLUSIVE, ACQUIRE));
}

#[test]
fn disconnected_waiters_are_discarded_in_bounded_steps_that_wake_the_tail() {
    let (mut comparison, [live, disconnected]) = (Comparison::new(), create_clients());
    comparison.send(&live, 1, EXCLUSIVE, ACQUIRE);
    comparison.send_each(&disconnected, 1..601, EXCLUSIVE, ACQUIRE);
    comparison.send(&live, 2, EXCLUSIVE, ACQUIRE);
    comparison.set_subscribed(&disconnected, false);
    comparison.send(&live, 1, EXCLUSIVE, RELEASE);
    assert!(comparison.pushes.contains(&(live.identity.name.clone(), Push::Reserved { id: 2 })));
    assert_eq!(assert_busy(comparison.send(&live, 2, EXCLUSIVE, ACQUIRE)), 5);
    assert_granted(comparison.send(&live, 2, EXCLUSIVE, ACQUIRE));
}

#[test]
fn readers_are_admitted_in_chunks_that_wake_the_next_reader() {
    let (mut comparison, [client]) = (Comparison::new(), create_clients());
    comparison.send(&client, 1, EXCLUSIVE, ACQUIRE);
    comparison.send_each(&client, 2..402, SHARED, ACQUIRE);
    comparison.advance(ms(100));
    comparison.send(&client, 1, EXCLUSIVE, RELEASE);
    assert_eq!(comparison.get_pushes()[256], Push::Reserved { id: 258 });
    comparison.advance(ms(1));
    assert_granted(comparison.send(&client, 258, SHARED, ACQUIRE));
    assert_eq!(comparison.inspect(&client).unwrap().holders.len(), 400);
}

#[test]
fn period_survives_a_crash_and_counts_an_early_call_for_the_next_period() {
    let (mut comparison, [client]) = (Comparison::new(), create_clients());
    let job = LockOptions { lease_ms: 1000, period_ms: 100_000, ..EXCLUSIVE };
    let mut try_at = |id, time_ms, release: Option<bool>| {
        comparison.now = MonotonicTime(0) + ms(time_ms);
        let acquire = Action::Acquire {
            queue: false,
            reserve_tokens: false,
            waiter_count: 1,
            proposed_token: 0,
        };
        let is_granted = matches!(comparison.send(&client, id, job, acquire), Outcome::Granted(_));
        release.map(|used| comparison.send(&client, id, job, Action::Release { used }));
        is_granted
    };
    assert!(try_at(1, 10_000, Some(false)), "an unused grant frees the period");
    assert!(try_at(2, 11_000, None), "this holder crashes");
    assert!(!try_at(3, 94_999, Some(false)));
    assert!(try_at(4, 95_000, Some(true)));
    assert!(!try_at(5, 100_001, Some(false)) && !try_at(6, 194_999, Some(false)));
    assert!(try_at(7, 195_000, Some(true)));
}

#[test]
fn once_record_outlives_a_long_body_and_wakes_every_waiter() {
    let (mut comparison, [client]) = (Comparison::new(), create_clients());
    let once = OnceOptions {
        ttl_ms: 1000,
        fingerprint: String::new(),
        reruns_unfinished: false,
        result: OnceResult::Value("7".into()),
    };
    let details = Some(Arc::new(Details { label: None, once: Some(once) }));
    let send_once = |comparison: &mut Comparison, id, action| {
        let operation = comparison.create_operation(id, EXCLUSIVE, action);
        comparison.apply(&client, &Operation { details: details.clone(), ..operation })
    };
    assert_granted(send_once(&mut comparison, 1, ACQUIRE));
    for _ in 0..3 {
        comparison.advance(ms(80_000));
        send_once(&mut comparison, 1, RENEW);
    }
    for id in 2..300 {
        assert_busy(send_once(&mut comparison, id, ACQUIRE));
    }
    send_once(&mut comparison, 1, RELEASE);
    assert_eq!(comparison.get_pushes(), Vec::from_iter((2..300).map(|id| Push::Reserved { id })));
    assert_granted(comparison.send(&client, 300, EXCLUSIVE, ACQUIRE));
    let replay = send_once(&mut comparison, 2, ACQUIRE);
    assert!(matches!(replay, Outcome::Recorded(OnceRecord::Value(json)) if &*json == "7"));
}

#[test]
fn restore_displaces_only_smaller_tokens_and_nobody_on_a_quorum() {
    let (mut comparison, [stale, client]) = (Comparison::new(), create_clients());
    let voter = TestClient::new(2, Waiting::Unqueued, false);
    let token = assert_granted(comparison.send(&stale, 1, EXCLUSIVE, ACQUIRE));
    let granted_at = comparison.now.checked_sub(ms(4000)).unwrap();
    let restore =
        |token| Action::Restore(GrantRecord { token, granted_at, confirmed_at: granted_at });
    assert!(matches!(comparison.send(&client, 1, EXCLUSIVE, restore(token - 1)), Outcome::Absent));
    assert!(matches!(comparison.send(&voter, 1, EXCLUSIVE, restore(token + 1)), Outcome::Absent));
    let greater = EPOCH_US * 2;
    assert!(matches!(comparison.send(&client, 1, EXCLUSIVE, restore(greater)), Outcome::Done));
    assert_eq!(comparison.get_pushes(), [Push::Evicted { id: 1 }]);
    assert_eq!(comparison.inspect(&client).unwrap().holders[0].age, ms(4000));
    comparison.send(&client, 1, EXCLUSIVE, RELEASE);
    assert!(assert_granted(comparison.send(&stale, 2, EXCLUSIVE, ACQUIRE)) > greater);
}

#[test]
fn restored_writer_excludes_readers_while_a_sweep_is_delayed() {
    let (mut comparison, [stale, client]) = (Comparison::new(), create_clients());
    comparison.send_each(&stale, 1..65, SHARED, ACQUIRE);
    comparison.send(&stale, 65, LockOptions { lease_ms: 1000, ..SHARED }, ACQUIRE);
    comparison.send(&stale, 66, LockOptions { lease_ms: 1001, ..SHARED }, ACQUIRE);
    // The sweep that removes reader 65 delays the next by 4 ms, in which reader 66 expires.
    comparison.advance(ms(1000));
    comparison.send(&stale, 67, SHARED, ACQUIRE);
    comparison.advance(ms(1));
    let (token, now) = (EPOCH_US * 2, comparison.now);
    let restore = Action::Restore(GrantRecord { token, granted_at: now, confirmed_at: now });
    assert!(matches!(comparison.send(&client, 1, EXCLUSIVE, restore), Outcome::Done));
    assert_busy(comparison.send(&stale, 68, SHARED, ACQUIRE));
}

#[test]
fn server_pause_during_the_script_does_not_shorten_a_lease() {
    let (mut comparison, [client]) = (Comparison::new(), create_clients());
    comparison.send_batches(&client, 1..2, EXCLUSIVE, ACQUIRE);
    comparison.server.query::<()>(&["SET", "~pause_us", "5000000"]);
    comparison.send_batches(&client, 2..3, EXCLUSIVE, ACQUIRE);
    comparison.advance(ms(EXCLUSIVE.lease_ms - 1));
    let acquire = [comparison.create_operation(3, EXCLUSIVE, ACQUIRE)];
    let now = comparison.now;
    assert_busy(comparison.server.execute(now, &client.identity, false, &acquire).remove(0));
}

#[test]
fn denied_field_ttl_command_leaves_no_field_without_a_ttl() {
    let (mut comparison, client) = (Comparison::new(), TestClient::new(0, Waiting::Handoff, true));
    for command in ["HPEXPIRE", "HPTTL", "PERSIST"] {
        comparison.clear();
        assert_granted(comparison.send(&client, 1, EXCLUSIVE, ACQUIRE));
        comparison.server.query::<()>(&["SET", "~denied_command", command]);
        let acquire = [comparison.create_operation(2, EXCLUSIVE, ACQUIRE)];
        let outcomes = comparison.server.execute(comparison.now, &client.identity, true, &acquire);
        assert!(matches!(outcomes[..], [Outcome::Failed(_)]), "{command}: {outcomes:?}");
        comparison.server.assert_expires("k");
    }
}

#[test]
fn denied_command_leaves_no_partial_handoff() {
    let (mut comparison, client) = (Comparison::new(), TestClient::new(0, Waiting::Handoff, false));
    for command in ["HSET", "HDEL"] {
        comparison.clear();
        comparison.send_batches(&client, 1..5, EXCLUSIVE, ACQUIRE);
        comparison.advance(ms(100));
        let read_fields =
            |it: &mut Comparison| it.server.query::<BTreeMap<String, String>>(&["HGETALL", "k"]);
        let fields = read_fields(&mut comparison);
        comparison.server.query::<()>(&["SET", "~denied_command", command]);
        let release = [comparison.create_operation(1, EXCLUSIVE, RELEASE)];
        let outcomes = comparison.server.execute(comparison.now, &client.identity, false, &release);
        assert!(matches!(outcomes[..], [Outcome::Failed(_)]), "{command}: {outcomes:?}");
        assert_eq!(read_fields(&mut comparison), fields, "{command}");
    }
}

#[test]
fn command_count_does_not_depend_on_the_number_of_holders_or_waiters() {
    let mut comparison = Comparison::new();
    for field_ttl in [false, true] {
        let client = TestClient::new(0, Waiting::Handoff, field_ttl);
        let mut count_commands = |mode, entry_count: u64| {
            comparison.clear();
            let options = LockOptions { mode, ..EXCLUSIVE };
            comparison.send_batches(&client, 1..entry_count, options, ACQUIRE);
            // The counter falls behind the clock, and the first holder is not the newest.
            comparison.advance(ms(100));
            comparison.send_batches(&client, 2..3, options, RENEW);
            comparison.server.take_command_count();
            let steps =
                [(entry_count, ACQUIRE), (7, ACQUIRE), (1, RELEASE), (2, RENEW), (6, RELEASE)];
            steps.map(|(id, action)| {
                comparison.send_batches(&client, id..id + 1, options, action);
                comparison.server.take_command_count()
            })
        };
        for (small, large) in [
            (Mode::EXCLUSIVE, Mode::EXCLUSIVE),
            (Mode::Shared, Mode::Shared),
            (Mode::Permits(20), Mode::Permits(1000)),
        ] {
            let counts = count_commands(large, 2000);
            assert_eq!(count_commands(small, 40), counts, "{large:?}");
            assert!(counts.iter().all(|count| *count <= 24), "{large:?}: {counts:?}");
        }
    }
}

#[test]
fn uncontended_acquire_and_release_take_seven_commands() {
    let (mut comparison, [client]) = (Comparison::new(), create_clients());
    comparison.send_each(&client, 1..2, EXCLUSIVE, ACQUIRE);
    comparison.send_each(&client, 1..2, EXCLUSIVE, RELEASE);
    assert_eq!(comparison.server.take_command_count(), 7);
}

#[test]
fn release_does_not_probe_each_cancelled_waiter() {
    let (mut comparison, [client]) = (Comparison::new(), create_clients());
    comparison.send_batches(&client, 1..3001, EXCLUSIVE, ACQUIRE);
    comparison.send_batches(&client, 3..3000, EXCLUSIVE, RELEASE);
    comparison.send_batches(&client, 2..3, EXCLUSIVE, RELEASE);
    comparison.server.take_command_count();
    comparison.send_batches(&client, 1..2, EXCLUSIVE, RELEASE);
    assert!(comparison.server.take_command_count() < 24);
    assert!(matches!(comparison.server.take_pushes()[..], [(_, Push::Granted { id: 3000, .. })]));
}
