//! The invariants. A forced unlock exempts only the acquisitions that it evicted.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;

use super::clock::EPOCH_US;
use super::scenario::DEFAULT_LEASE_MS;
use super::world::{RESUME_JITTER, World};
use crate::lock_info::{Holder, HolderKind};
use crate::protocol::{Action, LockOptions, Mode, OnceRecord, OnceResult, Operation, Outcome};
use crate::state::{AcquireError, LockHandle, TaskId};
use crate::time::{MonotonicTime, ms, to_millis};

/// A waiter that is polled more often than this after its deadline does not end.
const MAX_OVERDUE_POLLS: u32 = 16;
/// A client stops retrying a release shortly before its lock expires.
const MAX_UNOWNED_TTL_MS: u64 = 10_000;

/// A client's index and an id in the store.
type HolderId = (usize, u64);

/// Its hash map is never iterated, since that order is random.
#[derive(Default)]
pub(super) struct Checker {
    keys: HashMap<Arc<str>, KeyHistory>,
    evicted: BTreeSet<HolderId>,
    /// Releases that the store has lost and the client has yet to repeat.
    undone_releases: Vec<HolderId>,
}

#[derive(Default)]
struct KeyHistory {
    runs: Vec<Run>,
    max_token: u64,
    max_exclusive_token: u64,
    /// The last exclusive holder, and the Unix millisecond until which it keeps the key locked.
    minimum_hold: Option<(HolderId, u64)>,
    /// The `once` bodies that started and have not returned `Err`.
    once_run_count: u32,
    once_values: Vec<Arc<str>>,
    has_replayed_value: bool,
}

/// A handle that is not yet released.
struct Run {
    id: HolderId,
    mode: Mode,
    handle: Arc<LockHandle>,
}

impl Checker {
    pub fn record_eviction(&mut self, client: usize, id: u64) {
        self.evicted.insert((client, id));
    }

    pub fn record_undone_release(&mut self, client: usize, id: u64) {
        self.undone_releases.push((client, id));
    }

    pub fn record_repeated_release(&mut self, client: usize, id: u64) {
        let index = self.undone_releases.iter().position(|undone| *undone == (client, id));
        self.undone_releases.swap_remove(index.expect("the release was undone"));
    }

    pub fn record_raised_token(&mut self, handle: &LockHandle, token: u64) {
        let history = self.get_history(&handle.key);
        history.max_token = history.max_token.max(token);
    }

    pub fn record_once_result(&mut self, handle: &LockHandle, result: &OnceResult) {
        let history = self.get_history(&handle.key);
        match result {
            OnceResult::Failed => history.once_run_count -= 1,
            OnceResult::Value(json) => history.once_values.push(json.clone()),
            OnceResult::Unfinished | OnceResult::Unstorable(_) => {}
        }
    }

    fn get_history(&mut self, key: &Arc<str>) -> &mut KeyHistory {
        self.keys.entry(key.clone()).or_default()
    }
}

impl World {
    pub fn check_start(&mut self, task: TaskId, handle: &Arc<LockHandle>, is_used: bool) {
        let call = &self.calls[task];
        let (id, options) = ((call.client, handle.get_redis_id()), call.options.lock_options);
        assert!(handle.is_held(self.get_local_time(id.0)), "a new handle has expired");
        self.check_exclusion(id, options.mode, &handle.key);
        let run = Run { id, mode: options.mode, handle: handle.clone() };
        self.checker.get_history(&handle.key).runs.push(run);
        if is_used {
            self.check_once_start(task, id);
        }
        if self.checker.evicted.contains(&id) {
            return;
        }
        let holder = self.check_stored_lock(id, handle);
        let stored_lease_ms = options.get_stored_lease_ms();
        assert!(
            holder.age + holder.remaining >= ms(stored_lease_ms),
            "a body starts without its whole lease of {stored_lease_ms} ms: {holder:?}"
        );
        let limit = ms(stored_lease_ms.min(options.lease_ms));
        let remaining = handle.get_deadline() - self.get_local_time(id.0);
        assert!(remaining > limit * 3 / 10, "a body starts with {remaining:?} of {limit:?}");
        self.check_token(options.mode, handle);
        let granted_ms = (EPOCH_US + self.now.0) / 1000 - to_millis(holder.age);
        let history = self.checker.keys.get_mut(&handle.key).expect("the run was added");
        if let Some((previous, until_ms)) = history.minimum_hold {
            assert!(
                granted_ms >= until_ms || self.checker.evicted.contains(&previous),
                "a grant at {granted_ms} is within `every` or `hold_at_least`, until {until_ms}"
            );
        }
        if is_used && options.mode == Mode::EXCLUSIVE {
            history.minimum_hold = Some((id, compute_minimum_hold(&options, granted_ms)));
        }
    }

