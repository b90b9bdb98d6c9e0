//! The lock covers the destructors of the arguments, and everything that other attributes add.

use std::sync::Mutex;

use async_recursion::async_recursion;
use async_trait::async_trait;
use futures_lite::future::yield_now;
use futures_util::future::BoxFuture;
use redislock_core::{default_client, redis_lock, testing};
use redislock_test_macros::then_commit;
use tracing::instrument;

use super::{KeyResult, get_current_key, run_async};

async fn get_key_after_yield() -> KeyResult {
    yield_now().await;
    Ok(get_current_key())
}

#[async_trait]
trait Boxed: Sync {
    async fn required(&self, id: u8) -> KeyResult;

    #[redis_lock("provided")]
    async fn provided(&self, #[lock_param("0")] (_id, _): (u8, u8)) -> KeyResult {
        get_key_after_yield().await
    }
}

#[async_trait]
impl Boxed for u8 {
    #[instrument(skip(self))]
    #[redis_lock("required", blocked)]
    async fn required(#[lock_param] &self, #[lock_param] mut id: u8) -> KeyResult {
        id += 1;
        Ok(format!("{} {id}", get_key_after_yield().await?))
    }
}

#[test]
fn async_trait_methods_run_under_the_lock() {
    let service: &dyn Boxed = &1;
    assert_eq!(run_async(service.required(2)).unwrap(), "required_1_2 3");
    assert_eq!(run_async(service.provided((3, 0))).unwrap(), "provided_3");
}

#[test]
fn recursive_and_returned_futures_run_under_the_lock() {
    #[async_recursion]
    #[redis_lock]
    async fn below(#[lock_param] depth: u8) -> KeyResult {
        if depth == 0 { get_key_after_yield().await } else { above(depth - 1).await }
    }
    #[redis_lock]
    #[async_recursion]
    async fn above(#[lock_param] depth: u8) -> KeyResult {
        Ok(format!("{} {}", below(depth).await?, get_current_key()))
    }
    #[redis_lock]
    #[expect(clippy::manual_async_fn, reason = "the test covers this signature")]
    fn opaque(#[lock_param] id: u8) -> impl Future<Output = KeyResult> + Send {
        async move { Ok(get_key_after_yield().await? + "!") }
    }
    #[redis_lock]
    fn boxed(#[lock_param] id: &str) -> BoxFuture<'_, KeyResult> {
        Box::pin(async move { get_key_after_yield().await })
    }
    assert_eq!(run_async(below(2)).unwrap(), "0 0 1");
    assert_eq!(
        (run_async(opaque(1)).unwrap(), run_async(boxed("2")).unwrap()),
        ("1!".into(), "2".into())
    );
}

#[test]
fn a_commit_comes_before_the_release_in_either_order() {
    static COMMITTED_UNDER: Mutex<Vec<String>> = Mutex::new(Vec::new());
    #[then_commit(COMMITTED_UNDER.lock().unwrap().push(get_current_key()))]
    #[instrument]
    #[redis_lock]
    async fn below(#[lock_param] id: u8) -> KeyResult {
        get_key_after_yield().await
    }
    #[redis_lock]
    #[instrument]
    #[then_commit(COMMITTED_UNDER.lock().unwrap().push(get_current_key()))]
    async fn above(#[lock_param] id: u8) -> KeyResult {
        get_key_after_yield().await
    }
    assert_eq!(
        (run_async(below(1)).unwrap(), run_async(above(2)).unwrap()),
        ("1".into(), "2".into())
    );
    assert_eq!(*COMMITTED_UNDER.lock().unwrap(), ["1", "2"]);
}

#[actix_web::test]
async fn route_attributes_work_in_either_order() {
    use actix_web::{App, get, test, web};
    #[get("/below/{id}")]
    #[redis_lock]
    async fn below(#[lock_param] id: web::Path<u8>) -> KeyResult {
        get_key_after_yield().await
    }
    #[redis_lock]
    #[get("/above/{id}")]
    async fn above(#[lock_param] id: web::Path<u8>) -> KeyResult {
        get_key_after_yield().await
    }
    let app = test::init_service(App::new().service(below).service(above)).await;
    for uri in ["/below/7", "/above/7"] {
        let request = test::TestRequest::get().uri(uri).to_request();
        assert_eq!(testing::client().scope(test::call_and_read_body(&app, request)).await, "7");
    }
}

/// Records whether the lock `k` is taken when it is dropped.
struct DropProbe<'a>(&'a Mutex<Vec<bool>>);

impl Drop for DropProbe<'_> {
    fn drop(&mut self) {
        let attempt = default_client().unwrap().try_lock("k").reentrant(false).acquire_blocking();
        self.0.lock().unwrap().push(attempt.unwrap().is_none());
    }
}

impl DropProbe<'_> {
    #[redis_lock("k", global)]
    fn consume(self, _other: Self, (_, _): (Self, u8)) -> KeyResult {
        Ok(get_current_key())
    }

    #[redis_lock("k", global)]
    async fn consume_async(self, _other: Self, (_, _): (Self, u8)) -> KeyResult {
        get_key_after_yield().await
    }

    #[redis_lock("k", global)]
    fn parse_number(_: Self, (_, _): (Self, u8), text: &str) -> anyhow::Result<u8> {
        let number = text.parse()?;
        assert_ne!(number, 0);
        Ok(number)
    }
}

#[test]
fn arguments_are_dropped_before_the_release_on_every_exit() {
    let was_locked = Mutex::new(Vec::new());
    let probe = || DropProbe(&was_locked);
    run_async(async {
        probe().consume(probe(), (probe(), 0)).unwrap();
        probe().consume_async(probe(), (probe(), 0)).await.unwrap();
        let parse_number = |text| DropProbe::parse_number(probe(), (probe(), 0), text);
        parse_number("not a number").unwrap_err();
        std::panic::catch_unwind(|| parse_number("0")).unwrap_err();
        assert_eq!(parse_number("1").unwrap(), 1);
    });
    assert_eq!(*was_locked.lock().unwrap(), [true; 12]);
}
