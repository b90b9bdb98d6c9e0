//! Operator calls: inspecting locks, forced unlocks, and deleting `once` records.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use wildmatch::WildMatch;

use crate::backend::{Backend, retry_transient};
use crate::key::RESERVED_MARKER;
use crate::protocol::script::MAX_BATCH;
use crate::protocol::{Action, BackendError, Operation, Outcome};
use crate::{Holder, Key, LockClient, LockError, LockInfo};

/// A holder can need several evictions: its token changes when it claims a reservation, and may
/// differ between the servers of a quorum.
const MAX_EVICTION_ROUNDS: usize = 4;

impl LockClient {
    /// Returns the holders and waiters of a lock; `None` if it is free.
    ///
    /// # Errors
    /// [`LockError::InvalidKey`], or [`LockError::Unavailable`] if Redis does not answer.
    ///
    /// # Cancel safety
    /// It only reads, so dropping the future has no effect on the lock.
    pub async fn inspect(&self, key: impl Into<Key>) -> Result<Option<LockInfo>, LockError> {
        let key = key.into().resolve(&self.config().prefix, "the key")?;
        let operator = self.create_operator();
        self.get_driver()
            .run_backend_call(async move { Ok(operator.inspect_key(&key).await?) })
            .await
    }

    /// Lists the locks whose key, after the prefix, matches `pattern`, sorted. In the pattern `*`
    /// is any text and `?` any character. It scans in steps, so Redis stays responsive.
    ///
    /// # Errors
    /// [`LockError::Unavailable`] if Redis does not answer or refuses `SCAN`.
    ///
    /// # Cancel safety
    /// It only reads, so dropping the future has no effect on any lock.
    pub async fn list(&self, pattern: &str) -> Result<Vec<LockInfo>, LockError> {
        let (operator, prefix) = (self.create_operator(), self.config().prefix.clone());
        let (glob, pattern) = (build_scan_glob(&prefix, pattern), WildMatch::new(pattern));
        self.get_driver()
            .run_backend_call(async move {
                let is_listed = |key: &Arc<str>| {
                    !key.contains(RESERVED_MARKER)
                        && key.strip_prefix(&prefix).is_some_and(|name| pattern.matches(name))
                };
                let keys = operator.get_backend().scan_keys(&glob).await?;
                let keys: Vec<_> = keys.into_iter().filter(is_listed).collect();
                let mut locks = Vec::new();
                for batch in keys.chunks(MAX_BATCH) {
                    locks.extend(operator.inspect_keys(batch).await?);
                }
                Ok(locks)
            })
            .await
    }

    /// Evicts all holders of a lock, notifies them, and admits the next waiter. Returns whether it
    /// evicted any. A holder that is disconnected or cannot be cancelled keeps running.
    ///
    /// # Errors
    /// [`LockError::InvalidKey`]; [`LockError::Unavailable`] if Redis does not answer; or
    /// [`LockError::Config`] if the key's value is not a lock. A lock is this library's,
    /// Redisson's, or a string with a TTL.
    ///
    /// # Cancel safety
    /// If the future is dropped, the eviction may still happen. It evicts only the holders that it
    /// finds when it starts, so a delayed or cancelled call cannot evict their successor.
    pub async fn force_unlock(&self, key: impl Into<Key>) -> Result<bool, LockError> {
        Ok(self.evict_holders(key, None).await?.is_some())
    }

    /// Like [`force_unlock`](Self::force_unlock), but with a `token` it evicts only the holder for
    /// which [`inspect`](Self::inspect) shows that token. Returns the lock as it was, with only
    /// the evicted holders; `None` if it evicted nobody.
    ///
    /// # Errors
    /// Those of [`force_unlock`](Self::force_unlock).
    ///
    /// # Cancel safety
    /// The same as [`force_unlock`](Self::force_unlock).
    pub async fn evict_holders(
        &self,
        key: impl Into<Key>,
        token: Option<u64>,
    ) -> Result<Option<LockInfo>, LockError> {
        let key = key.into().resolve(&self.config().prefix, "the key")?;
        let operator = self.create_operator();
        self.get_driver()
            .run_backend_call(async move { Ok(operator.evict_holders(&key, token).await?) })
            .await
    }

    /// Deletes the `once` record of `key`, so that the next call runs its body. Returns whether
    /// there was one. It does not affect the lock.
    ///
    /// # Errors
    /// [`LockError::InvalidKey`], or [`LockError::Unavailable`] if Redis does not answer. The
    /// record may have been deleted then.
    ///
    /// # Cancel safety
    /// If the future is dropped, the record may still be deleted.
    pub async fn forget(&self, key: impl Into<Key>) -> Result<bool, LockError> {
        let key = key.into().resolve(&self.config().prefix, "the key")?;
        let operator = self.create_operator();
        self.get_driver()
            .run_backend_call(async move {
                // A repeated deletion could hit a newer record, so a read finds a working connection.
                operator.inspect_key(&key).await?;
                Ok(operator.execute_actions(&key, [Action::Forget]).await?.contains(&true))
            })
            .await
    }

