//! Reads for operators, which the state machine does not retry.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::connection::Server;
use crate::protocol::{BackendError, BackendErrorKind};
use crate::time::ms;

const RETRY_DELAY: Duration = ms(20);

/// Repeats `read` after a transient error, for at most `timeout`.
pub(crate) async fn retry_transient<T, F>(
    timeout: Duration,
    read: impl Fn() -> F,
) -> Result<T, BackendError>
where
    F: Future<Output = Result<T, BackendError>>,
{
    let started_at = Instant::now();
    loop {
        match read().await {
            Err(error)
                if error.kind == BackendErrorKind::Transient && started_at.elapsed() < timeout =>
            {
                sleep(RETRY_DELAY).await;
            }
            result => return result,
        }
    }
}

/// Returns the keys that match `glob`. Fails if more than `spare_count` of `servers` fail.
pub(super) async fn scan_servers(
    servers: &[Arc<Server>],
    mut spare_count: usize,
    glob: &str,
) -> Result<BTreeSet<Arc<str>>, BackendError> {
    let mut keys = BTreeSet::new();
    for server in servers {
        if let Err(error) = scan_server(server, glob, &mut keys).await {
            spare_count = spare_count.checked_sub(1).ok_or(error)?;
        }
    }
    Ok(keys)
}

async fn scan_server(
    server: &Server,
    glob: &str,
    keys: &mut BTreeSet<Arc<str>>,
) -> Result<(), BackendError> {
    let (mut cursor, timeout) = (0, server.get_environment().timeouts.reply);
    loop {
        let mut command = redis::cmd("SCAN");
        command.arg(cursor).arg("MATCH").arg(glob).arg("COUNT").arg(1000);
        let (next_cursor, found): (u64, Vec<Vec<u8>>) =
            retry_transient(timeout, || server.query(command.clone())).await?;
        keys.extend(found.iter().filter_map(|key| str::from_utf8(key).ok().map(Arc::from)));
        cursor = next_cursor;
        if cursor == 0 {
            return Ok(());
        }
    }
}
