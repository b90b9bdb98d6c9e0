//! A panic or a 5 s block in foreign code costs no other lock a renewal, and delays no `lost()`.

use std::fmt::{self, Display};
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};
use std::{io, thread};

use futures_lite::future::block_on;
use metrics::{Counter, Gauge, Histogram, KeyName, Metadata, SharedString, Unit};
use redislock_core::{Key, LockClient, LockError, RedisLockable, redis_lock, testing};
use redislock_tests::*;
use tracing_subscriber::fmt::format::FmtSpan;

/// Shorter than the block, so a stalled watchdog loses the lock.
const LEASE: Duration = ms(3000);

/// Blocks or panics the first time that it is triggered.
#[derive(Clone)]
struct Fault {
    panics: bool,
    is_armed: Arc<AtomicBool>,
}

impl Fault {
    fn trigger(&self) {
        if self.is_armed.swap(false, SeqCst) {
            assert!(!self.panics, "an injected panic");
            thread::sleep(ms(5000));
        }
    }
}

impl Wake for Fault {
    fn wake(self: Arc<Self>) {
        self.trigger();
    }
}

impl Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.trigger();
        f.write_str("part")
    }
}

struct FaultyKey(Fault);

impl RedisLockable for FaultyKey {
    fn key(&self) -> String {
        self.0.to_string()
    }
}

impl Drop for FaultyKey {
    fn drop(&mut self) {
        self.0.trigger();
    }
}

/// Triggers the first fault that is still armed.
#[derive(Clone)]
struct FaultSequence([Fault; 2]);

impl FaultSequence {
    fn trigger(&self) {
        self.0.iter().find(|fault| fault.is_armed.load(SeqCst)).inspect(|fault| fault.trigger());
    }
}

impl metrics::Recorder for FaultSequence {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn register_counter(&self, key: &metrics::Key, _: &Metadata<'_>) -> Counter {
        if key.name() == "redislock_lost_total" {
            self.trigger();
        }
        Counter::noop()
    }
    fn register_gauge(&self, _: &metrics::Key, _: &Metadata<'_>) -> Gauge {
        Gauge::noop()
    }
    fn register_histogram(&self, _: &metrics::Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

fn create_faults() -> [Fault; 2] {
    [true, false].map(|panics| Fault { panics, is_armed: Arc::new(AtomicBool::new(true)) })
}

fn lose_lock(client: &LockClient) {
    let request = client.lock(Key::new("lost").part(fastrand::u64(..))).watchdog(false);
    block_on(request.live_time(ms(500)).wait(SHORT_TIMEOUT).acquire_blocking().unwrap().lost());
}

/// Runs `provoke` on another thread for each fault, while two other locks are observed.
fn assert_other_locks_are_unaffected(
    faults: &[Fault; 2],
    provoke: impl Fn(&LockClient, &Fault) + Send + Sync + 'static,
) {
    let (server, provoke) = (Server::start(), Arc::new(provoke));
    let client = server.client();
    let renewed = client.lock("renewed").live_time(LEASE).acquire_blocking().unwrap();
    for fault in faults {
        let (provoke, client, own_fault) = (provoke.clone(), client.clone(), fault.clone());
        thread::spawn(move || provoke(&client, &own_fault));
        wait_until_blocking("the fault is triggered", || !fault.is_armed.load(SeqCst));
    }
    let started_at = Instant::now();
    lose_lock(&client);
    assert!(started_at.elapsed() < ms(2500), "lost() fired after {:?}", started_at.elapsed());
    assert_busy(server.client().lock("renewed").wait(ms(5000)).acquire_blocking());
    assert_eq!(renewed.unlock_blocking(), Ok(()));
}

#[test]
fn a_subscriber_that_panics_or_blocks() {
    isolate_in_child(|| {
        let faults = create_faults();
        let sequence = FaultSequence(faults.clone());
        let create_writer = move || {
            sequence.trigger();
            io::sink()
        };
        tracing_subscriber::fmt().with_writer(create_writer).init();
        assert_other_locks_are_unaffected(&faults, |client, _| lose_lock(client));
    });
}

#[test]
fn a_body_does_not_start_if_its_lock_is_lost_while_a_subscriber_enters_its_span() {
    isolate_in_child(|| {
        let client = testing::client();
        let operator = client.clone();
        let create_writer = move || {
            testing::lose(&operator, "k").unwrap();
            io::sink()
        };
        let builder = tracing_subscriber::fmt().with_span_events(FmtSpan::ENTER);
        tracing::subscriber::with_default(builder.with_writer(create_writer).finish(), || {
            assert_error(client.lock("k").run_blocking(|| 7), 503, "lost");
            assert_error(block_on(client.lock("k").run(async { 7 })), 500, "lost");
        });
    });
}

#[test]
fn a_metrics_recorder_that_panics_or_blocks() {
    isolate_in_child(|| {
        let faults = create_faults();
        metrics::set_global_recorder(FaultSequence(faults.clone())).ok().unwrap();
        assert_other_locks_are_unaffected(&faults, |client, _| lose_lock(client));
    });
}

#[test]
fn a_waker_that_panics_or_blocks_when_a_lock_is_lost() {
    isolate_in_child(|| {
        assert_other_locks_are_unaffected(&create_faults(), |client, fault| {
            let request =
                client.lock(format!("{}", fault.panics)).watchdog(false).live_time(ms(500));
            let guard = request.wait(SHORT_TIMEOUT).acquire_blocking().unwrap();
            poll_and_wait(guard.lost(), fault);
        });
    });
}

#[test]
fn a_waker_that_panics_or_blocks_when_a_call_ends() {
    isolate_in_child(|| {
        assert_other_locks_are_unaffected(&create_faults(), |client, fault| {
            poll_and_wait(client.lock("renewed").wait(ms(50)).acquire(), fault);
        });
    });
}

#[test]
fn a_waker_that_panics_or_blocks_when_an_inspection_ends() {
    isolate_in_child(|| {
        assert_other_locks_are_unaffected(&create_faults(), |client, fault| {
            while fault.is_armed.load(SeqCst) {
                poll_and_wait(client.inspect("renewed"), fault);
            }
        });
    });
}

#[test]
fn a_key_or_a_destructor_that_panics_or_blocks() {
    #[redis_lock("k", client = client)]
    async fn use_keys(
        client: &LockClient,
        #[lock_param] displayed: &Fault,
        #[lock_param] lockable: &FaultyKey,
    ) -> Result<(), LockError> {
        Ok(())
    }

    let provocations: [fn(&LockClient, &Fault); 3] = [
        |client, fault| drop(block_on(use_keys(client, fault, &FaultyKey(fault.clone())))),
        |client, fault| drop(client.lock(Key::new("k").part(FaultyKey(fault.clone())))),
        |client, fault| {
            let body = async {
                let _local = FaultyKey(fault.clone());
                pending::<()>().await;
            };
            let request = client.lock("dropped").watchdog(false).live_time(ms(500));
            drop(block_on(request.wait(SHORT_TIMEOUT).run(body)));
        },
    ];
    thread::scope(|scope| {
        for provoke in provocations {
            scope.spawn(move || assert_other_locks_are_unaffected(&create_faults(), provoke));
        }
    });
}

/// Polls `future` once with `fault` as its waker, and keeps it alive until that is woken.
fn poll_and_wait(future: impl Future, fault: &Fault) {
    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(fault.clone())));
    if future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
        wait_until_blocking("the waker runs", || !fault.is_armed.load(SeqCst));
    }
}
