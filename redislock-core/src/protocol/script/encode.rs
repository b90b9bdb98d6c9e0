//! Builds the command for one call of the script.

use core::fmt::NumBuffer;

use redis::Cmd;

use super::companion::get_companion_key;
use super::source::*;
use crate::config::Interop;
use crate::protocol::rules::{Notification, find_unsupported_option};
use crate::protocol::{Action, ClientIdentity, Mode, OnceResult, Operation, Waiting};
use crate::time::to_millis;

/// What a call needs beyond its operations.
pub(crate) struct Context<'a> {
    pub identity: &'a ClientIdentity,
    /// The fencing counter, then the quorum mark, as far as they apply.
    pub internal_keys: &'a [String],
    pub waiting: Waiting,
    /// The server time in microseconds after which an operation with a deadline does nothing.
    pub deadline: u64,
    /// The server time in microseconds before which acquires fail and no waiter is admitted.
    pub grace_until: u64,
    /// Stores only field TTLs, which no `volatile-*` policy evicts. Ignored with `interop`.
    pub field_ttl: bool,
    pub interop: Option<Interop>,
    /// Sends the script's source, for a server that has not cached it.
    pub includes_source: bool,
}

/// In the order of sending: releases precede the acquires that they unblock.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Verb {
    Renew,
    Restore,
    #[default]
    Inspect,
    Evict,
    Forget,
    Release,
    Acquire,
    AcquireReserving,
}

/// What operations must have in common to share a call. A field that the verb ignores is zero.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
#[expect(clippy::struct_excessive_bools, reason = "independent flags of the call")]
pub(super) struct BatchKind {
    verb: Verb,
    ttl_ms: u64,
    renewal_lease_ms: u64,
    hold_at_least_ms: u64,
    hold_at_most_ms: u64,
    period_ms: u64,
    queues: bool,
    is_used: bool,
    is_open_ended: bool,
    /// Whether `interop` supports the acquire's mode.
    is_unfair_exclusive: bool,
    has_once: bool,
    has_token: bool,
    proposed_token: u64,
}

impl BatchKind {
    pub fn from_operation(operation: &Operation) -> Self {
        let options = &operation.lock_options;
        let has_once = operation.get_once().is_some();
        let minimum_hold = Self {
            hold_at_least_ms: options.hold_at_least_ms,
            period_ms: options.period_ms,
            has_once,
            ..Self::default()
        };
        let lease = Self {
            ttl_ms: options.get_stored_lease_ms(),
            renewal_lease_ms: if options.watchdog { options.lease_ms } else { 0 },
            hold_at_most_ms: options.hold_at_most_ms,
            is_open_ended: options.is_open_ended(),
            ..minimum_hold
        };
        match operation.action {
            Action::Acquire { queue, reserve_tokens, proposed_token, .. } => Self {
                proposed_token,
                verb: if reserve_tokens { Verb::AcquireReserving } else { Verb::Acquire },
                queues: queue,
                is_unfair_exclusive: options.mode == Mode::EXCLUSIVE && !options.fair,
                ..lease
            },
            Action::Renew { token, .. } => {
                Self { verb: Verb::Renew, has_token: token > 0, ..lease }
            }
            Action::Restore(_) => Self { verb: Verb::Restore, has_token: true, ..lease },
            Action::Release { used: true, .. } => {
                Self { verb: Verb::Release, is_used: true, ..minimum_hold }
            }
            Action::Release { .. } => Self { verb: Verb::Release, has_once, ..Self::default() },
            Action::Inspect => Self::default(),
            Action::Evict { .. } => Self { verb: Verb::Evict, has_token: true, ..Self::default() },
            Action::Forget => Self { verb: Verb::Forget, ..Self::default() },
        }
    }

    fn get_verb(&self) -> &'static str {
        match self.verb {
            Verb::Renew => RENEW,
            Verb::Restore => RESTORE,
            Verb::Inspect => INSPECT,
            Verb::Evict => EVICT,
            Verb::Forget => FORGET,
            Verb::Release => RELEASE,
            Verb::Acquire => ACQUIRE,
            Verb::AcquireReserving => ACQUIRE_RESERVING,
        }
    }

    fn select_route(&self, context: &Context<'_>) -> &'static str {
        let has_fast_path = match self.verb {
            Verb::Acquire | Verb::AcquireReserving => self.period_ms == 0,
            Verb::Renew => self.is_open_ended,
            Verb::Release => self.period_ms == 0 && self.hold_at_least_ms == 0,
            Verb::Restore | Verb::Inspect | Verb::Evict | Verb::Forget => false,
        };
        match () {
            () if self.has_once || self.has_token => ROUTE_DETAILED,
            () if !has_fast_path || context.interop.is_some() => ROUTE_GENERAL,
            () if context.field_ttl => ROUTE_FIELD_TTL,
            () => ROUTE_KEY_TTL,
        }
    }

    fn has_companion(&self, context: &Context<'_>) -> bool {
        let uses_yield_marker = !matches!(self.verb, Verb::Renew | Verb::Restore | Verb::Inspect);
        self.has_once
            || self.verb == Verb::Forget
            || (context.interop.is_some() && uses_yield_marker)
    }

    fn write_options(&self, context: &Context<'_>, text: &mut String) {
        let flags = [
            (context.uses_field_ttl(), FLAG_FIELD_TTL),
            (self.has_companion(context), FLAG_COMPANION),
            (self.has_once, FLAG_ONCE),
            (self.queues, FLAG_QUEUE),
            (self.is_used, FLAG_USED),
        ];
        text.extend(flags.into_iter().filter_map(|(is_set, flag)| is_set.then_some(flag)));
        let notification =
            match Notification::select(context.waiting, self.is_open_ended, self.has_once) {
                Notification::Grant => WAITS_FOR_GRANT,
                Notification::Reservation => WAITS_FOR_RESERVATION,
                Notification::Once => WAITS_FOR_RECORD,
                Notification::Poll => WAITS_BY_POLLING,
                Notification::Intent => INTENT,
            };
        let interop = match context.interop {
            None => NO_INTEROP,
            Some(Interop::Setnx) => INTEROP_SETNX,
            Some(Interop::Redisson) => INTEROP_REDISSON,
        };
        text.extend([" ", notification, " ", interop, " "]);
        push_numbers(
            text,
            [self.renewal_lease_ms, self.hold_at_least_ms, self.hold_at_most_ms, self.period_ms],
        );
        text.push_str(&context.identity.prefix);
    }
}

