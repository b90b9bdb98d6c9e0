//! Keys from tuples, derived types and `[*]` paths.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Debug;
use std::marker::PhantomData;
use std::net::Ipv4Addr;

use redislock_core::{self as renamed, Key, RedisLockable, redis_lock};
use redislock_tests::assert_error;
use serde_json::{Value, json};

use super::{KeyResult, get_current_key, run_blocking};

#[derive(Clone, Debug, PartialEq, RedisLockable)]
#[lock_param(crate = renamed)]
struct Sku(String);

#[derive(Clone, Debug, PartialEq, RedisLockable)]
#[expect(non_camel_case_types, reason = "`A_B` must differ from `A` with the field \"B\"")]
enum Resource {
    A(String),
    A_B,
    B { sku: Sku, pair: (String, String) },
    Nested(Box<Resource>, Box<Resource>),
}

#[test]
fn a_derived_key_has_the_selected_fields() {
    struct User;
    #[derive(RedisLockable)]
    struct Id<T>(#[lock_param] u64, PhantomData<T>);
    #[derive(RedisLockable)]
    struct Endpoint<'a, T> {
        name: &'a str,
        address: Ipv4Addr,
        port: T,
    }
    #[derive(RedisLockable)]
    enum Payment {
        Cash,
        Card(#[lock_param] u64, #[expect(dead_code)] Option<String>),
    }
    #[redis_lock("n")]
    fn call(#[lock_param] id: &Id<User>, #[lock_param] pair: (&str, Payment)) -> KeyResult {
        Ok(get_current_key())
    }
    assert_eq!(Sku("a_b".into()).key(), "a_b");
    let endpoint = Endpoint { name: "a_b", address: Ipv4Addr::LOCALHOST, port: 80 };
    assert_eq!(endpoint.key(), "a%5Fb_127.0.0.1_80");
    assert_eq!(Payment::Cash.key(), "Cash");
    let key = run_blocking(|| call(&Id(7, PhantomData), ("x", Payment::Card(1, None))));
    assert_eq!(key.unwrap(), "n_7_x_Card_1");
}

fn generate_text(random: &mut fastrand::Rng) -> String {
    const FRAGMENTS: [&str; 7] = ["_", "%", "5F", "25", "A", "B", "Nested"];
    (0..random.usize(..3)).map(|_| FRAGMENTS[random.usize(..FRAGMENTS.len())]).collect()
}

fn generate_resource(random: &mut fastrand::Rng) -> Resource {
    match random.u8(..5) {
        0 | 1 => Resource::A(generate_text(random)),
        2 => Resource::A_B,
        3 => Resource::B {
            sku: Sku(generate_text(random)),
            pair: (generate_text(random), generate_text(random)),
        },
        _ => Resource::Nested(generate_resource(random).into(), generate_resource(random).into()),
    }
}

fn assert_injective<T: RedisLockable + PartialEq + Debug>(generate: fn(&mut fastrand::Rng) -> T) {
    let (mut random, mut values_by_key) = (fastrand::Rng::with_seed(1), HashMap::new());
    for _ in 0..30_000 {
        let value = generate(&mut random);
        let key = value.key();
        assert_eq!(Key::new("").part(&value).to_string(), key);
        if let Some(previous) = values_by_key.get(&key) {
            assert_eq!(*previous, value, "both have the key {key:?}");
        }
        values_by_key.insert(key, value);
    }
    assert!(values_by_key.len() > 1000);
}

#[test]
fn different_values_give_different_keys() {
    assert_injective(generate_resource);
    assert_injective(|random| (generate_resource(random), generate_text(random)));
    assert_injective(|random| {
        let [a, b, c, d] = std::array::from_fn(|_| generate_text(random));
        ((a, b), (c, (d,)))
    });
}

struct Cart {
    shop: u8,
    groups: Option<Vec<Group>>,
}

struct Group {
    lines: Vec<Line>,
}

struct Line {
    sku: Option<&'static str>,
}

fn create_cart(groups: &[&[Option<&'static str>]]) -> Cart {
    let create_group =
        |skus: &&[_]| Group { lines: skus.iter().map(|&sku| Line { sku }).collect() };
    Cart { shop: 1, groups: Some(groups.iter().map(create_group).collect()) }
}

#[test]
fn a_wildcard_iterates_anywhere_in_a_path() {
    #[redis_lock("n", suffix = "s")]
    fn lock_cart(#[lock_param("shop", each = "groups[*].lines[*].sku")] cart: &Cart) -> KeyResult {
        Ok(get_current_key())
    }
    #[redis_lock]
    fn lock_pattern(#[lock_param(each = "lines[*].sku")] Group { lines }: &Group) -> KeyResult {
        Ok(get_current_key())
    }
    #[redis_lock]
    fn lock_matrix(#[lock_param(each = "[*][*]")] rows: &[BTreeSet<u8>]) -> KeyResult {
        Ok(get_current_key())
    }
    let cart = create_cart(&[&[Some("b"), Some("a")], &[], &[Some("b")]]);
    run_blocking(|| {
        assert_eq!(lock_cart(&cart).unwrap(), "n_1_a_s n_1_b_s");
        assert_eq!(lock_pattern(&cart.groups.as_ref().unwrap()[0]).unwrap(), "a b");
        assert_eq!(lock_matrix(&[[2, 1].into(), [3].into()]).unwrap(), "1 2 3");
        for (cart, cause) in [
            (Cart { shop: 1, groups: None }, "`cart.groups` is None"),
            (create_cart(&[&[], &[]]), "`cart.groups[*].lines` has no item"),
            (create_cart(&[&[Some("a"), None]]), "`cart.groups[*].lines[*].sku` is None"),
        ] {
            assert_error(lock_cart(&cart), 400, cause);
        }
    });
}

#[test]
fn a_wildcard_iterates_over_a_json_array() {
    #[redis_lock]
    fn call(#[lock_param(each = "lines[*].sku")] body: axum::Json<Value>) -> KeyResult {
        Ok(get_current_key())
    }
    let lock_lines = |lines| run_blocking(|| call(axum::Json(json!({ "lines": lines }))));
    assert_eq!(lock_lines(json!([{"sku": "a"}, {"sku": 7.0}, {"sku": 7}])).unwrap(), "7 a");
    assert_error(lock_lines(json!({"sku": "a"})), 400, "`body.lines` is not a JSON array");
    assert_error(lock_lines(json!([{}])), 400, "`body.lines[*].sku` is missing");
}

#[test]
fn cfg_attr_enables_and_disables_a_part() {
    #[cfg_attr(test, redis_lock("n"))]
    fn call(
        #[cfg_attr(test, lock_param)] enabled: u8,
        #[cfg_attr(not(test), lock_param)] disabled: u8,
        #[cfg(not(test))]
        #[lock_param]
        removed: u8,
        #[cfg_attr(test, allow(unused), cfg_attr(true, lock_param("0")))] nested: (u8, u8),
    ) -> KeyResult {
        Ok(get_current_key())
    }
    assert_eq!(run_blocking(|| call(1, 2, (3, 4))).unwrap(), "n_1_3");
}
