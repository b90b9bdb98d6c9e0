//! One operation on one key of a [`MemoryStore`](super::MemoryStore). The functions mirror those
//! of the same names in `protocol/lua`, and a differential test compares the two.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::lock::{Entry, EntryId, EntryState, Lock};
use crate::protocol::rules::{
    BACKLOG_POLL_INTERVAL_MS, CLOCK_STEP_US, INTENT_TTL_MS, INTERVALS_PER_ENTRY,
    MAX_ADMISSION_STEPS, MAX_COUNTER_LEAD_US, MAX_ENTRIES, MAX_POLL_INTERVAL_MS, Notification,
    POLL_INTERVAL_MS, POLL_MARGIN_MS, POSITIONS_PER_INTERVAL, PUSH_WINDOW_DIVISOR, PUSH_WINDOW_MS,
    RESERVATION_MS, UNSUBSCRIBED_POLL_INTERVAL_MS, describe_entry_limit,
};
use crate::protocol::{
    Action, BackendError, BackendErrorKind, Grant, GrantRecord, MAX_LOCAL_HANDOFFS, Mode,
    OnceRecord, OnceResult, Operation, Outcome, Push, Waiting,
};
use crate::time::{ms, to_millis};

/// The address in error messages.
pub(super) const ADDRESS: &str = "memory://";

/// The sender of an operation.
#[derive(Clone, Debug)]
pub(crate) struct StoreClient {
    /// `host:pid:random`, unique among the store's clients.
    pub name: Arc<str>,
    pub waiting: Waiting,
    /// An operation with a deadline fails if it is applied later than this after its `sent_at`.
    pub command_timeout: Duration,
}

/// The state that all keys of a store share.
#[derive(Default)]
pub(super) struct SharedState {
    pub counter: u64,
    pub pushes: Vec<(Arc<str>, Push)>,
    pub unsubscribed: BTreeSet<Arc<str>>,
}

/// A `once` record.
pub(super) struct Record {
    owner: EntryId,
    fingerprint: String,
    /// `Unfinished` while the body runs.
    content: OnceRecord,
    pub expiry: u64,
}

pub(super) struct Transaction<'a> {
    lock: &'a mut Lock,
    record: &'a mut Option<Record>,
    shared: &'a mut SharedState,
    client: &'a StoreClient,
    operation: &'a Operation,
    id: EntryId,
    now_us: u64,
    now_ms: u64,
    last_token: Option<u64>,
    may_admit: bool,
    remaining_steps: u64,
    /// Whether the first waiter must poll, because the lock may become free by expiry.
    wakes_head: bool,
}

impl<'a> Transaction<'a> {
    pub fn new(
        lock: &'a mut Lock,
        record: &'a mut Option<Record>,
        shared: &'a mut SharedState,
        client: &'a StoreClient,
        operation: &'a Operation,
        now_us: u64,
    ) -> Self {
        Self {
            lock,
            record,
            shared,
            client,
            operation,
            id: (client.name.clone(), operation.id),
            now_us,
            now_ms: now_us / 1000,
            last_token: None,
            may_admit: true,
            remaining_steps: MAX_ADMISSION_STEPS,
            wakes_head: false,
        }
    }

    pub fn execute(mut self, may_admit: bool) -> Outcome {
        self.may_admit = may_admit;
        self.remove_expired_holders();
        let outcome = match self.operation.action {
            Action::Acquire { queue, reserve_tokens, .. } => self.acquire(queue, reserve_tokens),
            Action::Renew { token, .. } => self.renew(token),
            Action::Restore(grant) => self.restore(grant),
            Action::Release { used, .. } => self.release(used),
            Action::Evict { token } => self.evict(token),
            Action::Inspect | Action::Forget => Outcome::Absent,
        };
        self.advance_queue();
        outcome
    }

