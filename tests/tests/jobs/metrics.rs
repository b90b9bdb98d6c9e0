//! The counters of `once` calls and cancelled bodies.

use std::future::pending;
use std::sync::Mutex;

use futures_lite::future::{block_on, or};
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, SharedString, Unit};
use redislock_core::{LockError, testing};
use tokio::sync::oneshot;

use crate::DAY;

/// Lists the name and label values of each counter update.
#[derive(Default)]
struct CounterLog(Mutex<Vec<String>>);

impl metrics::Recorder for CounterLog {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        let labels: Vec<_> = key.labels().map(metrics::Label::value).collect();
        self.0.lock().unwrap().push(format!("{} {}", key.name(), labels.join(" ")));
        Counter::noop()
    }
    fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::noop()
    }
    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

#[test]
fn each_once_outcome_and_a_cancelled_body_are_counted() {
    let (client, log) = (testing::client(), CounterLog::default());
    let build_request = |id: u32, cents: u32| {
        client.lock(redislock_core::Key::new("payment").part(id)).once(DAY).fingerprint(&cents)
    };
    metrics::with_local_recorder(&log, || {
        let (sender, body_started) = oneshot::channel();
        let cancelled = build_request(1, 5).try_run(async {
            sender.send(()).unwrap();
            pending::<Result<(), LockError>>().await
        });
        block_on(or(cancelled, async {
            body_started.await.unwrap();
            Ok(())
        }))
        .unwrap();
        for (id, cents) in [(1, 5), (2, 5), (2, 5), (2, 6)] {
            let _ = build_request(id, cents).try_run_blocking(|| Ok::<_, LockError>(()));
        }
    });
    let expected = [
        "redislock_calls_total payment acquired",
        "redislock_cancelled_total payment",
        "redislock_calls_total payment unfinished",
        "redislock_calls_total payment acquired",
        "redislock_calls_total payment replayed",
        "redislock_calls_total payment mismatch",
    ];
    assert_eq!(*log.0.lock().unwrap(), expected);
}
