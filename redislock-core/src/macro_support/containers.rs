//! The pointers, maps and collections that a key path can traverse.

use std::borrow::{Borrow, Cow};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, LinkedList, VecDeque};
use std::hash::{BuildHasher, Hash};
use std::ops::Deref;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;

use serde_json::{Map, Value};

/// Dereferences a value as many times as the type-level number `Depth` specifies.
pub trait DerefAt<Depth> {
    type Target: ?Sized;
    fn deref_at(&self) -> &Self::Target;
}

/// The depth of the value itself.
pub struct Zero;
/// One dereference through any `Deref`, then `Depth` more.
pub struct ViaDeref<Depth>(Depth);
/// One dereference through a [`StdPointer`], then `Depth` more.
pub struct ViaPointer<Depth>(Depth);

impl<T: ?Sized> DerefAt<Zero> for T {
    type Target = T;

    fn deref_at(&self) -> &T {
        self
    }
}

macro_rules! impl_deref_at {
    ($step:ident: $bound:ident) => {
        impl<Depth: 'static, T> DerefAt<$step<Depth>> for T
        where
            T: $bound<Target: DerefAt<Depth>> + ?Sized,
        {
            type Target = <<T as Deref>::Target as DerefAt<Depth>>::Target;

            fn deref_at(&self) -> &Self::Target {
                DerefAt::<Depth>::deref_at(&**self)
            }
        }
    };
}

impl_deref_at!(ViaDeref: Deref);
impl_deref_at!(ViaPointer: StdPointer);

/// A pointer of the standard library, which has no key or fields of its own.
pub trait StdPointer: Deref {}
impl<T: ?Sized> StdPointer for &T {}
impl<T: ?Sized> StdPointer for &mut T {}
impl<T: ?Sized> StdPointer for Box<T> {}
impl<T: ?Sized> StdPointer for Rc<T> {}
impl<T: ?Sized> StdPointer for Arc<T> {}
impl<T: ToOwned + ?Sized> StdPointer for Cow<'_, T> {}
impl<T: Deref> StdPointer for Pin<T> {}

/// A container with entries indexed by `I`: `&str` for a name, `usize` for a position.
pub trait Lookup<I> {
    type Value;
    fn get_value(&self, index: I) -> Option<&Self::Value>;
}

macro_rules! impl_lookup {
    ($([$($generics:tt)*] $type:ty [$index_type:ty] -> $value:ty = |$this:ident, $index:ident| $get:expr;)*) => {$(
        impl<$($generics)*> Lookup<$index_type> for $type {
            type Value = $value;

            fn get_value(&self, $index: $index_type) -> Option<&$value> {
                let $this = self;
                $get
            }
        }
    )*};
}

impl_lookup! {
    [K: Borrow<str> + Hash + Eq, V, S: BuildHasher] HashMap<K, V, S> [&str] -> V = |map, name| map.get(name);
    [K: Borrow<str> + Ord, V] BTreeMap<K, V> [&str] -> V = |map, name| map.get(name);
    [] Map<String, Value> [&str] -> Value = |object, name| object.get(name);
    [] Value [&str] -> Value = |json, name| json.get(name);
    [K: TryFrom<usize> + Hash + Eq, V, S: BuildHasher] HashMap<K, V, S> [usize] -> V = |map, index| map.get(&index.try_into().ok()?);
    [K: TryFrom<usize> + Ord, V] BTreeMap<K, V> [usize] -> V = |map, index| map.get(&index.try_into().ok()?);
    [] Value [usize] -> Value = |json, index| json.get(index);
    [T] [T] [usize] -> T = |items, index| items.get(index);
    [T, const N: usize] [T; N] [usize] -> T = |items, index| items.get(index);
    [T] VecDeque<T> [usize] -> T = |items, index| items.get(index);
}

/// A container that `each` and `[*]` iterate over.
pub trait Collection {
    type Item;

    /// Returns the items, or the value itself as `Err` if it is JSON but not an array.
    fn get_items(&self) -> Result<Vec<&Self::Item>, &Self::Item>;
}

macro_rules! impl_collection {
    ($([$($generics:tt)*] $type:ty;)*) => {$(
        impl<T, $($generics)*> Collection for $type {
            type Item = T;

            fn get_items(&self) -> Result<Vec<&T>, &T> {
                Ok(self.iter().collect())
            }
        }
    )*};
}

impl_collection! {
    [] [T];
    [const N: usize] [T; N];
    [] VecDeque<T>;
    [] LinkedList<T>;
    [] BTreeSet<T>;
    [S] HashSet<T, S>;
}

impl Collection for Value {
    type Item = Self;

    fn get_items(&self) -> Result<Vec<&Self>, &Self> {
        self.as_array().map(|items| items.iter().collect()).ok_or(self)
    }
}
