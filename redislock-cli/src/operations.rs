//! `list`, `show`, `unlock`, `forget` and `check`.

use redislock_core::LockClient;
use serde_json::json;

use crate::arguments::Operation;
use crate::error::Error;
use crate::escaping::{find_escaped_names, list_matching_locks};
use crate::output::{
    NamedLock, print_error, print_eviction, print_json, print_line, print_lock_details,
    print_locks, print_report,
};

impl Operation {
    /// Returns the exit code.
    pub async fn execute(self, client: &LockClient, json: bool) -> Result<u8, Error> {
        let prefix = &client.config().prefix;
        match self {
            Self::List { pattern } => {
                let locks = list_matching_locks(client, &pattern).await?;
                let locks: Vec<_> = locks.iter().map(|lock| NamedLock::new(lock, prefix)).collect();
                if json { print_json(&locks) } else { print_locks(&locks) }?;
            }
            Self::Show { name } => {
                let lock = client.inspect(&name).await?;
                if json {
                    print_json(&lock.as_ref().map(|lock| NamedLock::new(lock, prefix)))?;
                } else if let Some(lock) = &lock {
                    print_lock_details(lock)?;
                }
                if lock.is_none() {
                    return Ok(report_not_found(client, &name, "is not held").await);
                }
            }
            Self::Unlock { name, token } => {
                let evicted = client.evict_holders(&name, token).await?;
                if json {
                    let holders = evicted.as_ref().map_or(&[][..], |lock| &lock.holders);
                    let unlocked = evicted.is_some();
                    print_json(&json!({ "name": name, "unlocked": unlocked, "evicted": holders }))?;
                } else if let Some(lock) = &evicted {
                    print_eviction(&name, lock)?;
                }
                if evicted.is_none() {
                    let problem = token.map_or("is not held".to_owned(), |token| {
                        format!("has no holder with token {token}")
                    });
                    return Ok(report_not_found(client, &name, &problem).await);
                }
            }
            Self::Forget { name } => {
                let forgotten = client.forget(&name).await?;
                if json {
                    print_json(&json!({ "name": name, "forgotten": forgotten }))?;
                } else if forgotten {
                    print_line(&format!("deleted the once record of {name:?}"))?;
                }
                if !forgotten {
                    // A record can be found only by deleting it, so no escaped name is looked up.
                    let problem = "has no once record; in each key part but the last, \
                                   write _ as %5F and % as %25";
                    return Ok(report_not_found(client, &name, problem).await);
                }
            }
            Self::Check => {
                let report = client.check().await?;
                if json { print_json(&report) } else { print_report(&report) }?;
            }
        }
        Ok(0)
    }
}

/// Prints `name` and `problem` with the names that the user may have meant. Returns the exit code.
async fn report_not_found(client: &LockClient, name: &str, problem: &str) -> u8 {
    let mut message = format!("{name:?} {problem}");
    let prefix = &client.config().prefix;
    let unprefixed = name.strip_prefix(prefix).unwrap_or(name);
    if unprefixed != name {
        message += &format!("; without the prefix, the name is {unprefixed:?}");
    }
    for escaped in find_escaped_names(client, unprefixed).await {
        message += &format!("; a lock exists under the escaped name {escaped:?}");
    }
    print_error(&message);
    1
}
