//! redislock with the default configuration.

use axum::Router;
use axum::extract::{Request, State};
use axum::routing::post;
use futures_util::future::BoxFuture;
use redislock_core::axum::LockRequestLayer;
use redislock_core::{LockClient, LockError, redis_lock};
use redislock_tests::WAIT_TIMEOUT;
use tower::ServiceExt;

use super::{BlockingLock, Call, Lock};
use crate::rows::{PERMITS, Style};

type LockResult = Result<(), LockError>;

macro_rules! locked {
    ($($name:ident($($option:tt)*);)*) => {$(
        #[redis_lock("bench", client = client, $($option)*)]
        async fn $name(client: &LockClient, #[lock_param("key")] call: &Call<'_>) -> LockResult {
            call.run_body().await;
            Ok(())
        }
    )*};
}

locked! {
    single_attempt();
    waiting(blocked, timeout = WAIT_TIMEOUT);
    background(blocked, timeout = WAIT_TIMEOUT, release = "background");
    shared(blocked, timeout = WAIT_TIMEOUT, shared);
    permits(blocked, timeout = WAIT_TIMEOUT, permits = PERMITS);
    fair(blocked, timeout = WAIT_TIMEOUT, fair);
    at_least(hold_at_least = 100);
    replay(once = "1h");
    at_most(hold_at_most = "10m");
}

#[redis_lock("bench", client = client)]
async fn each(
    client: &LockClient,
    #[lock_param] key: &str,
    #[lock_param(each)] items: &[u64],
) -> LockResult {
    Ok(())
}

#[redis_lock("bench", client = client)]
#[lock_request("id")]
async fn handler(State(client): State<LockClient>) -> LockResult {
    Ok(())
}

pub struct Redislock {
    client: LockClient,
    app: Router,
    uses_once: bool,
}

impl Redislock {
    pub fn new(url: &str, uses_once: bool) -> Self {
        let client = redislock_tests::client(url);
        let routes = Router::new().route("/", post(handler)).layer(LockRequestLayer::new());
        Self { app: routes.with_state(client.clone()), client, uses_once }
    }

    async fn post(&self, key: &str) -> LockResult {
        let request = Request::post(format!("/?id={key}")).body(String::new());
        let response = self.app.clone().oneshot(request.unwrap()).await.unwrap();
        assert_eq!(response.status(), 200);
        Ok(())
    }
}

/// Each style is boxed alone, so that none pays for the size of another's future.
macro_rules! box_call {
    ($locking:expr) => {
        Box::pin(async move {
            match $locking.await {
                Err(LockError::Busy { .. }) => false,
                result => result.map(|()| true).unwrap(),
            }
        })
    };
}

impl Lock for Redislock {
    fn run_call<'a>(&'a self, call: &'a Call<'a>) -> BoxFuture<'a, bool> {
        let client = &self.client;
        match call.row.style {
            _ if !call.waits => box_call!(single_attempt(client, call)),
            Style::Shared if call.reads => box_call!(shared(client, call)),
            Style::Replay if self.uses_once => box_call!(replay(client, call)),
            Style::Attribute | Style::Replay | Style::Shared | Style::Synchronous => {
                box_call!(waiting(client, call))
            }
            Style::Background => box_call!(background(client, call)),
            Style::Permits => box_call!(permits(client, call)),
            Style::Fair => box_call!(fair(client, call)),
            Style::HoldAtLeast => box_call!(at_least(client, call)),
            Style::HoldAtMost => box_call!(at_most(client, call)),
            Style::Each(count) => box_call!(each(client, call.key, &Vec::from_iter(0..count))),
            Style::Guard => box_call!(client.lock(call.key).await.unwrap().unlock()),
            Style::Route => box_call!(self.post(call.key)),
        }
    }
}

impl BlockingLock for LockClient {
    fn run_call(&mut self, key: &str) {
        #[redis_lock("bench", client = client)]
        fn run_synchronously(client: &LockClient, #[lock_param] key: &str) -> LockResult {
            Ok(())
        }
        run_synchronously(self, key).unwrap();
    }
}
