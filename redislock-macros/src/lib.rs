//! The macros of `redislock-core`. Depend on that crate, which re-exports them.
//!
//! An attribute is processed in three stages: `model` parses the function and its options,
//! `validate` rejects each misuse, and `expand` generates the code and cannot fail.

#![warn(missing_docs)]

mod argument;
mod attribute;
mod body;
mod derive;
mod expand;
mod function;
mod key;
mod model;
mod names;
mod option_calls;
mod options;
mod order;
mod path;
mod request_value;
mod span;
mod validate;

use proc_macro::TokenStream;

/// Runs a function under a Redis lock, so that calls with the same key never overlap.
///
/// It goes on asynchronous and synchronous functions. The function returns `Result<T, E>` with
/// `E: From<LockError>`, or has an `on_error`. The key is the prefix, then these joined by `_`:
/// `value`, the `#[lock_request]` values, the `#[lock_param]` values, `suffix`.
///
/// | on an argument | the key gets |
/// |---|---|
/// | `#[lock_param]` | its `RedisLockable` key, or else its `Display` |
/// | `#[lock_param("user.id", "tags['x-id']", "items[0]", "id()")]` | the value at each path |
/// | `#[lock_param(each)]`, `#[lock_param(each = "lines[*].sku")]` | one key per item, all held together |
///
#[doc = include_str!("../OPTIONS.md")]
#[proc_macro_attribute]
pub fn redis_lock(options: TokenStream, item: TokenStream) -> TokenStream {
    function::rewrite_function(item.into(), |function| {
        order::expand_or_defer(options.into(), function)
    })
    .into()
}

/// Adds values of the current HTTP request to the key of a [`macro@redis_lock`] function.
///
/// In `#[lock_request("a", header = "Idempotency-Key", path = "id", required)]`, a bare name is a
/// query or form parameter. An absent value is an empty part, or an error with `required`. The
/// service needs a `LockRequestLayer`. Below `#[redis_lock]` this attribute needs no import.
#[proc_macro_attribute]
pub fn lock_request(values: TokenStream, item: TokenStream) -> TokenStream {
    function::rewrite_function(item.into(), |function| {
        order::defer_request(values.into(), function)
    })
    .into()
}

/// Derives `RedisLockable`, so that different values give different keys.
///
/// | on | the key is |
/// |---|---|
/// | a newtype | the key of its field |
/// | a struct | its fields in order, joined and escaped like the parts of a key |
/// | an enum | the variant's name, then its fields |
///
/// If some fields of a struct or variant have `#[lock_param]`, only those are used. A field adds
/// its `RedisLockable` key, or else its `Display`. For a renamed dependency, write
/// `#[lock_param(crate = path)]` on the type.
#[proc_macro_derive(RedisLockable, attributes(lock_param))]
pub fn derive_lockable(item: TokenStream) -> TokenStream {
    let expansion = syn::parse(item).and_then(derive::expand_derive);
    expansion.unwrap_or_else(syn::Error::into_compile_error).into()
}

#[doc(hidden)]
#[proc_macro_attribute]
pub fn expand_outermost(_: TokenStream, item: TokenStream) -> TokenStream {
    function::rewrite_function(item.into(), |function| order::expand_locks(Vec::new(), function))
        .into()
}