    fn acquire(&mut self, queue: bool, reserve_tokens: bool) -> Outcome {
        if let Some(record) = self.find_recorded_answer() {
            if let Some(entry) = self.get_live_entry(&self.id.clone()).filter(|it| !it.has_grant())
            {
                self.lock.remove(&entry.id);
                if record != OnceRecord::Mismatch {
                    self.dismiss_once_waiters();
                }
            }
            return Outcome::Recorded(record);
        }
        self.get_live_entry(&self.id.clone());
        let has_waiters = self.admit_waiters(true).is_some();
        let existing = self.lock.get(&self.id).cloned();
        match existing.as_ref().map(|entry| (entry.state, entry.expiry)) {
            Some((EntryState::Kept, expiry)) => {
                Outcome::Busy { retry_in: ms((expiry - self.now_ms).min(POLL_INTERVAL_MS)) }
            }
            Some((EntryState::Held | EntryState::Reserved, _)) => self.grant(reserve_tokens),
            None if self.client.waiting == Waiting::Unqueued => {
                let is_allowed = self.update_intent(queue, has_waiters);
                if is_allowed && self.lock.accepts(self.operation.lock_options.mode) {
                    return self.grant(reserve_tokens);
                }
                Outcome::Busy { retry_in: ms(UNSUBSCRIBED_POLL_INTERVAL_MS) }
            }
            None if !has_waiters && self.lock.accepts(self.operation.lock_options.mode) => {
                self.grant(reserve_tokens)
            }
            _ if queue => self.enqueue(existing),
            _ => {
                self.lock.remove(&self.id);
                Outcome::Busy { retry_in: ms(UNSUBSCRIBED_POLL_INTERVAL_MS) }
            }
        }
    }

    fn grant(&mut self, reserve_tokens: bool) -> Outcome {
        let (token, reserve_tokens) = match self.lock.get(&self.id) {
            Some(entry) if entry.state == EntryState::Held => (entry.token, false),
            _ => self.draw_token(reserve_tokens),
        };
        let expiry = self.operation.lock_options.get_initial_expiry(self.now_ms);
        self.lock.insert(Entry { token, ..self.create_entry(EntryState::Held, expiry) });
        self.start_record(expiry);
        Outcome::Granted(Grant { token, reserve_tokens })
    }

    fn enqueue(&mut self, existing: Option<Entry>) -> Outcome {
        let position = match existing.as_ref().map(|entry| entry.state) {
            Some(EntryState::Waiting { position, .. }) => position,
            _ if self.lock.len() as u64 >= MAX_ENTRIES => {
                let kind = BackendErrorKind::Refused;
                return Outcome::Failed(BackendError::new(kind, ADDRESS, describe_entry_limit()));
            }
            _ => self.lock.get_next_position(),
        };
        let notification = Notification::select(
            self.client.waiting,
            self.operation.lock_options.is_open_ended(),
            self.operation.get_once().is_some(),
        );
        let factor = 1 + self.lock.estimate_rank(position) / POSITIONS_PER_INTERVAL;
        let interval = (factor * POLL_INTERVAL_MS).min(MAX_POLL_INTERVAL_MS);
        let expiry = self.now_ms + INTERVALS_PER_ENTRY * interval + POLL_MARGIN_MS;
        let entry = self.create_entry(EntryState::Waiting { position, notification }, expiry);
        let is_current = existing.is_some_and(|existing| {
            (existing.state, existing.caller_count) == (entry.state, entry.caller_count)
                && existing.expiry >= self.now_ms + interval + POLL_MARGIN_MS
                && !self.accepts_pushed_grant(&existing)
        });
        if !is_current {
            self.lock.insert(entry);
        }
        let mut delay = match notification {
            _ if self.remaining_steps == 0 => BACKLOG_POLL_INTERVAL_MS,
            Notification::Poll => (factor * UNSUBSCRIBED_POLL_INTERVAL_MS).min(POLL_INTERVAL_MS),
            _ => interval,
        };
        if let Some(holder) = self.lock.iter_holders().next().filter(|_| factor == 1) {
            delay = delay.min(holder.expiry - self.now_ms);
        }
        Outcome::Busy { retry_in: ms(delay) }
    }

    /// Returns whether the intents on a quorum member allow this acquire.
    fn update_intent(&mut self, queue: bool, has_intents: bool) -> bool {
        if self.operation.lock_options.mode == Mode::Shared {
            return !has_intents;
        }
        let id = (self.client.name.clone(), 0);
        let existing = self.get_live_entry(&id);
        if !queue || (self.lock.iter_holders().next().is_none() && !has_intents) {
            self.lock.remove(&id);
            return true;
        }
        let position = self.lock.get_next_position();
        let new_state = EntryState::Waiting { position, notification: Notification::Intent };
        let state = existing.as_ref().map_or(new_state, |intent| intent.state);
        self.lock.insert(Entry { id, ..self.create_entry(state, self.now_ms + INTENT_TTL_MS) });
        existing.is_some() || !has_intents
    }

