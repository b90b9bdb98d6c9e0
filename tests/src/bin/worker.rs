//! A process that contends for locks through the attribute and logs each body's execution interval.

use std::cell::Cell;
use std::fs::File;
use std::future::poll_fn;
use std::io::Read;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;
use std::{env, thread};

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Script};
use redislock_core::{LockError, current, default_client, redis_lock};
use redislock_tests::history::{self, BodyRecord, Event, SECOND, Timestamp, now};
use redislock_tests::ms;
use redislock_tests::workload::{
    HOLD_AT_MOST, Kind, LedgerMode, Load, PERIOD, PERMITS, WorkerConfig,
};
use tokio::time::Instant;

const STEP_INTERVAL: Duration = ms(25);
const LOG_INTERVAL: Timestamp = SECOND / 10;
/// How often the keys of `Kind::LongLease` change.
const LONG_LEASE_KEY_INTERVAL: Timestamp = 6 * SECOND;
/// How often `Kind::Once` gets a new key, and how many recent keys its calls repeat.
const ONCE_KEY_INTERVAL: Timestamp = SECOND / 10;
const RECENT_ONCE_KEY_COUNT: u64 = 80;
const ONCE_TTL: Duration = Duration::from_secs(3600);

thread_local! {
    static POLL_STARTED_AT: Cell<Timestamp> = const { Cell::new(0) };
}

static CONFIG: LazyLock<WorkerConfig> =
    LazyLock::new(|| serde_json::from_str(&env::args().nth(1).unwrap()).unwrap());
static HISTORY: LazyLock<File> =
    LazyLock::new(|| File::options().append(true).open(env::args().nth(2).unwrap()).unwrap());
static STOPPED: AtomicBool = AtomicBool::new(false);

/// Reads a balance, and writes `ARGV[2]` if given. Rejects a stale non-zero token in `ARGV[1]`.
static LEDGER: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local token = tonumber(ARGV[1])
         if token > 0 and token < tonumber(redis.call('HGET', 'tokens', KEYS[1]) or 0) then return false end
         redis.call('HSET', 'tokens', KEYS[1], ARGV[1])
         if ARGV[2] then
           redis.call('HSET', 'balances', KEYS[1], ARGV[2])
           redis.call('HINCRBY', 'expected', KEYS[1], ARGV[3])
         end
         return tonumber(redis.call('HGET', 'balances', KEYS[1]) or 0)",
    )
});

type CallResult = Result<(), LockError>;

struct Call<'a> {
    load: &'a Load,
    ledger: Option<MultiplexedConnection>,
    requested_at: Timestamp,
}

#[redis_lock("account", blocked)]
async fn update_account(#[lock_param] account: u64, call: Call<'_>) -> CallResult {
    call.run_body(&[(account, 1)]).await
}

#[redis_lock("account", blocked)]
async fn transfer_funds(
    #[lock_param(each)] from: u64,
    #[lock_param(each)] to: u64,
    call: Call<'_>,
) -> CallResult {
    call.run_body(&[(from, -1), (to, 1)]).await
}

#[redis_lock("account", blocked)]
fn update_account_blocking(#[lock_param] account: u64, call: &Call<'_>) -> CallResult {
    // A synchronous body is not cancelled on a loss, so each step checks the lock first.
    let begin_step = || current().is_some_and(|held| held.is_held()).then(now);
    if let Some(started_at) = begin_step() {
        let mut recorder = BodyRecorder::begin(call, started_at, started_at);
        recorder.record_step(begin_step().unwrap_or(started_at));
    }
    Ok(())
}

#[redis_lock("document", global, blocked, shared)]
async fn read_document(call: Call<'_>) -> CallResult {
    call.run_body(&[]).await
}

#[redis_lock("document", global, blocked)]
async fn write_document(call: Call<'_>) -> CallResult {
    call.run_body(&[]).await
}

#[redis_lock("pool", global, blocked, permits = PERMITS)]
async fn use_permit(call: Call<'_>) -> CallResult {
    call.run_body(&[]).await
}

#[redis_lock("queue", global, blocked, fair)]
async fn run_fair(call: Call<'_>) -> CallResult {
    call.run_body(&[]).await
}

#[redis_lock("job", global, hold_at_least = CONFIG.hold_at_least, on_busy = record_skip())]
async fn run_job(call: Call<'_>) -> CallResult {
    call.run_body(&[]).await
}

#[redis_lock("bounded", global, blocked, hold_at_most = HOLD_AT_MOST)]
async fn run_bounded(call: Call<'_>) -> CallResult {
    call.run_body(&[]).await
}

// Its timeout outlasts a reservation, so that a waiter detects a lease that was not extended.
#[redis_lock("long", blocked, timeout = "4s", live_time = CONFIG.long_live_time)]
async fn run_with_long_lease(#[lock_param] key: String, call: Call<'_>) -> CallResult {
    call.run_body(&[]).await
}

async fn run_periodic(call: Call<'_>) -> CallResult {
    let request = default_client()?.try_lock("periodic").every(PERIOD);
    request.try_run(call.run_body(&[])).await.map(drop)
}

async fn run_once(payment_id: u64, call: Call<'_>) -> CallResult {
    let (client, key) = (default_client()?, format!("payment_{payment_id}"));
    let request = client.lock(key.clone()).blocked().once(ONCE_TTL).fingerprint(&payment_id);
    let body = async { call.run_body(&[]).await.map(|()| current().unwrap().token()) };
    let event = match request.try_run(body).await {
        Ok(token) => Event::Returned(format!("{}{key}", client.config().prefix), token),
        Err(LockError::Unfinished { .. }) => Event::Unfinished,
        Err(error) => return Err(error),
    };
    history::append_event(&HISTORY, &event);
    Ok(())
}