    pub fn check_end(&mut self, task: TaskId, handle: &Arc<LockHandle>) {
        let call = &self.calls[task];
        let (id, options) = ((call.client, handle.get_redis_id()), call.options.lock_options);
        self.checker.get_history(&handle.key).runs.retain(|run| run.id != id);
        if self.checker.evicted.contains(&id) {
            return;
        }
        if handle.is_held(self.get_local_time(id.0)) {
            self.check_stored_lock(id, handle);
        } else {
            let faults = &self.scenario.faults;
            let outlasts_faults = faults.has_reliable_replies()
                || options.lease_ms == DEFAULT_LEASE_MS && faults.pause == 0;
            let is_renewed = options.watchdog && options.hold_at_most_ms == 0;
            assert!(!(is_renewed && outlasts_faults), "{task:?} lost its lock without a cause");
        }
    }

    pub fn check_rejection(&mut self, task: TaskId, error: &AcquireError) {
        let call = &self.calls[task];
        let (now, faults) = (self.get_local_time(call.client), &self.scenario.faults);
        let history = self.checker.get_history(&call.key);
        let has_once = call.options.details.as_ref().is_some_and(|it| it.once.is_some());
        let is_justified = match error {
            AcquireError::Busy => call.options.deadline <= now,
            AcquireError::Failed(error) if error.is_final() => faults.refuse > 0,
            AcquireError::Failed(_) | AcquireError::Timeout => {
                call.options.deadline <= now
                    && (!faults.has_reliable_replies() || faults.late_poll > 0)
            }
            AcquireError::ShuttingDown => {
                self.clients[call.client].is_shutting_down && !call.options.is_nested
            }
            AcquireError::Recorded(OnceRecord::Value(json)) => {
                history.has_replayed_value = true;
                has_once && history.once_values.contains(json)
            }
            AcquireError::Recorded(_) => has_once,
        };
        assert!(is_justified, "{task:?} is rejected with {error:?} without a cause");
    }

    /// Every wait ends within `Timeouts::reply` of its deadline, or of the end of a pause.
    pub fn check_wakeup_time(&self, task: TaskId) {
        let call = &self.calls[task];
        let client = &self.clients[call.client];
        let resumed_at = client.clock.to_local_time(client.paused_until);
        let limit = call.due_at.max(resumed_at) + self.scenario.timeouts.reply + RESUME_JITTER * 2;
        let now = self.get_local_time(call.client);
        assert!(now <= limit, "{task:?} is woken {:?} late", now - limit);
    }

    /// A waiter that is still pending after a wake-up has started another attempt.
    pub fn check_repeated_wait(&mut self, task: TaskId) {
        let now = self.get_local_time(self.calls[task].client);
        let call = &mut self.calls[task];
        call.due_at = call.due_at.max(now);
        call.overdue_poll_count += u32::from(call.options.deadline <= now);
        assert!(call.overdue_poll_count <= MAX_OVERDUE_POLLS, "{task:?} ignores its deadline");
    }

    pub fn check_final_state(&mut self) {
        assert_eq!(self.calls.keys().next(), None, "a call never ended");
        for (index, client) in self.clients.iter().enumerate().filter(|(_, it)| !it.is_crashed) {
            let machine = &client.machine;
            assert_eq!(machine.count_entries(), 0, "client {index} has entries left");
            assert_eq!(machine.count_unflushed_releases(), 0, "client {index} is not flushed");
        }
        for key in BTreeSet::from_iter(self.store.list_keys()) {
            self.inspect_holders(&key);
        }
    }