    fn renew(&mut self, raised_token: u64) -> Outcome {
        let Some(mut entry) = self.get_held_entry() else { return Outcome::Absent };
        if raised_token > 0 {
            entry.token = raised_token;
            self.raise_counter(raised_token + MAX_LOCAL_HANDOFFS);
            self.lock.remove(&(self.client.name.clone(), 0));
        }
        let expiry = self.extend_lease(entry);
        if self.owns_record() {
            self.start_record(expiry);
        }
        Outcome::Done
    }

    /// Stores `entry` with a renewed lease, and returns its expiry.
    fn extend_lease(&mut self, entry: Entry) -> u64 {
        let renewed = self.operation.lock_options.get_renewed_expiry(entry.since, self.now_ms);
        let expiry = entry.expiry.max(renewed);
        self.lock.insert(Entry { expiry, renewed_at: self.now_ms, ..entry });
        expiry
    }

    fn restore(&mut self, grant: GrantRecord) -> Outcome {
        self.raise_counter(grant.token + MAX_LOCAL_HANDOFFS);
        let entry = match self.get_live_entry(&self.id.clone()) {
            Some(entry) if entry.state == EntryState::Kept => return Outcome::Absent,
            Some(entry) if entry.state == EntryState::Held => entry,
            _ => {
                self.lock.remove(&self.id);
                let options = &self.operation.lock_options;
                let age_ms = to_millis(self.operation.sent_at - grant.granted_at);
                let since = self.now_ms.saturating_sub(age_ms);
                let renewed = options.get_renewed_expiry(since, self.now_ms);
                let expiry = options.get_initial_expiry(since).max(renewed);
                if expiry <= self.now_ms || !self.displace_holders(grant.token) {
                    return Outcome::Absent;
                }
                Entry { token: grant.token, since, ..self.create_entry(EntryState::Held, expiry) }
            }
        };
        let expiry = self.extend_lease(entry);
        if self.record.as_ref().is_none_or(|record| record.content == OnceRecord::Unfinished) {
            self.start_record(expiry);
        }
        Outcome::Done
    }

    /// Evicts holders with tokens below `token`, least recently renewed first, until the restored
    /// holder is compatible. Returns false, and evicts nobody, if that cannot succeed.
    fn displace_holders(&mut self, token: u64) -> bool {
        let mode = self.operation.lock_options.mode;
        if self.lock.accepts(mode) || self.client.waiting == Waiting::Unqueued {
            return self.lock.accepts(mode);
        }
        let (mut older, newer): (Vec<_>, Vec<_>) =
            self.lock.iter_holders().cloned().partition(|holder| holder.token < token);
        let mut survivors = Lock::default();
        newer.into_iter().for_each(|holder| survivors.insert(holder));
        if !survivors.accepts(mode) {
            return false;
        }
        older.sort_by_cached_key(|holder| (holder.renewed_at, holder.token, holder.format_id()));
        for holder in older {
            if !self.lock.accepts(mode) {
                self.evict_holder(&holder.id);
            }
        }
        true
    }

    fn release(&mut self, used: bool) -> Outcome {
        let entry = self.get_live_entry(&self.id.clone());
        self.finish_record(used, entry.as_ref().is_some_and(|it| it.state == EntryState::Held));
        let Some(entry) = entry else { return Outcome::Absent };
        let expiry = self.operation.lock_options.get_minimum_expiry(entry.since);
        if used && entry.has_grant() && expiry > self.now_ms {
            self.lock.insert(Entry { state: EntryState::Kept, expiry, ..entry });
            self.wakes_head = true;
        } else {
            self.lock.remove(&self.id);
        }
        Outcome::Done
    }

    fn evict(&mut self, token: Option<u64>) -> Outcome {
        let holders = self.lock.iter_holders();
        let matching = holders.filter(|holder| token.is_none_or(|token| token == holder.token));
        let ids: Vec<_> = matching.map(|holder| holder.id.clone()).collect();
        ids.iter().for_each(|id| self.evict_holder(id));
        if ids.is_empty() { Outcome::Absent } else { Outcome::Done }
    }

