//! Selects at compile time how to treat a value on a key path, without specialization.
//!
//! A [`Probe`] is `Tier11`, which dereferences to `Tier10`, and so on down to `Tier0`. Method lookup
//! skips an impl whose bounds do not hold, so a call resolves to the highest applicable tier. The
//! lowest tier of each method is its fallback, or has a bound that produces the compile error.

use std::fmt::Display;
use std::ops::Deref;

use super::containers::{Collection, DerefAt, Lookup, ViaDeref, ViaPointer, Zero};
use super::part::{DisplayPart, Leaf, LeafPart, PathValue, create_invalid_key_error};
use crate::{LockError, RedisLockable};

pub type Probe<'a, T> = Tier11<'a, T>;
type Target<T, Depth> = <T as DerefAt<Depth>>::Target;
type Items<'a, T> = Result<Vec<&'a T>, LockError>;

type Deref1 = ViaDeref<Zero>;
type Deref2 = ViaDeref<Deref1>;
type Deref3 = ViaDeref<Deref2>;
type Deref4 = ViaDeref<Deref3>;
type Pointer1 = ViaPointer<Zero>;
type Pointer2 = ViaPointer<Pointer1>;
type Pointer3 = ViaPointer<Pointer2>;
type Pointer4 = ViaPointer<Pointer3>;
type Pointer5 = ViaPointer<Pointer4>;
type Pointer6 = ViaPointer<Pointer5>;

macro_rules! define_tiers {
    ($base:ident) => {};
    ($tier:ident $next:ident $($rest:ident)*) => {
        pub struct $tier<'a, T: ?Sized>($next<'a, T>);

        impl<'a, T: ?Sized> From<PathValue<'a, T>> for $tier<'a, T> {
            fn from(value: PathValue<'a, T>) -> Self {
                Self(value.into())
            }
        }

        impl<'a, T: ?Sized> Deref for $tier<'a, T> {
            type Target = $next<'a, T>;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }

        define_tiers!($next $($rest)*);
    };
}

define_tiers!(Tier11 Tier10 Tier9 Tier8 Tier7 Tier6 Tier5 Tier4 Tier3 Tier2 Tier1 Tier0 PathValue);

/// Invokes `$implement` for each tier and its dereference depth.
macro_rules! for_each_tier {
    ($implement:ident: $($tier:ident $depth:ty),*) => { $($implement!($tier, $depth);)* };
}

/// Starts probing `value`, which errors call `label`.
pub fn create_probe<'a, T: ?Sized>(value: &'a T, label: &'static str) -> Probe<'a, T> {
    PathValue { value: Some(value), label }.into()
}

impl<'a, T: ?Sized> PathValue<'a, T> {
    fn deref_to<Depth>(&self) -> PathValue<'a, Target<T, Depth>>
    where
        T: DerefAt<Depth>,
    {
        PathValue { value: self.value.map(DerefAt::<Depth>::deref_at), label: self.label }
    }
}

impl<'a, T: RedisLockable + ?Sized> Tier11<'a, T> {
    /// Starts resolving the end of a path. This tier spares the common case all other probing.
    pub fn begin_leaf(&self) -> LeafPart<'a, T> {
        LeafPart(self.deref_to::<Zero>())
    }
}

macro_rules! impl_strip_pointers {
    ($tier:ident, $depth:ty) => {
        impl<'a, T: DerefAt<$depth> + ?Sized> $tier<'a, T> {
            pub fn strip_pointers(&self) -> Probe<'a, Target<T, $depth>> {
                self.deref_to::<$depth>().into()
            }

            pub fn begin_leaf(&self) -> Probe<'a, Target<T, $depth>> {
                self.strip_pointers()
            }
        }
    };
}

for_each_tier!(impl_strip_pointers: Tier10 Pointer6, Tier9 Pointer5, Tier8 Pointer4, Tier7 Pointer3);
for_each_tier!(impl_strip_pointers: Tier6 Pointer2, Tier5 Pointer1, Tier4 Zero);

macro_rules! impl_unwrap_option {
    ($tier:ident, $depth:ty) => {
        impl<'a, V: 'a, T: DerefAt<$depth, Target = Option<V>> + ?Sized> $tier<'a, T> {
            pub fn unwrap_option(&self) -> Probe<'a, V> {
                let value = self.deref_to::<$depth>().value.and_then(Option::as_ref);
                PathValue { value, label: self.label }.into()
            }
        }
    };
}

for_each_tier!(impl_unwrap_option: Tier11 Zero, Tier10 Deref1, Tier9 Deref2, Tier8 Deref3, Tier7 Deref4);

impl<'a, T: ?Sized> Tier6<'a, T> {
    pub fn unwrap_option(&self) -> Probe<'a, T> {
        self.deref_to::<Zero>().into()
    }
}

type Entry<T, Depth, Index> = <Target<T, Depth> as Lookup<Index>>::Value;

macro_rules! impl_lookup_steps {
    ($tier:ident, $depth:ty) => {
        impl_lookup_steps!($tier, $depth, get_map_entry(&'static str));
        impl_lookup_steps!($tier, $depth, get_indexed_entry(usize));

        impl<'a, T: DerefAt<$depth, Target: Lookup<&'static str>> + ?Sized> $tier<'a, T> {
            /// Wraps a map's entry in a struct with the field `name`. The generated `.name` then
            /// applies to maps and structs alike, and the compiler checks it for structs.
            pub fn get_field_owner<W>(
                &self,
                name: &'static str,
                label: &str,
                wrap: fn(&'a Entry<T, $depth, &'static str>) -> W,
            ) -> Result<W, LockError> {
                self.get_map_entry(name, label).map(wrap)
            }
        }
    };
    ($tier:ident, $depth:ty, $method:ident($index:ty)) => {
        impl<'a, T: DerefAt<$depth, Target: Lookup<$index>> + ?Sized> $tier<'a, T> {
            pub fn $method(
                &self,
                index: $index,
                label: &str,
            ) -> Result<&'a Entry<T, $depth, $index>, LockError> {
                let entry = self.deref_to::<$depth>().get_value()?.get_value(index);
                entry.ok_or_else(|| create_invalid_key_error(label, "is missing"))
            }
        }
    };
}