impl Context<'_> {
    /// Other libraries read the key's TTL.
    fn uses_field_ttl(&self) -> bool {
        self.field_ttl && self.interop.is_none()
    }
}

/// `operations` is one item of [`calls`](super::calls).
pub(crate) fn encode(operations: &[Operation], context: &Context<'_>) -> Cmd {
    let first = operations.first();
    let rejection =
        first.and_then(|first| find_unsupported_option(first, context.waiting, context.interop));
    let kind =
        first.filter(|_| rejection.is_none()).map(BatchKind::from_operation).unwrap_or_default();
    let (route, has_companion) = (kind.select_route(context), kind.has_companion(context));

    let count = operations.len();
    let mut command = Cmd::with_capacity(12 + 2 * count, 200 + 160 * count);
    if context.includes_source {
        command.arg("EVAL").arg(get_source());
    } else {
        command.arg("EVALSHA").arg(get_source_hash());
    }
    command.arg(count * (1 + usize::from(has_companion)) + context.internal_keys.len());
    for operation in operations {
        command.arg(&*operation.key);
    }
    for operation in operations.iter().filter(|_| has_companion) {
        command.arg(get_companion_key(&operation.key));
    }
    command.arg(context.internal_keys);

    let mut text = String::with_capacity(160);
    kind.write_options(context, &mut text);
    command.arg(rejection.map_or(kind.get_verb(), |_| REJECT)).arg(kind.ttl_ms);
    command.arg(context.deadline).arg(context.grace_until).arg(route);
    command.arg(kind.proposed_token).arg(&text);
    for operation in operations {
        text.clear();
        write_item(operation, context, &mut text);
        command.arg(rejection.unwrap_or(&text));
    }
    for operation in operations.iter().filter(|_| route == ROUTE_DETAILED) {
        text.clear();
        write_details(operation, &mut text);
        command.arg(&text);
    }
    command
}

/// An item starts like the `mode` field of a key whose only holder is this acquisition.
fn write_item(operation: &Operation, context: &Context<'_>, text: &mut String) {
    let tag = if context.uses_field_ttl() { FIELD_TTL_TAG } else { KEY_TTL_TAG };
    text.extend([tag, " ", &context.identity.name, "/"]);
    push_numbers(text, [operation.id]);
    let caller_count = match operation.action {
        Action::Acquire { waiter_count, .. } => waiter_count,
        Action::Restore(_) => 1,
        _ => return,
    };
    let options = &operation.lock_options;
    let (permits, attempt) = (options.mode.get_permits().into(), operation.attempt.into());
    push_numbers(text, [permits, options.get_stored_lease_ms(), attempt, caller_count.into()]);
    text.push_str(operation.get_label());
}

/// Writes `<token> <age> <once TTL> <reruns> <fingerprint> <result>`, where text may be empty.
fn write_details(operation: &Operation, text: &mut String) {
    let token = match operation.action {
        Action::Evict { token } => token,
        _ => Some(operation.get_raised_token()).filter(|token| *token > 0),
    };
    match token {
        Some(token) => push_numbers(text, [token]),
        None => text.push(' '),
    }
    let age_ms = match operation.action {
        Action::Restore(grant) => to_millis(operation.sent_at - grant.granted_at),
        _ => 0,
    };
    let Some(once) = operation.get_once() else {
        push_numbers(text, [age_ms, 0, 0]);
        return text.push(' ');
    };
    push_numbers(text, [age_ms, once.ttl_ms, once.reruns_unfinished.into()]);
    text.extend([&once.fingerprint, " "]);
    match &once.result {
        _ if !operation.is_release() => {}
        OnceResult::Unfinished => text.push_str(RECORD_UNFINISHED),
        OnceResult::Failed => text.push_str(RECORD_FAILED),
        OnceResult::Value(json) => text.extend([RECORD_VALUE, json]),
        OnceResult::Unstorable(reason) => text.extend([RECORD_UNSTORABLE, reason]),
    }
}

/// Appends each number followed by a space.
fn push_numbers<const N: usize>(text: &mut String, numbers: [u64; N]) {
    for number in numbers {
        text.push_str(number.format_into(&mut NumBuffer::new()));
        text.push(' ');
    }
}
