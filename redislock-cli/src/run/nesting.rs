//! Detects a wait for a lock that an enclosing `redislock run` holds until this process exits.

use redislock_core::{Holder, HolderKind, LockClient, LockInfo};

use super::process_tree::find_enclosing_runs;
use crate::arguments::RunArguments;
use crate::error::Error;

/// Returns [`Error::Deadlock`] if one of the locks cannot be granted before this process exits.
pub async fn check_deadlock(client: &LockClient, arguments: &RunArguments) -> Result<(), Error> {
    let enclosing_pids = find_enclosing_runs();
    if enclosing_pids.is_empty() {
        return Ok(());
    }
    let system = rustix::system::uname();
    let host = system.nodename().to_string_lossy();
    for name in &arguments.names {
        // The acquire reports an error, or retries it.
        let Ok(lock) = client.inspect(name).await else { break };
        let Some(lock) = lock else { continue };
        let is_enclosing =
            |holder: &&Holder| holder.host == host && enclosing_pids.contains(&holder.pid);
        let holders: Vec<_> = lock.holders.iter().filter(is_enclosing).collect();
        if let Some(holder) = holders.first()
            && !can_share_lock(arguments, &lock, &holders)
        {
            return Err(Error::Deadlock { name: name.clone(), pid: holder.pid });
        }
    }
    Ok(())
}

/// Whether `lock` can be granted as `arguments` request while `holders` keep holding it.
fn can_share_lock(arguments: &RunArguments, lock: &LockInfo, holders: &[&Holder]) -> bool {
    let all_have_kind = |kind| holders.iter().all(|holder| holder.kind == kind);
    match arguments.permits {
        Some(permits) => all_have_kind(HolderKind::Permit) && holders.len() < permits as usize,
        // A queued writer blocks new readers, and waits for `holders` itself.
        None => arguments.shared && all_have_kind(HolderKind::Shared) && lock.waiters == 0,
    }
}
