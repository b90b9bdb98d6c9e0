//! Traces and metrics. Both hooks are global, so each test filters for its own lock by name.

use std::collections::BTreeMap;
use std::future::pending;
use std::sync::{Arc, Mutex};

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, SharedString, Unit};
use redislock_core::{LockClient, LockError, redis_lock};
use redislock_tests::*;

static SERIES: Mutex<BTreeMap<String, f64>> = Mutex::new(BTreeMap::new());

/// Sums each counter and gauge, and counts each histogram's samples.
struct Series(String);

impl Series {
    fn from_key(key: &Key) -> Arc<Self> {
        let labels: Vec<_> = key.labels().map(metrics::Label::value).collect();
        Arc::new(Self(format!("{} {}", key.name(), labels.join(" "))))
    }

    fn add(&self, amount: f64) {
        if self.0.contains("measured") {
            *SERIES.lock().unwrap().entry(self.0.clone()).or_default() += amount;
        }
    }
}

impl metrics::CounterFn for Series {
    fn increment(&self, amount: u64) {
        self.add(amount as f64);
    }
    fn absolute(&self, _: u64) {}
}

impl metrics::GaugeFn for Series {
    fn increment(&self, amount: f64) {
        self.add(amount);
    }
    fn decrement(&self, amount: f64) {
        self.add(-amount);
    }
    fn set(&self, _: f64) {}
}

impl metrics::HistogramFn for Series {
    fn record(&self, _: f64) {
        self.add(1.0);
    }
}

struct Recorder;

impl metrics::Recorder for Recorder {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(Series::from_key(key))
    }
    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(Series::from_key(key))
    }
    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::from_arc(Series::from_key(key))
    }
}

#[tokio::test]
async fn metrics_are_labelled_by_name_and_never_by_key() {
    #[redis_lock("measured", client = client, live_time = "1s")]
    async fn run_locked(
        client: &LockClient,
        #[lock_param] id: &str,
        work: impl Future,
    ) -> Result<(), LockError> {
        work.await;
        Ok(())
    }

    metrics::set_global_recorder(Recorder).unwrap();
    let get_value = |name: &str| SERIES.lock().unwrap().get(name).copied().unwrap_or_default();
    let server = Server::start();
    let (client, other) = (server.client(), server.client());
    let body = async {
        assert_eq!(get_value("redislock_held measured"), 1.0);
        assert_busy(run_locked(&other, "private", async {}).await);
        server.kill();
        pending::<()>().await;
    };
    assert_error(run_locked(&client, "private", body).await, 500, "lost");
    wait_until_blocking("the loss is counted", || {
        get_value("redislock_lost_total measured") == 1.0
    });
    assert!(get_value("redislock_renewal_failures_total measured") >= 1.0);
    for (name, expected) in [
        ("redislock_calls_total measured acquired", 1.0),
        ("redislock_calls_total measured busy", 1.0),
        ("redislock_wait_seconds measured", 2.0),
        ("redislock_hold_seconds measured", 1.0),
        ("redislock_held measured", 0.0),
    ] {
        assert_eq!(get_value(name), expected, "{name}");
    }
    assert!(SERIES.lock().unwrap().keys().all(|name| !name.contains("private")));
}

#[tokio::test]
async fn a_body_runs_in_a_span_and_a_loss_is_an_error_event() {
    let file = tempfile::NamedTempFile::new().unwrap();
    tracing_subscriber::fmt().with_writer(Mutex::new(file.reopen().unwrap())).init();
    let log = || std::fs::read_to_string(&file).unwrap();
    let server = Server::start();
    let body = async {
        tracing::info!("paying");
        server.run("DEL REDIS_LOCK_traced_7");
    };
    server.client().lock(redislock_core::Key::new("traced").part(7)).run(body).await.unwrap();
    let has_line =
        |parts: [&str; 2]| log().lines().any(|line| parts.iter().all(|it| line.contains(it)));
    assert!(has_line(["redis_lock{lock=\"traced\" token=", "paying"]), "{}", log());
    wait_until_blocking("the loss is logged", || {
        has_line(["ERROR", "lock lost lock=\"traced\" key=\"REDIS_LOCK_traced_7\""])
    });
}
