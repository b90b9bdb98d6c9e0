//! Lock keys: how a name, parts and a suffix are encoded, and the limits on the result.

use std::borrow::Cow;
use std::fmt::{self, NumBuffer, Write};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::LockError;

/// Occurs in the names of the library's internal keys, so it is refused in users' keys.
pub(crate) const RESERVED_MARKER: &str = "~redislock~";

const MAX_KEY_BYTES: usize = 16 * 1024;
const MAX_KEY_COUNT: usize = 10_000;
const MAX_TOTAL_KEY_BYTES: usize = 4 * 1024 * 1024;

/// A value that identifies a resource. Equal resources must give equal keys in every process.
///
/// It is implemented for numbers, strings and tuples, and can be
/// [derived](derive@crate::RedisLockable).
///
/// # Examples
///
/// Lock an email address regardless of its case:
///
/// ```
/// use redislock_core::{Key, RedisLockable};
///
/// struct Email(String);
///
/// impl RedisLockable for Email {
///     fn key(&self) -> String {
///         self.0.to_lowercase()
///     }
/// }
///
/// let key = Key::new("signup").part(Email("Li@Example.com".into()));
/// assert_eq!(key.to_string(), "signup_li@example.com");
/// ```
///
/// Derive a key from the fields that identify a value:
///
/// ```
/// use redislock_core::RedisLockable;
///
/// #[derive(RedisLockable)]
/// struct Account {
///     #[lock_param]
///     bank: u16,
///     #[lock_param]
///     number: u64,
///     balance: i64,
/// }
///
/// assert_eq!(Account { bank: 7, number: 42, balance: 0 }.key(), "7_42");
/// assert_eq!(("eu_1", 42).key(), "eu%5F1_42");
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be part of a lock key",
    label = "no key for this value",
    note = "derive or implement `RedisLockable` for it, implement `Display`, or select a field with `#[lock_param(\"id\")]`",
    note = "for one key per item of a collection, write `#[lock_param(each)]` or `#[lock_param(each = \"lines[*].sku\")]`",
    note = "a generic type must be bounded by `RedisLockable`, so that one value never has two keys"
)]
pub trait RedisLockable {
    /// Returns this value's part of the key.
    fn key(&self) -> String;

    /// Appends [`key`](Self::key) to `text`. Returns whether it, or one of its fields, is empty.
    #[doc(hidden)]
    fn __write_key(&self, text: &mut String) -> bool {
        self.key().__write_key(text)
    }
}

/// Implements `key` for a type that implements `__write_key`.
pub fn render_key(value: &(impl RedisLockable + ?Sized)) -> String {
    let mut text = String::new();
    value.__write_key(&mut text);
    text
}

/// Appends the key of a tuple, a struct or an enum's `variant` to `text`, encoding `fields` like
/// the parts of a [`Key`]. Returns whether a field is empty.
pub fn write_fields(
    text: &mut String,
    variant: Option<&str>,
    fields: &[&dyn RedisLockable],
) -> bool {
    if let Some(variant) = variant {
        // Escaped even without fields, so that the variant `A_b` differs from `A("b")`.
        let start = text.len();
        text.push_str(variant);
        escape_from(text, start);
    }
    let mut has_empty_field = false;
    for (index, field) in fields.iter().enumerate() {
        if index > 0 || variant.is_some() {
            text.push('_');
        }
        let start = text.len();
        has_empty_field |= field.__write_key(text);
        if index + 1 < fields.len() {
            escape_from(text, start);
        }
    }
    has_empty_field
}

/// Percent-encodes `%` and the separator `_` in `text[start..]`.
fn escape_from(text: &mut String, start: usize) {
    if text[start..].contains(['%', '_']) {
        let escaped = text[start..].replace('%', "%25").replace('_', "%5F");
        text.replace_range(start.., &escaped);
    }
}

macro_rules! impl_lockable {
    ($($type:ty),+ => |$value:ident, $text:ident| $write:expr) => {$(
        #[diagnostic::do_not_recommend]
        impl RedisLockable for $type {
            fn key(&self) -> String {
                render_key(self)
            }

            fn __write_key(&self, $text: &mut String) -> bool {
                let ($value, start) = (self, $text.len());
                let _ = $write;
                $text.len() == start
            }
        }
    )+};
}