    /// Valid handles exclude each other, and so do the running bodies of one client.
    fn check_exclusion(&self, id: HolderId, mode: Mode, key: &str) {
        let Some(history) = self.checker.keys.get(key) else { return };
        let is_evicted = |id| self.checker.evicted.contains(&id);
        let valid_runs = history.runs.iter().filter(|run| {
            !is_evicted(id)
                && !is_evicted(run.id)
                && self.get_local_time(run.id.0) < run.handle.get_deadline()
        });
        assert!(can_admit(valid_runs, mode), "{key} has too many holders");
        let local_runs = history.runs.iter().filter(|run| run.id.0 == id.0);
        assert!(can_admit(local_runs, mode), "{key} has too many bodies in client {}", id.0);
    }

    fn check_token(&mut self, mode: Mode, handle: &LockHandle) {
        let history = self.checker.get_history(&handle.key);
        let is_exclusive = mode == Mode::EXCLUSIVE;
        let previous = if is_exclusive { history.max_token } else { history.max_exclusive_token };
        assert!(handle.token > previous, "token {} follows token {previous}", handle.token);
        history.max_token = history.max_token.max(handle.token);
        if is_exclusive {
            history.max_exclusive_token = handle.token;
        }
    }

    fn check_once_start(&mut self, task: TaskId, id: HolderId) {
        let call = &self.calls[task];
        let Some(once) = call.options.details.as_ref().and_then(|it| it.once.as_ref()) else {
            return;
        };
        let is_evicted = self.checker.evicted.contains(&id);
        let history = self.checker.get_history(&call.key);
        if once.reruns_unfinished {
            assert!(!history.has_replayed_value || is_evicted, "a known success runs again");
        } else {
            assert_eq!(history.once_run_count, 0, "a `once` body runs twice");
        }
        history.once_run_count += 1;
    }

    /// The store has the lock of a valid handle, and keeps it until the handle's deadline.
    fn check_stored_lock(&mut self, id: HolderId, handle: &LockHandle) -> Holder {
        let holders = self.inspect_holders(&handle.key);
        let is_match = |it: &Holder| parse_holder_id(it) == id && it.kind != HolderKind::Kept;
        let holder = holders.into_iter().find(is_match).expect("the store lacks a valid lock");
        let expires_at = MonotonicTime(self.now.0 / 1000 * 1000) + holder.remaining;
        let deadline = self.clients[id.0].clock.to_store_time(handle.get_deadline());
        assert!(deadline <= expires_at, "a handle is valid until {deadline:?}: {holder:?}");
        holder
    }

    /// Also checks that no lock is stranded: a live client knows each of its holders.
    fn inspect_holders(&mut self, key: &Arc<str>) -> Vec<Holder> {
        let inspect = Operation::unowned(key.clone(), Action::Inspect);
        let Outcome::Found(info) = self.store.apply(self.now, &self.clients[0].identity, &inspect)
        else {
            return Vec::new();
        };
        for holder in &info.holders {
            let id @ (index, redis_id) = parse_holder_id(holder);
            let client = &self.clients[index];
            assert!(
                client.machine.has_acquisition(redis_id)
                    || client.is_crashed
                    || holder.kind == HolderKind::Kept
                    || holder.remaining <= ms(MAX_UNOWNED_TTL_MS)
                    || self.checker.undone_releases.contains(&id),
                "{key} is stranded: {holder:?}"
            );
        }
        info.holders
    }
}

fn can_admit<'a>(runs: impl Iterator<Item = &'a Run> + Clone, mode: Mode) -> bool {
    let run_count = runs.clone().count();
    runs.into_iter().all(|run| match (run.mode, mode) {
        (Mode::Permits(held), Mode::Permits(requested)) => run_count < held.min(requested) as usize,
        modes => modes == (Mode::Shared, Mode::Shared),
    })
}

/// The Unix millisecond before which a used grant excludes the next. A grant in the last 5% of a
/// period counts for the following period.
fn compute_minimum_hold(options: &LockOptions, granted_ms: u64) -> u64 {
    let early_ms = options.period_ms / 20;
    match options.period_ms {
        0 => granted_ms + options.hold_at_least_ms,
        period_ms => (granted_ms + early_ms + 1).next_multiple_of(period_ms) - early_ms,
    }
}

fn parse_holder_id(holder: &Holder) -> HolderId {
    let redis_id = holder.id.rsplit_once('/').and_then(|(_, id)| id.parse().ok());
    (holder.pid as usize, redis_id.expect("a holder's id ends with a number"))
}
