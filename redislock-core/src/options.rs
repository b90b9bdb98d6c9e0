//! The options of one call, and their validation.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use crate::client::LockClient;
use crate::config::validate_duration;
use crate::error::LockError;
use crate::key::KeySet;
use crate::protocol::{Details, LockOptions, Mode, OnceOptions, OnceResult};
use crate::time::to_millis;

const MAX_LABEL_BYTES: usize = 256;

/// What happens to a running async body when its lock is lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnLost {
    /// The body is dropped and never polled again, and the call returns [`LockError::Lost`].
    #[default]
    Cancel,
    /// The body continues. It can check [`current`](crate::current) before it commits.
    Finish,
}

/// Whether a call waits for its release.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Release {
    /// The call returns once Redis has released the key.
    #[default]
    Confirmed,
    /// The call returns immediately, which saves a round trip.
    Background,
}

/// What a `once` call does if an earlier body started and never returned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnUnfinished {
    /// It returns [`LockError::Unfinished`], since the earlier body may have had its effect.
    #[default]
    Refuse,
    /// It runs the body again. This suits a cache, or a body that is one transaction.
    Rerun,
}

#[derive(Debug, Default)]
pub(crate) struct CallOptions {
    pub blocked: bool,
    pub timeout: Option<Duration>,
    pub live_time: Option<Duration>,
    pub disables_watchdog: bool,
    pub fair: bool,
    pub shared: bool,
    pub permits: Option<u32>,
    pub error: Option<Cow<'static, str>>,
    pub on_lost: OnLost,
    pub release: Release,
    pub reentrant: Option<bool>,
    /// It is the inner of two attributes on one function.
    pub is_stacked: bool,
    /// It is a `singleton` standby, for which a timeout is normal.
    pub is_standby: bool,
    pub uncommon: Option<Box<UncommonOptions>>,
}

/// Boxed, so that the future of a usual call stays small.
#[derive(Debug, Default)]
pub(crate) struct UncommonOptions {
    pub hold_at_least: Duration,
    pub hold_at_most: Option<Duration>,
    pub every: Option<Duration>,
    pub label: Option<String>,
    pub once: Option<Duration>,
    /// The digest, or why the value has none.
    pub fingerprint: Option<Result<String, String>>,
    pub on_unfinished: OnUnfinished,
}

impl CallOptions {
    pub fn edit_uncommon(&mut self) -> &mut UncommonOptions {
        self.uncommon.get_or_insert_default()
    }

    pub fn get_timeout(&self, client: &LockClient) -> Duration {
        self.timeout.unwrap_or(if self.blocked { client.config().timeout } else { Duration::ZERO })
    }

    pub fn create_busy_error(&self, client: &LockClient, key: &str) -> LockError {
        let message = self.error.as_deref().unwrap_or(&client.config().default_error);
        LockError::Busy { key: key.to_owned(), message: message.to_owned() }
    }

    /// Validates the options, and converts them to the protocol's.
    pub fn resolve_options(
        &self,
        client: &LockClient,
        key_set: &KeySet,
    ) -> Result<(LockOptions, Option<Arc<Details>>), LockError> {
        let mode = match (self.shared, self.permits) {
            (true, None) => Mode::Shared,
            (false, None) => Mode::EXCLUSIVE,
            (false, Some(permits @ 1..)) => Mode::Permits(permits),
            (false, Some(0)) => return Err(self.create_busy_error(client, &key_set.keys[0])),
            (true, Some(_)) => return Err(LockError::config("use either shared or permits")),
        };
        if client.is_quorum() && (self.fair || matches!(mode, Mode::Permits(2..))) {
            return Err(LockError::config(if self.fair {
                "fair cannot be used on a quorum: its servers would disagree on the order"
            } else {
                "permits cannot be used on a quorum: each holder could count on another majority"
            }));
        }
        let lease = self.live_time.unwrap_or(client.config().live_time);
        validate_duration("live_time", lease)?;
        let mut options = LockOptions {
            mode,
            fair: self.fair,
            watchdog: !self.disables_watchdog,
            lease_ms: to_millis(lease),
            hold_at_least_ms: 0,
            hold_at_most_ms: 0,
            period_ms: 0,
        };
        let Some(uncommon) = &self.uncommon else { return Ok((options, None)) };
        uncommon.apply_hold_limits(&mut options)?;
        let once = uncommon.resolve_once(&options, key_set)?;
        if let Some(length) =
            uncommon.label.as_ref().map(String::len).filter(|it| *it > MAX_LABEL_BYTES)
        {
            return Err(LockError::config(format!(
                "label has {length} bytes; use at most {MAX_LABEL_BYTES}"
            )));
        }
        let details = Details { label: uncommon.label.clone(), once };
        Ok((options, (details != Details::default()).then(|| Arc::new(details))))
    }
}

impl UncommonOptions {
    fn apply_hold_limits(&self, options: &mut LockOptions) -> Result<(), LockError> {
        let at_least = self.hold_at_least;
        if !at_least.is_zero() {
            validate_duration("hold_at_least", at_least.max(options.get_lease()))?;
            // Redis rounds the time of the grant down to a millisecond.
            options.hold_at_least_ms = to_millis(at_least).saturating_add(1);
        }
        if let Some(at_most) = self.hold_at_most {
            validate_duration("hold_at_most", at_most)?;
            if at_most < at_least {
                return Err(LockError::config(format!(
                    "hold_at_least = {at_least:?} is longer than hold_at_most = {at_most:?}"
                )));
            }
            options.hold_at_most_ms = to_millis(at_most);
        }
        if let Some(period) = self.every {
            validate_duration("every", period)?;
            if options.mode != Mode::EXCLUSIVE {
                return Err(LockError::config(
                    "every needs an exclusive lock; remove shared or permits",
                ));
            }
            options.period_ms = to_millis(period);
        }
        Ok(())
    }

    fn resolve_once(
        &self,
        options: &LockOptions,
        key_set: &KeySet,
    ) -> Result<Option<OnceOptions>, LockError> {
        let Some(ttl) = self.once else { return Ok(None) };
        validate_duration("once", ttl)?;
        if options.mode != Mode::EXCLUSIVE || options.period_ms > 0 || key_set.keys.len() > 1 {
            return Err(LockError::config(
                "once needs an exclusive lock on one key; remove shared, permits, every or each",
            ));
        }
        if key_set.has_empty_part {
            return Err(LockError::bad_input(format!(
                "the key {:?} has an empty part, so with once all such calls would share one result",
                key_set.keys[0]
            )));
        }
        let fingerprint = self.fingerprint.clone().transpose().map_err(|cause| {
            LockError::bad_program(format!("the fingerprint cannot be serialized: {cause}"))
        })?;
        Ok(Some(OnceOptions {
            ttl_ms: to_millis(ttl),
            fingerprint: fingerprint.unwrap_or_default(),
            reruns_unfinished: self.on_unfinished == OnUnfinished::Rerun,
            result: OnceResult::Unfinished,
        }))
    }
}
