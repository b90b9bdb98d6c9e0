//! Random operations, including repeated, late and reordered ones.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::server::EPOCH_US;
use super::{Comparison, EXCLUSIVE, TestClient};
use crate::protocol::{
    Action, Details, GrantRecord, LockOptions, Mode, OnceOptions, OnceResult, Operation, Outcome,
    Waiting,
};
use crate::time::ms;

const CLIENT_COUNT: usize = 3;
/// Below 16, from where the script delays sweeps and estimates queue ranks.
const ACQUISITION_COUNT: usize = 6;

struct Acquisition {
    client_index: usize,
    template: Operation,
    token: u64,
}

fn choose<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

/// `modes` has the modes that occur in this run.
fn generate_acquisition(rng: &mut Rng, id: u64, modes: &[Mode], allows_once: bool) -> Acquisition {
    let has_once = allows_once && rng.bool();
    let lock_options = LockOptions {
        mode: if has_once { Mode::EXCLUSIVE } else { choose(rng, modes) },
        watchdog: rng.u8(..8) > 0,
        lease_ms: choose(rng, &[300, 4000, 90_000]),
        hold_at_least_ms: choose(rng, &[0, 0, 0, 0, 500]),
        hold_at_most_ms: choose(rng, &[0, 0, 0, 0, 0, 2000]),
        period_ms: choose(rng, &[0, 0, 0, 0, 0, 0, 1000]),
        ..EXCLUSIVE
    };
    let results = [
        OnceResult::Unfinished,
        OnceResult::Failed,
        OnceResult::Value("{\"a b\": \"%s\\n\"}".into()),
        OnceResult::Unstorable("too large".into()),
    ];
    let once = has_once.then(|| OnceOptions {
        ttl_ms: 700,
        fingerprint: choose(rng, &["", "", "", "", "ab12"]).into(),
        reruns_unfinished: rng.u8(..4) == 0,
        result: choose(rng, &results),
    });
    let label = choose(rng, &[None, Some("a h 1 2"), Some(" \0%d\n订单 ")]).map(String::from);
    let details = Some(Arc::new(Details { label, once }));
    let template =
        Operation { id, lock_options, details, ..Operation::unowned("k".into(), Action::Inspect) };
    Acquisition { client_index: rng.usize(..CLIENT_COUNT), template, token: 0 }
}

fn generate_action(rng: &mut Rng, comparison: &Comparison, token: u64) -> Action {
    let recent_token = EPOCH_US + comparison.now.0 - rng.u64(..5_000_000) + 100_000;
    match rng.u8(..100) {
        0..50 => Action::Acquire {
            queue: rng.u8(..8) > 0,
            reserve_tokens: rng.bool(),
            waiter_count: choose(rng, &[1, 1, 1, 7]),
            proposed_token: 0,
        },
        50..60 => Action::Renew { token: choose(rng, &[0, 0, recent_token]), grant: None },
        60..88 => Action::Release { used: rng.u8(..4) > 0 },
        88..94 => {
            let granted_at = comparison.now.checked_sub(ms(rng.u64(..3000))).unwrap();
            Action::Restore(GrantRecord {
                token: recent_token,
                granted_at,
                confirmed_at: granted_at,
            })
        }
        94..98 => Action::Evict { token: choose(rng, &[None, Some(token)]) },
        _ => Action::Forget,
    }
}

/// Adds the name of each kind of outcome and push that occurred to `seen`.
fn run_seed(comparison: &mut Comparison, seed: u64, seen: &mut BTreeSet<String>) {
    let rng = &mut Rng::with_seed(seed);
    let (is_quorum, allows_once) = (seed.is_multiple_of(6), seed % 3 == 1);
    let all_modes =
        [Mode::EXCLUSIVE, Mode::Shared, Mode::Permits(2), Mode::Permits(3), Mode::Shared];
    let modes = choose(rng, &[&all_modes[..1], &all_modes[..2], &all_modes[2..4], &all_modes]);
    let field_ttl_share = choose(rng, &[0.0, 0.5, 1.0]);
    let clients: [_; CLIENT_COUNT] = std::array::from_fn(|index| {
        let queued = [Waiting::Handoff, Waiting::Handoff, Waiting::Reservation, Waiting::Poll];
        let waiting = if is_quorum { Waiting::Unqueued } else { choose(rng, &queued) };
        TestClient::new(index, waiting, rng.f32() < field_ttl_share)
    });
    let mut acquisitions: [_; ACQUISITION_COUNT] = std::array::from_fn(|index| {
        generate_acquisition(rng, index as u64 + 1, modes, allows_once)
    });
    comparison.clear();
    for step in 0..250 {
        let max_delay_us =
            choose(rng, &[2, 100, 20_000, 20_000, 20_000, 100_000, 400_000, 4_000_000]);
        comparison.advance(Duration::from_micros(rng.u64(..max_delay_us)));
        match rng.u8(..100) {
            0 => comparison.set_grace_until(comparison.now + ms(500)),
            1..5 => comparison.set_subscribed(&clients[rng.usize(..CLIENT_COUNT)], rng.u8(..3) > 0),
            _ => {}
        }
        let acquisition = &mut acquisitions[rng.usize(..ACQUISITION_COUNT)];
        let operation = Operation {
            attempt: step,
            sent_at: comparison
                .now
                .checked_sub(ms(if rng.u8(..40) == 0 { 2001 } else { 0 }))
                .unwrap(),
            action: generate_action(rng, comparison, acquisition.token),
            ..acquisition.template.clone()
        };
        let client = &clients[acquisition.client_index];
        println!("seed {seed} at {:?}, {:?}: {operation:?}", comparison.now, client.identity);
        let outcome = comparison.apply(client, &operation);
        let names = comparison.pushes.iter().map(|(_, push)| format!("Push{push:?}"));
        let names = names.chain([format!("{outcome:?}").replace("Recorded(", "")]);
        seen.extend(names.map(|name| name.chars().take_while(|c| c.is_alphabetic()).collect()));
        if let Outcome::Granted(grant) = outcome {
            acquisition.token = grant.token;
        }
        if operation.is_release() && rng.bool() {
            *acquisition = generate_acquisition(rng, 100 + u64::from(step), modes, allows_once);
        }
        comparison.apply(client, &comparison.create_operation(0, EXCLUSIVE, Action::Inspect));
    }
}

#[test]
fn memory_store_matches_script_on_random_operations() {
    let seed_count = std::env::var("REDISLOCK_SEEDS").map_or(24, |count| count.parse().unwrap());
    let (mut comparison, mut seen) = (Comparison::new(), BTreeSet::new());
    for seed in 0..seed_count {
        run_seed(&mut comparison, seed, &mut seen);
    }
    let expected = "Absent Busy Done Failed Granted Mismatch PushEvicted PushGranted PushReserved \
                    Unfinished Unstorable Value";
    assert_eq!(Vec::from_iter(seen).join(" "), expected);
}
