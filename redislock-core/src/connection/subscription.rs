//! Keeps the client's channel subscribed on one server, and forwards its pushes.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use redis::aio::{PubSub, PubSubSink, PubSubStream};
use redis::{Pipeline, RedisError, Value};
use tokio::time::{sleep, timeout};

use super::dialer::Progress;
use super::multiplexed::get_empty_login;
use super::reconnect::limit_attempt;
use super::status::ServerStatus;
use crate::protocol::Waiting;
use crate::protocol::{BackendError, BackendErrorKind, Push};
use crate::time::ms;

const PING_INTERVAL: Duration = ms(2000);
/// An idle client sends `PING` only once in this many intervals.
const IDLE_PING_DIVISOR: u64 = 10;
const MIN_RETRY_DELAY: Duration = ms(25);
const MAX_RETRY_DELAY: Duration = ms(500);
const DENIED_RETRY_DELAY: Duration = Duration::from_secs(30);

pub(super) async fn maintain_subscription(status: Arc<ServerStatus>) {
    status.first_contact.cancelled().await;
    let mut delay = MIN_RETRY_DELAY;
    loop {
        let generation = status.get_generation();
        delay = match open_subscription(&status).await {
            Ok(Some(subscription)) => {
                status.set_subscribed(true);
                // Even the first subscription may have missed the push of a forced unlock.
                status.environment.notify_listener(|listener| listener.handle_reconnect());
                let (sink, messages) = subscription.split();
                tokio::select! {
                    biased;
                    () = generation.cancelled() => {}
                    () = forward_pushes(&status, messages) => {}
                    () = ping_until_failure(&status, sink) => {}
                }
                status.set_subscribed(false);
                status.probe_request.notify_one();
                MIN_RETRY_DELAY
            }
            Ok(None) => DENIED_RETRY_DELAY,
            Err(_) => (delay * 2).min(MAX_RETRY_DELAY),
        };
        sleep(delay).await;
    }
}

/// Returns `None` if the server refuses `SUBSCRIBE`.
pub(super) async fn open_subscription(
    status: &ServerStatus,
) -> Result<Option<PubSub>, BackendError> {
    let (ServerStatus { environment, label, address, .. }, progress) =
        (status, Progress::default());
    let attempt = async {
        let endpoint = environment.dialer.prepare_endpoint(address, &progress).await?;
        let (stream, _) = endpoint.open_stream(&Pipeline::new(), &progress).await?;
        let unreachable = |error| BackendError::new(BackendErrorKind::Unreachable, label, error);
        let mut subscription =
            PubSub::new(&get_empty_login(), stream).await.map_err(unreachable)?;
        match subscription.subscribe(environment.identity.get_channel_name()).await {
            Ok(()) => Ok(Some(subscription)),
            Err(error) if is_refusal(label, &error) => Ok(None),
            Err(error) => Err(unreachable(error)),
        }
    };
    limit_attempt(label.clone(), environment.timeouts.command, progress.clone(), attempt).await
}

fn is_refusal(label: &str, error: &RedisError) -> bool {
    let errors = error.clone().into_server_errors().unwrap_or_default();
    errors.iter().any(|(_, error)| BackendError::from_server_error(label, error).is_final())
}

async fn forward_pushes(status: &ServerStatus, mut messages: PubSubStream) {
    while let Some(message) = messages.next().await {
        let push = match str::from_utf8(message.get_payload_bytes()).ok().and_then(Push::parse) {
            // Since the waiter asked for a handoff, a replica may have attached, for example.
            Some(Push::Granted { id, .. })
                if status.get_call_policy().waiting != Waiting::Handoff =>
            {
                Push::Reserved { id }
            }
            Some(push) => push,
            None => continue,
        };
        status.environment.notify_listener(|listener| listener.handle_push(push));
    }
}

async fn ping_until_failure(status: &ServerStatus, mut sink: PubSubSink) {
    for interval_count in 1_u64.. {
        sleep(PING_INTERVAL).await;
        if !status.is_active() && !interval_count.is_multiple_of(IDLE_PING_DIVISOR) {
            continue;
        }
        match timeout(status.environment.timeouts.command, sink.ping::<Value>()).await {
            Ok(Ok(_)) => {}
            // An ACL may deny PING, which still shows that the connection works.
            Ok(Err(error)) if error.code().is_some() => {}
            Ok(Err(_)) | Err(_) => return,
        }
    }
}
