//! How arguments become keys.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::net::Ipv4Addr;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;

use redislock_core::{Key, RedisLockable, redis_lock, testing};
use redislock_tests::assert_error;
use serde_json::{Value, json};

use super::{KeyResult, get_current_key, run_blocking};

/// Has both a key and a `Display`, and cannot be cloned.
struct Account(u32);

impl RedisLockable for Account {
    fn key(&self) -> String {
        format!("key{}", self.0)
    }
}

impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("display")
    }
}

struct Wrapper<T>(T);

impl<T> Deref for Wrapper<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

#[redis_lock("n", suffix = "s")]
fn lock_three_parts(
    #[lock_param] a: &str,
    #[lock_param] b: &str,
    #[lock_param] c: &str,
) -> KeyResult {
    Ok(get_current_key())
}

#[test]
fn different_arguments_give_different_keys_and_key_agrees() {
    const FRAGMENTS: [&str; 10] = ["_", "%", "5F", "25", "%5F", "s", "n", "{}", "\n", "é"];
    let (mut random, mut seen) = (fastrand::Rng::with_seed(1), HashMap::new());
    run_blocking(|| {
        for _ in 0..20_000 {
            let text = |_| (0..random.usize(..3)).map(|_| FRAGMENTS[random.usize(..10)]).collect();
            let parts: [String; 3] = std::array::from_fn(text);
            let [a, b, c] = &parts;
            if parts.concat().is_empty() {
                assert_error(lock_three_parts(a, b, c), 400, "`a`, `b`, `c` is empty");
                continue;
            }
            let key = lock_three_parts(a, b, c).unwrap();
            assert_eq!(key, Key::new("n").part(a).part(b).part(c).suffix("s").to_string());
            assert_eq!(*seen.entry(key).or_insert(parts.clone()), parts);
        }
    });
}

#[test]
fn omitted_segments_leave_no_separator() {
    const NAME: &str = "a_b";
    #[redis_lock]
    fn bare(#[lock_param] a: &str, #[lock_param] b: &str) -> KeyResult {
        Ok(get_current_key())
    }
    #[redis_lock(NAME, global, suffix = "c_d")]
    fn global() -> KeyResult {
        Ok(get_current_key())
    }
    #[redis_lock(key = format!("x_{id}_"))]
    fn verbatim(id: &str) -> KeyResult {
        Ok(get_current_key())
    }
    let keys = run_blocking(|| [bare("a_%", "b_%"), global(), verbatim("%")].map(Result::unwrap));
    assert_eq!(keys, ["a%5F%25_b_%", "a_b_c_d", "x_%_"]);
}

#[test]
#[expect(
    clippy::redundant_allocation,
    clippy::trivially_copy_pass_by_ref,
    reason = "the test covers these pointers"
)]
fn redis_lockable_takes_precedence_over_display_behind_any_pointer() {
    #[redis_lock]
    fn call(
        #[lock_param] owned: Account,
        #[lock_param] shared: &&Arc<Rc<Account>>,
        #[lock_param] wrapped: Wrapper<Wrapper<Wrapper<Box<Account>>>>,
        #[lock_param] object: &dyn RedisLockable,
        #[lock_param] generic: impl RedisLockable,
        #[lock_param] optional: Option<Account>,
        #[lock_param] displayed: Ipv4Addr,
    ) -> KeyResult {
        Ok(get_current_key())
    }
    let shared: Arc<Rc<Account>> = Rc::new(Account(2)).into();
    let wrapped = Wrapper(Wrapper(Wrapper(Box::new(Account(3)))));
    let key = run_blocking(|| {
        call(
            Account(1),
            &&shared,
            wrapped,
            &Account(4),
            Account(5),
            Some(Account(6)),
            Ipv4Addr::LOCALHOST,
        )
    });
    assert_eq!(key.unwrap(), "key1_key2_key3_key4_key5_key6_127.0.0.1");
}

struct Order {
    user: Option<Box<User>>,
    tags: HashMap<String, BTreeMap<&'static str, User>>,
    items: Vec<(u8, Account)>,
    extra: Value,
}

struct User {
    r#type: &'static str,
}

impl User {
    fn id(&self) -> usize {
        self.r#type.len()
    }
}

