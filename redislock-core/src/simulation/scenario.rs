//! The random parameters of a run and of its calls.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use crate::protocol::{Details, LockOptions, Mode, OnceOptions, OnceResult, Timeouts, Waiting};
use crate::time::ms;

pub(super) const DEFAULT_LEASE_MS: u64 = 90_000;
/// Outlasts every run, so that no `once` record expires.
const ONCE_TTL_MS: u64 = 30 * 24 * 3600 * 1000;
/// The number of calls after which a `once` key is replaced by a new one.
const CALLS_PER_ONCE_KEY: u32 = 12;

#[derive(Debug)]
pub(super) struct Scenario {
    /// `Unqueued` stands for a quorum.
    pub waiting: Waiting,
    pub has_interop: bool,
    pub timeouts: Timeouts,
    pub client_count: usize,
    pub callers_per_client: usize,
    pub call_count: u32,
    /// The greatest one-way latency without a fault.
    pub latency: Duration,
    /// The greatest duration of most bodies, and of the gap between a caller's calls.
    pub body_duration: Duration,
    pub faults: FaultRates,
    keys: Vec<KeyProfile>,
}

/// Probabilities in thousandths. Most are zero in a given run, so that no fault masks the others.
#[derive(Debug, Default)]
pub(super) struct FaultRates {
    // For each message.
    pub delay: u32,
    pub drop: u32,
    pub duplicate: u32,
    pub refuse: u32,
    pub undo_release: u32,
    // For each poll.
    pub late_poll: u32,
    // For each call.
    pub cancel: u32,
    pub evict: u32,
    pub reconnect: u32,
    pub outage: u32,
    pub pause: u32,
    pub crash: u32,
    pub shutdown: u32,
}

#[derive(Debug)]
struct KeyProfile {
    key: Arc<str>,
    /// The options from which each call picks one.
    variants: Vec<LockOptions>,
    once: Option<OnceOptions>,
    has_labels: bool,
}

pub(super) fn pick_item<T: Copy>(rng: &mut Rng, items: &[T]) -> T {
    items[rng.usize(..items.len())]
}

pub(super) fn draw_duration(rng: &mut Rng, max: Duration) -> Duration {
    Duration::from_micros(rng.u64(..=max.as_micros() as u64))
}

impl Scenario {
    pub fn generate(rng: &mut Rng) -> Self {
        use Waiting::{Handoff, Poll, Reservation, Unqueued};
        let waiting = pick_item(rng, &[Handoff, Handoff, Handoff, Reservation, Poll, Unqueued]);
        let has_interop = waiting == Poll && rng.bool();
        let generate_key = |index| KeyProfile::generate(rng, index, waiting, has_interop);
        let mut keys: Vec<_> = (0..3).map(generate_key).collect();
        keys.truncate(rng.usize(1..=3));
        Self {
            waiting,
            has_interop,
            timeouts: Timeouts::new(ms(pick_item(rng, &[200, 2000]))),
            client_count: rng.usize(1..=4),
            callers_per_client: pick_item(rng, &[1, 2, 3, 6]),
            call_count: 300,
            latency: Duration::from_micros(pick_item(rng, &[50, 500, 3000])),
            body_duration: ms(pick_item(rng, &[0, 1, 5, 40])),
            faults: if rng.u8(..8) == 0 {
                FaultRates::default()
            } else {
                FaultRates::generate(rng)
            },
            keys,
        }
    }

    /// Returns the key and the options of the call with `call_index`.
    pub fn draw_request(
        &self,
        rng: &mut Rng,
        call_index: u32,
    ) -> (Arc<str>, LockOptions, Option<Arc<Details>>) {
        let profile = &self.keys[rng.usize(..self.keys.len())];
        let (mut key, mut details) = (profile.key.clone(), Details::default());
        if let Some(once) = &profile.once {
            key = format!("{key}:{}", call_index / CALLS_PER_ONCE_KEY).into();
            let fingerprint = if rng.u8(..10) == 0 { "b" } else { "a" }.to_owned();
            details.once = (rng.u8(..10) > 0).then(|| OnceOptions { fingerprint, ..once.clone() });
        }
        details.label = profile.has_labels.then(|| pick_item(rng, &["x", "y"]).to_owned());
        let mut options = pick_item(rng, &profile.variants);
        if details.once.is_some() {
            options.mode = Mode::EXCLUSIVE;
        }
        (key, options, (details != Details::default()).then(|| Arc::new(details)))
    }
}

impl FaultRates {
    fn generate(rng: &mut Rng) -> Self {
        let mut draw_rate = |low, high| pick_item(rng, &[0, 0, 0, low, high]);
        Self {
            delay: draw_rate(10, 150),
            drop: draw_rate(10, 150),
            duplicate: draw_rate(20, 200),
            refuse: draw_rate(10, 150),
            undo_release: draw_rate(5, 30),
            late_poll: draw_rate(30, 1000),
            cancel: draw_rate(30, 300),
            evict: draw_rate(5, 50),
            reconnect: draw_rate(10, 100),
            outage: draw_rate(3, 20),
            pause: draw_rate(5, 40),
            crash: draw_rate(2, 10),
            shutdown: draw_rate(3, 10),
        }
    }

    /// Whether every operation gets a timely reply from the store.
    pub fn has_reliable_replies(&self) -> bool {
        self.delay + self.drop + self.refuse + self.outage + self.pause == 0
    }
}

impl KeyProfile {
    fn generate(rng: &mut Rng, index: usize, waiting: Waiting, has_interop: bool) -> Self {
        let supports_once = !has_interop && waiting != Waiting::Unqueued;
        let once = (supports_once && rng.u8(..6) == 0).then(|| OnceOptions {
            ttl_ms: ONCE_TTL_MS,
            fingerprint: String::new(),
            reruns_unfinished: rng.bool(),
            result: OnceResult::Unfinished,
        });
        let variant_count = pick_item(rng, &[1, 1, 2, 4]);
        Self {
            key: format!("key{index}").into(),
            variants: (0..variant_count).map(|_| generate_options(rng, has_interop)).collect(),
            once,
            has_labels: rng.u8(..6) == 0,
        }
    }
}

fn generate_options(rng: &mut Rng, has_interop: bool) -> LockOptions {
    let mode = match rng.u8(..6) {
        0 if !has_interop => Mode::Shared,
        1 if !has_interop => Mode::Permits(rng.u32(2..=3)),
        _ => Mode::EXCLUSIVE,
    };
    let mut options = LockOptions {
        mode,
        fair: !has_interop && rng.u8(..5) == 0,
        watchdog: rng.u8(..8) > 0,
        lease_ms: pick_item(rng, &[100, 600, 3000, DEFAULT_LEASE_MS, DEFAULT_LEASE_MS]),
        hold_at_least_ms: 0,
        hold_at_most_ms: 0,
        period_ms: 0,
    };
    match rng.u8(..12) {
        0 => options.hold_at_least_ms = pick_item(rng, &[10, 150]),
        1 => options.hold_at_most_ms = pick_item(rng, &[200, 2000]),
        2 if mode == Mode::EXCLUSIVE => options.period_ms = pick_item(rng, &[40, 1000]),
        _ => {}
    }
    options
}
