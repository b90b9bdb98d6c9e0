//! The local monotonic clock, with arithmetic that cannot overflow.

use std::ops::{Add, Sub};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Microseconds since the process first read the clock. Unlike `Instant` it fits an atomic and
/// saturates, so `Duration::MAX` means "never".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct MonotonicTime(pub u64);

impl MonotonicTime {
    pub const PAST: Self = Self(0);
    pub const NEVER: Self = Self(u64::MAX);

    pub fn now() -> Self {
        Self(1) + EPOCH.elapsed()
    }

    pub fn checked_sub(self, span: Duration) -> Option<Self> {
        self.0.checked_sub(to_micros(span)).map(Self)
    }
}

impl Add<Duration> for MonotonicTime {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(to_micros(span)))
    }
}

impl Sub for MonotonicTime {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }
}

fn to_micros(span: Duration) -> u64 {
    span.as_secs().saturating_mul(1_000_000).saturating_add(span.subsec_micros().into())
}

pub(crate) const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Whole milliseconds, rounded up so that Redis never keeps a key for less than was asked.
pub(crate) fn to_millis(span: Duration) -> u64 {
    to_micros(span).div_ceil(1000)
}

/// The source of a client's time.
#[derive(Clone, Debug)]
pub(crate) enum Clock {
    System,
    Tokio(Arc<TokioClock>),
}

impl Clock {
    pub fn now(&self) -> MonotonicTime {
        match self {
            Self::System => MonotonicTime::now(),
            Self::Tokio(clock) => clock.now(),
        }
    }

    /// Tells a paused clock that a thread is blocked on it until the result is dropped.
    pub fn register_blocked_thread(&self) -> Option<Arc<()>> {
        match self {
            Self::System => None,
            Self::Tokio(clock) => Some(clock.blocked_thread_counter.clone()),
        }
    }
}

/// The clock of a tokio runtime, which a test can pause and advance.
#[derive(Debug)]
pub(crate) struct TokioClock {
    pub runtime: tokio::runtime::Handle,
    epoch: tokio::time::Instant,
    /// The time that was added while the runtime could not advance its paused clock.
    offset_us: AtomicU64,
    blocked_thread_counter: Arc<()>,
}

impl TokioClock {
    /// Must be called inside `runtime`.
    pub fn new(runtime: tokio::runtime::Handle) -> Self {
        let epoch = tokio::time::Instant::now();
        Self {
            runtime,
            epoch,
            offset_us: AtomicU64::new(1),
            blocked_thread_counter: Arc::default(),
        }
    }

    pub fn now(&self) -> MonotonicTime {
        let _context = self.runtime.enter();
        MonotonicTime(self.offset_us.load(SeqCst)) + self.epoch.elapsed()
    }

    pub fn has_blocked_thread(&self) -> bool {
        Arc::strong_count(&self.blocked_thread_counter) > 1
    }

    pub fn add_offset(&self, span: Duration) {
        self.offset_us.fetch_add(to_micros(span), SeqCst);
    }
}