impl_lockable!(str, String, Cow<'_, str> => |value, text| text.write_str(value));
impl_lockable!(bool, char => |value, text| write!(text, "{value}"));
// Adding zero converts -0.0 to 0.0, which it equals.
impl_lockable!(f32, f64 => |value, text| write!(text, "{}", value + 0.0));
impl_lockable!(
    u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize
        => |value, text| text.write_str(value.format_into(&mut NumBuffer::new()))
);

macro_rules! impl_lockable_for_pointers {
    ($($type:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<T: RedisLockable + ?Sized> RedisLockable for $type {
            fn key(&self) -> String {
                T::key(self)
            }

            fn __write_key(&self, text: &mut String) -> bool {
                T::__write_key(self, text)
            }
        }
    )*};
}

impl_lockable_for_pointers!(&T, &mut T, Box<T>, Rc<T>, Arc<T>, Pin<Box<T>>);

/// Implements the trait for the tuple of all the given types, and for each of its suffixes.
macro_rules! impl_lockable_for_tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        #[diagnostic::do_not_recommend]
        impl<$first: RedisLockable, $($rest: RedisLockable),*> RedisLockable for ($first, $($rest),*) {
            fn key(&self) -> String {
                render_key(self)
            }

            #[expect(non_snake_case, reason = "each binding is named after its type parameter")]
            fn __write_key(&self, text: &mut String) -> bool {
                let ($first, $($rest),*) = self;
                write_fields(text, None, &[$first, $($rest),*])
            }
        }

        impl_lockable_for_tuples!($($rest)*);
    };
}

impl_lockable_for_tuples!(A B C D E F G H I J K L);

/// The key of a lock, without the prefix. It is encoded like the key of `#[redis_lock]`.
///
/// # Examples
///
/// Take the lock of an annotated function from other code:
///
/// ```
/// use redislock_core::{Key, LockError, redis_lock, testing};
///
/// #[redis_lock("order")]
/// fn pay(#[lock_param] region: &str, #[lock_param] id: u64) -> Result<(), LockError> {
///     Ok(())
/// }
///
/// let key = Key::new("order").part("eu_1").part(42);
/// assert_eq!(key.to_string(), "order_eu%5F1_42");
///
/// let client = testing::client();
/// let _guard = client.lock(key).acquire_blocking()?;
/// assert!(matches!(client.scope_blocking(|| pay("eu_1", 42)), Err(LockError::Busy { .. })));
/// # Ok::<(), LockError>(())
/// ```
///
/// A string converts to a key verbatim:
///
/// ```
/// assert_eq!(redislock_core::Key::from("daily_report").to_string(), "daily_report");
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Key {
    /// The label in metrics.
    pub(crate) name: Cow<'static, str>,
    text: String,
    /// The offset of the last part in `text`. That part is escaped only when another follows.
    last_part_start: Option<usize>,
    has_empty_part: bool,
    has_nonempty_part: bool,
    suffix: Cow<'static, str>,
}

impl Key {
    /// Starts a key with the lock's `name`, the attribute's `value`. An empty `name` is omitted.
    pub fn new(name: impl AsRef<str>) -> Self {
        Self::with_name_and_suffix(name.as_ref().to_owned().into(), "")
    }

    /// Adds a part. In every part but the last, `%` is written `%25` and `_` is written `%5F`.
    pub fn part(mut self, value: impl RedisLockable) -> Self {
        self.push_part(&value);
        self
    }

    /// Sets the end of the key.
    pub fn suffix(mut self, suffix: impl AsRef<str>) -> Self {
        self.suffix = suffix.as_ref().to_owned().into();
        self
    }

    pub(crate) fn with_name_and_suffix(name: Cow<'static, str>, suffix: &'static str) -> Self {
        let mut text = String::with_capacity(name.len() + 64);
        text.push_str(&name);
        Self { name, text, suffix: suffix.into(), ..Self::default() }
    }

