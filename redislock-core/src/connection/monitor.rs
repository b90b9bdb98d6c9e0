//! Probes a server periodically, and at once after a connection closes or an operation fails.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::pool::ConnectionPool;
use crate::time::ms;

/// With the subscription's `PING`, an idle client stays below one command a second.
const PROBE_INTERVAL: Duration = ms(1250);
/// A small part of the restart grace period, so that holders have time to restore their locks.
const MIN_PROBE_INTERVAL: Duration = ms(200);

pub(super) async fn monitor_server(pool: Arc<ConnectionPool>) {
    let status = &pool.status;
    status.first_contact.cancelled().await;
    let mut needs_retry = false;
    loop {
        sleep(MIN_PROBE_INTERVAL).await;
        if !needs_retry && !status.is_changing() {
            let _ =
                timeout(PROBE_INTERVAL - MIN_PROBE_INTERVAL, status.probe_request.notified()).await;
        }
        // An unanswered probe stays in flight, so that the next finds its connection stalled.
        let probed_pool = pool.clone();
        let probe = tokio::spawn(async move { probed_pool.probe_server().await });
        needs_retry = match timeout(status.environment.timeouts.retry, probe).await {
            Ok(Ok(result)) => result.is_err_and(|error| !error.is_final()),
            Ok(Err(_)) | Err(_) => true,
        };
    }
}
