//! What compiles without the attribute compiles with it, and pedantic clippy finds nothing.

use std::cell::Cell;
use std::error::Error;
use std::fmt::Display;
use std::panic::Location;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;

use futures_lite::future::yield_now;
use redislock_core::{LockError, RedisLockable, redis_lock};

use super::{KeyResult, assert_send, get_current_key, run_async, run_blocking};

#[test]
fn return_types_are_inferred_and_coerced() {
    #[redis_lock("k", global)]
    async fn opaque(n: u8) -> Result<impl Iterator<Item = u8>, LockError> {
        yield_now().await;
        Ok(0..n)
    }
    #[redis_lock("k", global)]
    async fn coerced(early: bool) -> Result<Box<dyn Display>, Box<dyn Error>> {
        yield_now().await;
        if early {
            return Ok(Box::new("1".parse::<u8>()?));
        }
        Ok(Box::new("late"))
    }
    #[redis_lock]
    async fn borrowed(#[lock_param] text: &mut str) -> anyhow::Result<&mut str> {
        yield_now().await;
        anyhow::ensure!(text.len() > 1);
        Ok(&mut text[1..])
    }
    #[redis_lock]
    fn reborrowed(#[lock_param("len()")] items: &mut Vec<u8>) -> Result<&mut u8, LockError> {
        items.push(3);
        Ok(&mut items[0])
    }
    assert_eq!(run_async(assert_send(opaque(3))).unwrap().count(), 3);
    assert_eq!(run_async(assert_send(coerced(true))).unwrap().to_string(), "1");
    assert_eq!(run_async(assert_send(borrowed(&mut "ab".to_owned()))).unwrap(), "b");
    assert_eq!(run_blocking(|| reborrowed(&mut Vec::new()).copied()), Ok(3));
}

#[test]
fn argument_patterns_and_types_compile() {
    #[redis_lock]
    async fn named_like_generated_locals(
        #[lock_param] mut key: u8,
        guard: u8,
        [request, _]: [u8; 2],
        &value: &u8,
        (): (),
    ) -> Result<u8, LockError> {
        yield_now().await;
        key += guard;
        Ok(key + request + value)
    }
    #[redis_lock]
    async fn not_sync(#[lock_param("get()")] cell: Cell<u8>) -> KeyResult {
        yield_now().await;
        Ok(format!("{} {}", get_current_key(), cell.get()))
    }
    #[redis_lock]
    async fn not_send(#[lock_param] shared: Rc<str>) -> Result<Rc<str>, LockError> {
        yield_now().await;
        Ok(shared)
    }
    #[redis_lock]
    async fn generic<K: RedisLockable, T, E, const N: usize>(
        #[lock_param] id: K,
        items: [T; N],
    ) -> Result<[T; N], E>
    where
        E: From<LockError>,
    {
        yield_now().await;
        Ok(items)
    }
    assert_eq!(run_async(assert_send(named_like_generated_locals(1, 2, [3, 0], &4, ()))), Ok(10));
    assert_eq!(run_async(assert_send(not_sync(Cell::new(1)))).unwrap(), "1 1");
    assert_eq!(&*run_async(not_send("a".into())).unwrap(), "a");
    assert_eq!(run_async(assert_send(generic::<_, _, LockError, 1>(1, [2]))), Ok([2]));
}

#[derive(Default)]
struct Counter(u8);

impl Counter {
    #[redis_lock]
    async fn by_mut(#[lock_param("0")] &mut self) -> Result<&mut Self, LockError> {
        yield_now().await;
        self.0 += 1;
        Ok(self)
    }

    #[redis_lock("k", global)]
    fn by_value(mut self) -> Result<Self, LockError> {
        self.0 += 1;
        Ok(self)
    }

    #[redis_lock]
    async fn by_arc(#[lock_param("0")] self: Arc<Self>) -> KeyResult {
        yield_now().await;
        Ok(get_current_key())
    }

    #[redis_lock]
    fn by_pin(#[lock_param("0")] self: Pin<&mut Self>) -> KeyResult {
        Ok(get_current_key())
    }
}