impl Order {
    fn create_sample() -> Self {
        let users = BTreeMap::from([("x-id", User { r#type: "guest" })]);
        Self {
            user: Some(Box::new(User { r#type: "admin" })),
            tags: HashMap::from([("region".to_owned(), users)]),
            items: vec![(0, Account(9))],
            extra: json!({"a": [{"b": "text"}], "n": 1.5}),
        }
    }

    #[redis_lock]
    fn lock_paths(
        #[lock_param(
            "user.type",
            "user.id()",
            "tags.region['x-id'].type",
            "items[0].1",
            "extra.a[0].b",
            "extra.n"
        )]
        &self,
    ) -> KeyResult {
        Ok(get_current_key())
    }
}

#[test]
fn a_path_mixes_structs_maps_and_json() {
    assert_eq!(
        run_blocking(|| Order::create_sample().lock_paths()).unwrap(),
        "admin_5_guest_key9_text_1.5"
    );
}

#[test]
fn a_missing_step_is_named() {
    let with_json = |extra| Order { extra, ..Order::create_sample() };
    for (order, cause) in [
        (Order { user: None, ..Order::create_sample() }, "`self.user` is None"),
        (Order { tags: HashMap::new(), ..Order::create_sample() }, "`self.tags.region` is missing"),
        (Order { items: Vec::new(), ..Order::create_sample() }, "`self.items[0]` is missing"),
        (with_json(json!({"a": [{"b": null}]})), "`self.extra.a[0].b` is null"),
        (with_json(json!({"a": [{"b": {}}]})), "object or array"),
    ] {
        assert_error(run_blocking(|| order.lock_paths()), 400, cause);
    }
}

#[test]
fn a_pattern_contributes_its_bindings_to_the_key() {
    #[redis_lock]
    fn call(
        #[lock_param] Wrapper(id): Wrapper<u64>,
        #[lock_param] (a, mut b): (u8, u8),
        #[lock_param("type")] User { r#type }: User,
    ) -> KeyResult {
        b += a;
        Ok(format!("{} {id} {b} {type}", get_current_key()))
    }
    assert_eq!(
        run_blocking(|| call(Wrapper(7), (1, 2), User { r#type: "t" })).unwrap(),
        "7_1_2_t 7 3 t"
    );
}

#[test]
fn each_item_takes_the_position_of_the_first_each_argument() {
    #[redis_lock("n")]
    fn call(
        #[lock_param] bank: u8,
        #[lock_param(each)] from: &str,
        #[lock_param] unit: &str,
        #[lock_param(each = "type")] to: &[User],
    ) -> KeyResult {
        Ok(get_current_key())
    }
    let users = ["b_", "a"].map(|r#type| User { r#type });
    assert_eq!(run_blocking(|| call(1, "a", "eur", &users)).unwrap(), "n_1_a_eur n_1_b%5F_eur");
    assert_error(run_blocking(|| call(1, "a", "eur", &[])), 400, "`to` has no item");
}

#[test]
fn every_spelling_of_a_number_produces_the_same_key() {
    #[redis_lock]
    fn lock_json(#[lock_param("id")] body: &Value) -> KeyResult {
        Ok(get_current_key())
    }
    #[redis_lock]
    fn lock_numbers(#[lock_param] json: serde_json::Number, #[lock_param] float: f64) -> KeyResult {
        Ok(get_current_key())
    }
    let lock_id = |id| {
        run_blocking(|| lock_json(&serde_json::from_str(&format!(r#"{{"id": {id}}}"#)).unwrap()))
    };
    for (expected, spellings) in [
        ("700", &["700", "700.0", "7e2", "70000E-2", r#""700""#][..]),
        ("-700", &["-700", "-700.00"]),
        ("0", &["0", "-0", "-0.0", "0e9"]),
        ("1.5", &["1.5", "1.50", "15e-1"]),
        ("9007199254740991", &["9007199254740991", "9007199254740991e0"]),
        ("18446744073709551615", &["18446744073709551615"]),
    ] {
        for spelling in spellings {
            assert_eq!(lock_id(spelling).unwrap(), expected, "{spelling}");
        }
    }
    for inexact in [&"9007199254740993.0", &"18446744073709551616", &"-1e300"] {
        assert_error(lock_id(inexact), 400, "`body.id` is a floating-point JSON number");
    }
    let number = serde_json::from_str("700.0").unwrap();
    assert_eq!(run_blocking(|| lock_numbers(number, -0.0)).unwrap(), "700_0");
}

#[test]
fn keys_over_the_total_size_are_refused_before_the_rest_is_built() {
    struct LargeId<'a>(usize, &'a Cell<usize>);

    impl RedisLockable for LargeId<'_> {
        fn key(&self) -> String {
            self.1.set(self.1.get() + 1);
            format!("{}{}", self.0, "x".repeat(16_000))
        }
    }
    #[redis_lock]
    fn lock_items(#[lock_param(each)] ids: &[LargeId<'_>]) -> KeyResult {
        Ok(String::new())
    }
    #[redis_lock]
    fn lock_suffixed(#[lock_param(each)] ids: &[u32], #[lock_param] suffix: &str) -> KeyResult {
        Ok(String::new())
    }
    const CAUSE: &str = "the limit of 4194304 bytes in total";
    let key_count = Cell::new(0);
    let ids: Vec<_> = (0..10_000).map(|index| LargeId(index, &key_count)).collect();
    assert_error(run_blocking(|| lock_items(&ids)), 400, CAUSE);
    let request = testing::client().lock_all(ids.iter().map(LargeId::key));
    assert_error(request.acquire_blocking(), 400, CAUSE);
    assert!(key_count.get() < 600, "{} keys were built", key_count.get());
    let numbers: Vec<_> = (0..10_000).collect();
    assert_error(run_blocking(|| lock_suffixed(&numbers, &"x".repeat(16_000))), 400, CAUSE);
    run_blocking(|| lock_items(&ids[..250])).unwrap();
}