    pub(crate) fn push_part(&mut self, part: &dyn RedisLockable) {
        if let Some(start) = self.last_part_start {
            escape_from(&mut self.text, start);
        }
        if self.has_name_or_part() {
            self.text.push('_');
        }
        let start = self.text.len();
        self.last_part_start = Some(start);
        self.has_empty_part |= part.__write_key(&mut self.text);
        self.has_nonempty_part |= self.text.len() > start;
    }

    fn has_name_or_part(&self) -> bool {
        self.last_part_start.is_some() || !self.text.is_empty()
    }

    fn get_segments(&self) -> [&str; 3] {
        let separator = if self.has_name_or_part() && !self.suffix.is_empty() { "_" } else { "" };
        [&self.text, separator, &self.suffix]
    }

    /// Validates the key and returns it with `prefix`. `source` names its origin in errors.
    pub(crate) fn resolve(self, prefix: &str, source: &str) -> Result<Arc<str>, LockError> {
        let [text, separator, suffix] = self.get_segments();
        let full_key = [prefix, text, separator, suffix].concat();
        let byte_count = full_key.len();
        let all_parts_are_empty = self.last_part_start.is_some() && !self.has_nonempty_part;
        let problem = if byte_count == prefix.len() || all_parts_are_empty {
            "is empty".to_owned()
        } else if byte_count > MAX_KEY_BYTES {
            format!("is too long: it has {byte_count} bytes, and the limit is {MAX_KEY_BYTES}")
        } else if full_key.contains('~') && full_key.contains(RESERVED_MARKER) {
            format!("contains {RESERVED_MARKER:?}, which is reserved for internal keys")
        } else {
            return Ok(full_key.into());
        };
        Err(LockError::bad_input(format!("the key from {source} {problem}")))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.get_segments().concat())
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.get_segments().concat() == other.get_segments().concat()
    }
}

impl Eq for Key {}

impl From<String> for Key {
    fn from(text: String) -> Self {
        Self { text, ..Self::default() }
    }
}

impl<T: AsRef<str> + ?Sized> From<&T> for Key {
    fn from(text: &T) -> Self {
        text.as_ref().to_owned().into()
    }
}

impl From<&Key> for Key {
    fn from(key: &Key) -> Self {
        key.clone()
    }
}

/// The full Redis keys of one call, sorted and distinct.
pub(crate) struct KeySet {
    /// The label in metrics.
    pub name: Cow<'static, str>,
    pub keys: SmallVec<Arc<str>, 1>,
    /// Whether a key has an empty part, so that it may not identify one request.
    pub has_empty_part: bool,
}

impl KeySet {
    /// Validates `keys` and adds `prefix` to each. `source` names their origin in errors.
    pub fn resolve(
        keys: impl IntoIterator<Item = Key>,
        prefix: &str,
        source: &str,
    ) -> Result<Self, LockError> {
        let mut set = Self { name: "".into(), keys: SmallVec::new(), has_empty_part: false };
        let mut size = KeySetSize::default();
        for mut key in keys {
            set.name = std::mem::take(&mut key.name);
            set.has_empty_part |= key.has_empty_part;
            let full_key = key.resolve(prefix, source)?;
            size.add_key(full_key.len(), source)?;
            set.keys.push(full_key);
        }
        if set.keys.is_empty() {
            return Err(LockError::bad_input(format!("there is no item in {source}")));
        }
        set.keys.sort_unstable();
        set.keys.dedup();
        Ok(set)
    }
}

/// Enforces the limits of one call while its keys are built, before the rest is allocated.
#[derive(Default)]
pub(crate) struct KeySetSize {
    key_count: usize,
    byte_count: usize,
}

impl KeySetSize {
    pub fn add_key(&mut self, byte_count: usize, source: &str) -> Result<(), LockError> {
        self.key_count += 1;
        self.byte_count += byte_count;
        let limit = if self.key_count > MAX_KEY_COUNT {
            format!("{MAX_KEY_COUNT} keys")
        } else if self.byte_count > MAX_TOTAL_KEY_BYTES {
            format!("{MAX_TOTAL_KEY_BYTES} bytes in total")
        } else {
            return Ok(());
        };
        Err(LockError::bad_input(format!(
            "the keys from {source} exceed the limit of {limit} for one call"
        )))
    }
}