for_each_tier!(impl_lookup_steps: Tier11 Zero, Tier10 Deref1, Tier9 Deref2, Tier8 Deref3, Tier7 Deref4);

#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be indexed in a key path",
    note = "`[0]` needs a slice, an array, a map or JSON, and `['name']` a map or JSON; write a field as `.name`"
)]
pub trait Indexable {}

impl<'a, T: ?Sized> Tier6<'a, T> {
    pub fn get_field_owner<W>(
        &self,
        _: &str,
        _: &str,
        _: fn(&'a ()) -> W,
    ) -> Result<&'a T, LockError> {
        self.get_value()
    }

    pub fn get_map_entry(&self, _: &str, _: &str) -> Result<&'a str, LockError>
    where
        T: Indexable,
    {
        Ok("")
    }

    pub fn get_indexed_entry(&self, _: usize, _: &str) -> Result<&'a str, LockError>
    where
        T: Indexable,
    {
        Ok("")
    }
}

impl<'a, T: ?Sized> Tier11<'a, T> {
    /// Returns the value whose getter or tuple field is the next step.
    pub fn get_receiver(&self) -> Result<&'a T, LockError> {
        self.get_value()
    }
}

macro_rules! impl_leaf_part {
    ($tier:ident, $depth:ty) => {
        impl<'a, T: DerefAt<$depth, Target: Leaf> + ?Sized> $tier<'a, T> {
            pub fn to_key_part(&self) -> LeafPart<'a, Target<T, $depth>> {
                LeafPart(self.deref_to::<$depth>())
            }
        }
    };
}

// A concrete type is nearly always `Unpin`, and a type parameter or `dyn Display` is not known to
// be. Those must be refused, because the type behind them may also implement `RedisLockable`.
macro_rules! impl_display_part {
    ($tier:ident, $depth:ty) => {
        impl<'a, T: DerefAt<$depth, Target: Display + Unpin> + ?Sized> $tier<'a, T> {
            pub fn to_key_part(&self) -> DisplayPart<'a, Target<T, $depth>> {
                DisplayPart(self.deref_to::<$depth>())
            }
        }
    };
}

for_each_tier!(impl_leaf_part: Tier11 Zero, Tier10 Deref1, Tier9 Deref2, Tier8 Deref3, Tier7 Deref4);
for_each_tier!(impl_display_part: Tier6 Zero, Tier5 Deref1, Tier4 Deref2, Tier3 Deref3, Tier2 Deref4);

impl<'a, T: ?Sized> Tier1<'a, T> {
    /// Never compiles, since a higher tier applies if the bound holds. The valid return type
    /// prevents a second error.
    pub fn to_key_part(&self) -> LeafPart<'a, str>
    where
        T: RedisLockable,
    {
        LeafPart(PathValue { value: None, label: self.label })
    }
}

type Item<T, Depth> = <Target<T, Depth> as Collection>::Item;

macro_rules! impl_collection_items {
    ($tier:ident, $depth:ty) => {
        impl<'a, T: DerefAt<$depth, Target: Collection> + ?Sized> $tier<'a, T> {
            /// Iterates for `each`, where a value that is not a collection is the only item.
            pub fn get_each_items(&self) -> Items<'a, Item<T, $depth>> {
                let items = self.deref_to::<$depth>().get_value()?.get_items();
                Ok(items.unwrap_or_else(|value| vec![value]))
            }

            /// Iterates for `[*]`.
            pub fn get_wildcard_items(&self) -> Items<'a, Item<T, $depth>> {
                let items = self.deref_to::<$depth>().get_value()?.get_items();
                items.map_err(|_| create_invalid_key_error(self.label, "is not a JSON array"))
            }
        }
    };
}

macro_rules! impl_single_item {
    ($($tier:ident, $depth:ty: $($bound:path)?;)*) => {$(
        impl<'a, T: DerefAt<$depth $(, Target: $bound)?> + ?Sized> $tier<'a, T> {
            pub fn get_each_items(&self) -> Items<'a, T> {
                Ok(vec![self.get_value()?])
            }
        }
    )*};
}

// An id that dereferences to its bytes is one item, so a type's own key precedes the next depth.
for_each_tier!(impl_collection_items: Tier11 Zero, Tier8 Deref1, Tier5 Deref2, Tier2 Deref3, Tier1 Deref4);
impl_single_item! {
    Tier10, Zero: RedisLockable;
    Tier9, Zero: Display;
    Tier7, Deref1: RedisLockable;
    Tier6, Deref1: Display;
    Tier4, Deref2: RedisLockable;
    Tier3, Deref2: Display;
    Tier0, Zero:;
}

#[diagnostic::on_unimplemented(
    message = "`[*]` cannot iterate over `{Self}`",
    note = "`[*]` needs a `Vec`, a slice, an array, a set or JSON; remove it, or call a getter that returns one"
)]
pub trait Iterable {}

impl<'a, T: ?Sized> Tier0<'a, T> {
    pub fn get_wildcard_items(&self) -> Items<'a, str>
    where
        T: Iterable,
    {
        Ok(Vec::new())
    }
}