    fn evict_holder(&mut self, id: &EntryId) {
        self.lock.remove(id);
        self.shared.pushes.push((id.0.clone(), Push::Evicted { id: id.1 }));
    }

    fn owns_record(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.owner == self.id)
    }

    /// Returns the record that answers this acquire instead of a grant or a queue entry.
    fn find_recorded_answer(&self) -> Option<OnceRecord> {
        let (once, record) = (self.operation.get_once()?, self.record.as_ref()?);
        if record.fingerprint != once.fingerprint {
            return Some(OnceRecord::Mismatch);
        }
        let is_running =
            self.lock.get(&record.owner).is_some_and(|it| it.state == EntryState::Held);
        let may_acquire = record.content == OnceRecord::Unfinished
            && (is_running || once.reruns_unfinished || self.owns_record());
        (!may_acquire).then(|| record.content.clone())
    }

    /// Records that the body of a holder whose lease ends at `lease_expiry` has started.
    fn start_record(&mut self, lease_expiry: u64) {
        self.write_record(OnceRecord::Unfinished, lease_expiry);
    }

    fn finish_record(&mut self, used: bool, is_holder: bool) {
        let Some(once) = self.operation.get_once() else { return };
        if !(self.owns_record() || (is_holder && self.record.is_none())) {
            return;
        }
        let content = match &once.result {
            OnceResult::Unfinished if used => return,
            OnceResult::Value(json) if used => OnceRecord::Value(json.clone()),
            OnceResult::Unstorable(reason) if used => OnceRecord::Unstorable(reason.clone()),
            _ => return *self.record = None,
        };
        self.write_record(content, self.now_ms);
        self.dismiss_once_waiters();
    }

    /// The record expires the `once` duration after `start_ms`.
    fn write_record(&mut self, content: OnceRecord, start_ms: u64) {
        let Some(once) = self.operation.get_once() else { return };
        let (owner, fingerprint) = (self.id.clone(), once.fingerprint.clone());
        *self.record = Some(Record { owner, fingerprint, content, expiry: start_ms + once.ttl_ms });
    }

    fn dismiss_once_waiters(&mut self) {
        self.dismiss_waiters(|waiter| waiter.get_notification() == Some(Notification::Once));
    }

    /// Removes the waiters that match `predicate`, and tells them to repeat their acquires.
    fn dismiss_waiters(&mut self, predicate: impl Fn(&Entry) -> bool) {
        let waiters: Vec<_> =
            self.lock.iter_waiters().filter(|it| predicate(it)).cloned().collect();
        for waiter in waiters {
            self.lock.remove(&waiter.id);
            self.wake_waiter(&waiter);
        }
    }

    /// A client that let a reservation expire is unresponsive, so its older waiters go too.
    fn remove_expired_holders(&mut self) {
        let holders = self.lock.iter_holders();
        let expired: Vec<_> = holders.take_while(|it| it.expiry <= self.now_ms).cloned().collect();
        expired.iter().for_each(|holder| self.lock.remove(&holder.id));
        self.wakes_head = !expired.is_empty();
        let unclaimed: Vec<_> = expired.iter().filter(|it| !it.has_grant()).collect();
        if !unclaimed.is_empty() {
            self.dismiss_waiters(|waiter| {
                unclaimed.iter().any(|it| it.id.0 == waiter.id.0 && waiter.since <= it.since)
            });
        }
    }

    /// Admits waiters in order, and returns the first that remains. The result is `None` if the
    /// queue is empty, and may be so if the lock is full. With `claims_own`, the sender's own
    /// entry is reserved without a push.
    fn admit_waiters(&mut self, claims_own: bool) -> Option<Entry> {
        while self.wakes_head || !self.lock.is_full() {
            let head = self.lock.iter_waiters().next()?.clone();
            let is_stale = head.expiry <= self.now_ms || self.is_disconnected(&head);
            let is_admissible = self.may_admit
                && head.get_notification() != Some(Notification::Intent)
                && self.lock.accepts(head.mode);
            if self.remaining_steps == 0 || !(is_stale || is_admissible) {
                return Some(head);
            }
            self.remaining_steps -= 1;
            self.lock.remove(&head.id);
            if !is_stale {
                let suppresses_push = claims_own && head.id == self.id;
                self.promote_waiter(head, suppresses_push);
            }
        }
        None
    }

    fn promote_waiter(&mut self, waiter: Entry, suppresses_push: bool) {
        let ((client, id), attempt) = (waiter.id.clone(), waiter.attempt);
        let drawn =
            (!suppresses_push && self.accepts_pushed_grant(&waiter)).then(|| self.draw_token(true));
        let (state, token, ttl_ms, push) = match drawn {
            Some((token, true)) => {
                (EntryState::Held, token, waiter.lease_ms, Push::Granted { id, attempt, token })
            }
            _ => (EntryState::Reserved, 0, RESERVATION_MS, Push::Reserved { id }),
        };
        if !suppresses_push {
            self.shared.pushes.push((client, push));
        }
        let (since, expiry) = (self.now_ms, self.now_ms + ttl_ms);
        self.lock.insert(Entry { state, token, since, renewed_at: since, expiry, ..waiter });
    }

    /// Admits waiters after the operation, and wakes those whose polls must continue the queue.
    fn advance_queue(&mut self) {
        let Some(head) = self.admit_waiters(false) else { return };
        if self.wakes_head || self.remaining_steps == 0 {
            self.wake_waiter(&head);
        }
        let tail = self.lock.iter_waiters().next_back().cloned();
        if let Some(tail) = tail.filter(|tail| self.remaining_steps == 0 && tail.id != head.id) {
            self.wake_waiter(&tail);
        }
    }

    fn wake_waiter(&mut self, waiter: &Entry) {
        if waiter.expiry > self.now_ms && self.expects_push(waiter) {
            self.shared.pushes.push((waiter.id.0.clone(), Push::Reserved { id: waiter.id.1 }));
        }
    }

    /// Whether `waiter` relies on pushes and gets no reply from this operation.
    fn expects_push(&self, waiter: &Entry) -> bool {
        waiter.get_notification().is_some_and(Notification::needs_subscription)
            && !(self.operation.is_acquire() && waiter.id == self.id)
    }

    fn is_disconnected(&self, waiter: &Entry) -> bool {
        self.expects_push(waiter) && self.shared.unsubscribed.contains(&waiter.id.0)
    }

    /// The client counts a pushed lease from its recorded acquire, so that must be recent.
    fn accepts_pushed_grant(&self, waiter: &Entry) -> bool {
        waiter.get_notification() == Some(Notification::Grant)
            && self.now_ms
                <= waiter.since + PUSH_WINDOW_MS.min(waiter.lease_ms / PUSH_WINDOW_DIVISOR)
    }

    /// Returns a new token, and whether the tokens for local handoffs are reserved after it.
    fn draw_token(&mut self, reserve_tokens: bool) -> (u64, bool) {
        let token = (self.last_token.unwrap_or(self.shared.counter) + 1).max(self.now_us);
        let is_reserved = reserve_tokens
            && !(MAX_COUNTER_LEAD_US..=CLOCK_STEP_US).contains(&(token - self.now_us));
        self.last_token = Some(token);
        self.raise_counter(token + if is_reserved { MAX_LOCAL_HANDOFFS } else { 0 });
        (token, is_reserved)
    }

    fn raise_counter(&mut self, value: u64) {
        self.shared.counter = self.shared.counter.max(value);
    }

    /// Returns the entry of `id`, after removing it if it has expired.
    fn get_live_entry(&mut self, id: &EntryId) -> Option<Entry> {
        if self.lock.get(id)?.expiry <= self.now_ms {
            self.lock.remove(id);
        }
        self.lock.get(id).cloned()
    }

    fn get_held_entry(&self) -> Option<Entry> {
        self.lock.get(&self.id).filter(|entry| entry.state == EntryState::Held).cloned()
    }

    fn create_entry(&self, state: EntryState, expiry: u64) -> Entry {
        let Operation { lock_options, attempt, action, .. } = *self.operation;
        Entry {
            id: self.id.clone(),
            state,
            mode: lock_options.mode,
            lease_ms: lock_options.get_stored_lease_ms(),
            attempt,
            caller_count: if let Action::Acquire { waiter_count, .. } = action {
                waiter_count
            } else {
                1
            },
            label: self.operation.get_label().to_owned(),
            token: 0,
            since: self.now_ms,
            renewed_at: self.now_ms,
            expiry,
        }
    }
}
