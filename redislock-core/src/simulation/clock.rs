//! Virtual time. The store's clock is the reference, and each client's clock drifts from it.

use crate::time::MonotonicTime;

/// The Unix time in microseconds at which a run starts.
pub(super) const EPOCH_US: u64 = 1_800_000_000_000_000;

#[derive(Clone, Copy)]
pub(super) struct ClientClock {
    /// Local microseconds for each millisecond of the store.
    pub rate: u64,
}

impl ClientClock {
    pub fn to_local_time(self, time: MonotonicTime) -> MonotonicTime {
        MonotonicTime(time.0 * self.rate / 1000)
    }

    /// The first store time at which this clock shows `time` or later.
    pub fn to_store_time(self, time: MonotonicTime) -> MonotonicTime {
        let scaled = time.0.checked_mul(1000);
        scaled.map_or(MonotonicTime::NEVER, |scaled| MonotonicTime(scaled.div_ceil(self.rate)))
    }
}