trait Native {
    async fn required(&self, id: u8) -> KeyResult;

    #[redis_lock("provided")]
    async fn provided(&self, #[lock_param] id: u8) -> KeyResult {
        self.required(id).await.map(|inner| format!("{} {inner}", get_current_key()))
    }
}

impl Native for Counter {
    #[redis_lock("required")]
    async fn required(&self, #[lock_param] id: u8) -> KeyResult {
        Ok(get_current_key())
    }
}

#[test]
fn receivers_and_trait_methods_compile() {
    let mut counter = run_blocking(|| Counter::default().by_value()).unwrap();
    assert_eq!(run_async(assert_send(counter.by_mut())).unwrap().0, 2);
    assert_eq!(run_async(assert_send(counter.provided(1))).unwrap(), "provided_1 required_1");
    assert_eq!(run_blocking(|| Pin::new(&mut counter).by_pin()).unwrap(), "2");
    assert_eq!(run_async(assert_send(Arc::new(counter).by_arc())).unwrap(), "2");
}

macro_rules! chain {
    ($last:ident) => {
        #[redis_lock("k", global)]
        async fn $last() -> KeyResult { Ok(get_current_key()) }
    };
    ($name:ident $next:ident $($rest:ident)*) => {
        #[redis_lock("k", global)]
        async fn $name() -> KeyResult { $next().await }
        chain!($next $($rest)*);
    };
}

#[test]
fn twenty_functions_nest_in_a_future_of_constant_size() {
    chain!(f0 f1 f2 f3 f4 f5 f6 f7 f8 f9 f10 f11 f12 f13 f14 f15 f16 f17 f18 f19);
    assert_eq!(size_of_val(&f0()), size_of_val(&f19()));
    assert!(size_of_val(&f0()) < 1024, "{}", size_of_val(&f0()));
    assert_eq!(run_async(f0()).unwrap(), "k");
}

#[test]
fn track_caller_reports_the_line_of_the_call() {
    #[track_caller]
    #[redis_lock("outer")]
    #[redis_lock("inner")]
    fn get_line(#[lock_param] id: u8) -> Result<u32, LockError> {
        Ok(Location::caller().line())
    }
    struct Service(u8);
    impl Service {
        #[redis_lock("k", global)]
        #[track_caller]
        fn get_line(&mut self) -> Result<impl Into<u32>, LockError> {
            self.0 += 1;
            Ok(Location::caller().line())
        }
    }
    let (line, expected) = run_blocking(|| (get_line(1).unwrap(), line!()));
    assert_eq!(line, expected);
    let mut service = Service(0);
    let (line, expected) = run_blocking(|| (service.get_line().unwrap().into(), line!()));
    assert_eq!(line, expected);
}

#[test]
fn an_opaque_return_type_is_inferred_from_the_body() {
    #[redis_lock("k", global, on_error = |error| error.to_string())]
    fn get_text() -> impl Display {
        "text".to_owned()
    }
    #[redis_lock("k", global)]
    fn get_number() -> Result<impl Display, LockError> {
        Ok(7)
    }
    #[redis_lock("k", global)]
    fn get_no_items() -> Result<impl IntoIterator<Item = u8>, LockError> {
        Ok(Vec::new())
    }
    #[redis_lock("k", global)]
    async fn fetch_no_items() -> Result<impl IntoIterator<Item = u8>, LockError> {
        Ok(Vec::new())
    }
    assert_eq!(run_blocking(|| format!("{} {}", get_text(), get_number().unwrap())), "text 7");
    assert_eq!(run_blocking(get_no_items).unwrap().into_iter().count(), 0);
    assert_eq!(run_async(fetch_no_items()).unwrap().into_iter().count(), 0);
}

#[tokio::test]
async fn a_result_handle_is_not_deferred_work() {
    #[redis_lock("k", global)]
    async fn spawn_task() -> Result<tokio::task::JoinHandle<u8>, Box<dyn Error>> {
        Ok(tokio::spawn(async { 7 }))
    }
    let task = redislock_core::testing::client().scope(spawn_task()).await.unwrap();
    assert_eq!(task.await.unwrap(), 7);
}
