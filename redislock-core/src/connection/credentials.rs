//! Runs a [`CredentialsProvider`] on a thread and runtime of its own, so that nothing it does
//! can delay a renewal: its future, its error's `Display`, its tasks and its destructor.

use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::time::timeout;

use super::refresh::{Completion, Reading, RefreshedValue};
use crate::config::{Credentials, CredentialsProvider};
use crate::time::Clock;

pub(super) struct CredentialsSource {
    /// `None` only during `drop`.
    provider: Option<CredentialsProvider>,
    call_timeout: Duration,
    latest: RefreshedValue<Credentials>,
    requests: Mutex<Option<UnboundedSender<Completion<Credentials>>>>,
}

impl CredentialsSource {
    pub fn new(provider: CredentialsProvider, call_timeout: Duration, clock: Clock) -> Self {
        let latest = RefreshedValue::new(clock);
        Self { provider: Some(provider), call_timeout, latest, requests: Mutex::default() }
    }

    /// Returns the last good credentials while the provider is slow or failing.
    pub async fn get_credentials(&self) -> Result<Reading<Credentials>, String> {
        let reading = self.latest.read(|completion| self.send_request(completion)).await;
        reading.map_err(|cause| format!("the credentials provider {cause}"))
    }

    fn send_request(&self, completion: Completion<Credentials>) {
        let mut requests = self.requests.lock();
        requests.take_if(|sender| sender.is_closed());
        let sender = requests.get_or_insert_with(|| {
            let (sender, receiver) = mpsc::unbounded_channel();
            if let Some(provider) = self.provider.clone() {
                let call_timeout = self.call_timeout;
                spawn_thread(move || serve_requests(&provider, call_timeout, receiver));
            }
            sender
        });
        // If the thread is gone, dropping `completion` reports it.
        let _ = sender.send(completion);
    }
}

impl Drop for CredentialsSource {
    fn drop(&mut self) {
        let provider = self.provider.take();
        spawn_thread(move || drop(provider));
    }
}

fn spawn_thread(body: impl FnOnce() + Send + 'static) {
    let _ = thread::Builder::new().name("redislock-credentials".into()).spawn(body);
}

fn serve_requests(
    provider: &CredentialsProvider,
    call_timeout: Duration,
    mut requests: UnboundedReceiver<Completion<Credentials>>,
) {
    let Ok(runtime) = tokio::runtime::Builder::new_current_thread().enable_all().build() else {
        return;
    };
    runtime.block_on(async {
        while let Some(completion) = requests.recv().await {
            let provider = provider.clone();
            // The task contains a panic.
            tokio::spawn(async move {
                completion.complete(match timeout(call_timeout, provider.fetch()).await {
                    Ok(result) => result.map_err(|error| format!("failed: {error}")),
                    Err(_) => Err(format!("did not return within {call_timeout:?}")),
                });
            });
        }
    });
}