    fn create_operator(&self) -> Operator {
        Operator { client: self.clone(), timeout: self.config().command_timeout }
    }
}

/// Sends operations that belong to no acquisition. Its methods run in `run_backend_call`.
struct Operator {
    client: LockClient,
    timeout: Duration,
}

impl Operator {
    fn get_backend(&self) -> &dyn Backend {
        self.client.get_driver().get_backend()
    }

    async fn inspect_key(&self, key: &Arc<str>) -> Result<Option<LockInfo>, BackendError> {
        Ok(self.inspect_keys(std::slice::from_ref(key)).await?.pop())
    }

    /// Omits the keys that are free.
    async fn inspect_keys(&self, keys: &[Arc<str>]) -> Result<Vec<LockInfo>, BackendError> {
        let operations: Vec<_> =
            keys.iter().map(|key| Operation::unowned(key.clone(), Action::Inspect)).collect();
        let extract_info = |outcome| match outcome {
            Outcome::Failed(error) => Some(Err(error)),
            Outcome::Found(info) => Some(Ok(*info)),
            _ => None,
        };
        retry_transient(self.timeout, || async {
            let outcomes = self.get_backend().execute(&operations).await;
            outcomes.into_iter().filter_map(extract_info).collect()
        })
        .await
    }

    /// Sends `actions` once, and returns for each whether it found its target.
    async fn execute_actions(
        &self,
        key: &Arc<str>,
        actions: impl IntoIterator<Item = Action>,
    ) -> Result<Vec<bool>, BackendError> {
        let operations: Vec<_> =
            actions.into_iter().map(|action| Operation::unowned(key.clone(), action)).collect();
        let outcomes = self.get_backend().execute(&operations).await;
        let check_outcome = |outcome| match outcome {
            Outcome::Failed(error) => Err(error),
            outcome => Ok(matches!(outcome, Outcome::Done)),
        };
        outcomes.into_iter().map(check_outcome).collect()
    }

    async fn evict_holders(
        &self,
        key: &Arc<str>,
        token: Option<u64>,
    ) -> Result<Option<LockInfo>, BackendError> {
        let Some(mut lock) = self.inspect_key(key).await? else { return Ok(None) };
        if lock.foreign {
            let action = Action::Evict { token: Some(token.unwrap_or(0)) };
            return Ok(self.execute_actions(key, [action]).await?.contains(&true).then_some(lock));
        }
        lock.holders.retain(|holder| token.is_none_or(|token| token == holder.token));
        let target_ids: HashSet<_> = lock.holders.iter().map(|it| it.id.clone()).collect();
        let (mut remaining, mut evicted_ids) = (lock.holders.clone(), HashSet::default());
        for _ in 0..MAX_EVICTION_ROUNDS {
            if remaining.is_empty() {
                break;
            }
            evicted_ids.extend(self.evict_by_token(key, remaining).await?);
            remaining = self.inspect_key(key).await?.map(|it| it.holders).unwrap_or_default();
            remaining.retain(|holder| target_ids.contains(&holder.id));
        }
        lock.holders.retain(|holder| evicted_ids.contains(&holder.id));
        Ok(Some(lock).filter(|lock| !lock.holders.is_empty()))
    }

    /// Returns the ids of those `holders` that it evicted. Holders may share a token.
    async fn evict_by_token(
        &self,
        key: &Arc<str>,
        holders: Vec<Holder>,
    ) -> Result<Vec<String>, BackendError> {
        let actions = holders.iter().map(|holder| Action::Evict { token: Some(holder.token) });
        let results = self.execute_actions(key, actions.collect::<Vec<_>>()).await?;
        let evicted = holders.iter().zip(results).filter(|(_, is_evicted)| *is_evicted);
        let tokens: HashSet<_> = evicted.map(|(holder, _)| holder.token).collect();
        Ok(holders.into_iter().filter(|it| tokens.contains(&it.token)).map(|it| it.id).collect())
    }
}

/// Builds a `SCAN` pattern that matches at least the keys of `pattern`. To Redis, `?` is one byte.
fn build_scan_glob(prefix: &str, pattern: &str) -> String {
    let escape = |text: &str, special: &str| -> String {
        text.chars()
            .flat_map(|c| special.contains(c).then_some('\\').into_iter().chain([c]))
            .collect()
    };
    escape(prefix, r"*?[]\") + &escape(pattern, r"[]\").replace('?', "*")
}