fn record_skip() -> CallResult {
    history::append_event(&HISTORY, &Event::Skipped);
    Ok(())
}

impl Call<'_> {
    async fn run_body(mut self, changes: &[(u64, i64)]) -> CallResult {
        let mut recorder = BodyRecorder::begin(&self, now(), POLL_STARTED_AT.get());
        let token = if self.load.ledger_mode == LedgerMode::Fenced {
            current().unwrap().token()
        } else {
            0
        };
        for (account, change) in changes {
            let Some(ledger) = &mut self.ledger else { break };
            let mut invocation = LEDGER.key(account);
            let balance: Option<i64> = invocation.arg(token).invoke_async(ledger).await.unwrap();
            if let Some(balance) = balance {
                invocation
                    .arg(balance + change)
                    .arg(change)
                    .invoke_async::<()>(ledger)
                    .await
                    .unwrap();
            }
            recorder.record_step(POLL_STARTED_AT.get());
        }
        let ends_at = Instant::now() + self.load.body_duration;
        tokio::task::yield_now().await;
        recorder.record_step(POLL_STARTED_AT.get());
        while Instant::now() < ends_at && !STOPPED.load(Ordering::Relaxed) {
            tokio::time::sleep_until(ends_at.min(Instant::now() + STEP_INTERVAL)).await;
            recorder.record_step(POLL_STARTED_AT.get());
        }
        Ok(())
    }
}

/// Logs a body's start and progress, and its last step on drop.
struct BodyRecorder {
    id: u64,
    last_step_at: Timestamp,
    logged_at: Timestamp,
}

impl BodyRecorder {
    fn begin(call: &Call<'_>, started_at: Timestamp, poll_started_at: Timestamp) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (held, id) = (current().unwrap(), NEXT_ID.fetch_add(1, Ordering::Relaxed));
        let body = BodyRecord {
            pid: std::process::id(),
            kind: call.load.kind,
            keys: held.keys().map(String::from).collect(),
            token: held.token(),
            requested_at: call.requested_at,
            started_at,
            start_delay: started_at - poll_started_at,
            last_step_at: started_at,
            ended: false,
        };
        history::append_event(&HISTORY, &Event::Started(id, body));
        Self { id, last_step_at: started_at, logged_at: started_at }
    }

    fn record_step(&mut self, step_at: Timestamp) {
        self.last_step_at = self.last_step_at.max(step_at);
        if self.logged_at + LOG_INTERVAL < step_at {
            self.logged_at = step_at;
            history::append_event(&HISTORY, &Event::Stepped(self.id, step_at));
        }
    }
}

impl Drop for BodyRecorder {
    fn drop(&mut self) {
        history::append_event(&HISTORY, &Event::Ended(self.id, self.last_step_at));
    }
}

async fn make_calls(load: &'static Load, mut random: fastrand::Rng) {
    let mut ledger = None;
    if let Some(url) = CONFIG.ledger.as_deref().filter(|_| load.ledger_mode != LedgerMode::Off) {
        let without_timeouts =
            AsyncConnectionConfig::new().set_response_timeout(None).set_connection_timeout(None);
        let client = redis::Client::open(url).unwrap();
        ledger = Some(
            client.get_multiplexed_async_connection_with_config(&without_timeouts).await.unwrap(),
        );
    }
    for _ in (0..load.call_count).take_while(|_| !STOPPED.load(Ordering::Relaxed)) {
        let (key, other_key) = (random.u64(..load.key_count), random.u64(..load.key_count));
        let call = Call { load, ledger: ledger.clone(), requested_at: now() };
        let result = match load.kind {
            Kind::Exclusive => update_account(key, call).await,
            Kind::Blocking => {
                tokio::task::spawn_blocking(move || update_account_blocking(key, &call))
                    .await
                    .unwrap()
            }
            Kind::Transfer => transfer_funds(key, other_key, call).await,
            Kind::Read => read_document(call).await,
            Kind::Write => write_document(call).await,
            Kind::Permit => use_permit(call).await,
            Kind::Fair => run_fair(call).await,
            Kind::Job => run_job(call).await,
            Kind::Bounded => run_bounded(call).await,
            Kind::LongLease => {
                let epoch = now() / LONG_LEASE_KEY_INTERVAL;
                run_with_long_lease(format!("{epoch}-{key}of{}", load.key_count), call).await
            }
            Kind::Once => {
                let age = if random.bool() { 0 } else { random.u64(..RECENT_ONCE_KEY_COUNT) };
                run_once((now() / ONCE_KEY_INTERVAL).saturating_sub(age), call).await
            }
            Kind::Periodic => run_periodic(call).await,
        };
        if let Err(error) = &result {
            history::append_event(&HISTORY, &Event::Failed(error.http_status()));
        }
        if !load.pause.is_zero() || result.is_err() {
            tokio::time::sleep(load.pause.max(ms(1))).await;
        }
    }
}

/// Runs `task`, and sets `POLL_STARTED_AT` before each poll.
async fn record_polls(task: impl Future<Output = ()>) {
    let mut task = Box::pin(task);
    poll_fn(|context| {
        POLL_STARTED_AT.set(now());
        task.as_mut().poll(context)
    })
    .await;
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    thread::spawn(|| {
        let _ = std::io::stdin().read(&mut [0]);
        STOPPED.store(true, Ordering::Relaxed);
    });
    let mut random = fastrand::Rng::with_seed(CONFIG.seed);
    let loads = CONFIG.loads.iter().flat_map(|load| std::iter::repeat_n(load, load.task_count));
    let tasks: tokio::task::JoinSet<()> =
        loads.map(|load| record_polls(make_calls(load, random.fork()))).collect();
    tasks.join_all().await;
    default_client().unwrap().shutdown(Duration::ZERO).await;
}
