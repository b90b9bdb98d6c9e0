//! One part of a key: the value at the end of a key path, or a value of the HTTP request.

use std::fmt::{Display, Write};

use serde_json::{Number, Value};

use crate::http_request::{Source, get_request_value};
use crate::key::render_key;
use crate::{LockError, RedisLockable};

/// Receives the value of a valid part.
pub type Consumer<'a> = &'a mut dyn FnMut(&dyn RedisLockable);

/// A key part, which may be invalid.
pub trait Part {
    /// Passes the part's value to `consume`, or returns [`LockError::InvalidKey`].
    fn read_value(&self, consume: Consumer<'_>) -> Result<(), LockError>;
}

/// A value on a key path.
pub struct PathValue<'a, T: ?Sized> {
    /// `None` if the value is inside an `Option` that is `None`.
    pub(super) value: Option<&'a T>,
    /// The path up to this value, for errors.
    pub(super) label: &'static str,
}

impl<'a, T: ?Sized> PathValue<'a, T> {
    pub(super) fn get_value(&self) -> Result<&'a T, LockError> {
        self.value.ok_or_else(|| create_invalid_key_error(self.label, "is None"))
    }
}

pub(super) fn create_invalid_key_error(label: &str, problem: &str) -> LockError {
    LockError::bad_input(format!("{label} {problem}"))
}

/// A type that is a key part without its `Display`.
pub trait Leaf {
    /// Passes the value to `consume`, or returns why it is not a valid part.
    fn read_leaf(&self, consume: Consumer<'_>) -> Result<(), &'static str>;
}

impl<T: RedisLockable + ?Sized> Leaf for T {
    fn read_leaf(&self, consume: Consumer<'_>) -> Result<(), &'static str> {
        consume(&self);
        Ok(())
    }
}

impl Leaf for Value {
    fn read_leaf(&self, consume: Consumer<'_>) -> Result<(), &'static str> {
        match self {
            Self::String(text) => text.read_leaf(consume),
            Self::Bool(value) => value.read_leaf(consume),
            Self::Number(number) => number.read_leaf(consume),
            Self::Null => Err("is null"),
            Self::Array(_) | Self::Object(_) => {
                Err("is a JSON object or array, which cannot be a key part")
            }
        }
    }
}

/// Every spelling of a number produces the same part: `700`, `700.0` and `7e2` are `700`.
impl Leaf for Number {
    fn read_leaf(&self, consume: Consumer<'_>) -> Result<(), &'static str> {
        /// From here on, several integers round to one `f64`.
        const MIN_INEXACT: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;

        if let Some(integer) = self.as_i128() {
            return integer.read_leaf(consume);
        }
        match self.as_f64().filter(|float| float.abs() < MIN_INEXACT) {
            Some(float) if float.fract() == 0.0 => float.read_leaf(consume),
            Some(float) => Value::from(float).to_string().read_leaf(consume),
            None => Err("is a floating-point JSON number of 2^53 or more, which is inexact"),
        }
    }
}

/// A part whose type is a [`Leaf`].
pub struct LeafPart<'a, T: ?Sized>(pub(super) PathValue<'a, T>);

impl<T: Leaf + ?Sized> Part for LeafPart<'_, T> {
    fn read_value(&self, consume: Consumer<'_>) -> Result<(), LockError> {
        let result = self.0.get_value()?.read_leaf(consume);
        result.map_err(|problem| create_invalid_key_error(self.0.label, problem))
    }
}

/// The probe's remaining steps are no-ops on a value that it has already resolved.
impl<T: ?Sized> LeafPart<'_, T> {
    pub fn unwrap_option(&self) -> &Self {
        self
    }

    pub fn strip_pointers(&self) -> &Self {
        self
    }

    pub fn to_key_part(&self) -> &Self {
        self
    }

    /// Returns a field of `#[derive(RedisLockable)]`, whose key cannot fail.
    pub fn to_key_field(&self) -> impl RedisLockable
    where
        T: RedisLockable,
    {
        KeyWriter(|text: &mut String| self.0.value.is_none_or(|value| value.__write_key(text)))
    }
}

/// A part that is its value's `Display` output.
pub struct DisplayPart<'a, T: ?Sized>(pub(super) PathValue<'a, T>);

impl<T: Display + ?Sized> DisplayPart<'_, T> {
    /// Returns a field of `#[derive(RedisLockable)]`, whose key cannot fail.
    pub fn to_key_field(&self) -> impl RedisLockable {
        KeyWriter(|text: &mut String| {
            self.0.value.is_none_or(|value| value.to_string().__write_key(text))
        })
    }
}

impl<T: Display + ?Sized> Part for DisplayPart<'_, T> {
    fn read_value(&self, consume: Consumer<'_>) -> Result<(), LockError> {
        let mut text = String::new();
        write!(text, "{}", self.0.get_value()?).map_err(|_| {
            LockError::bad_program(format!("the `Display` of {} returned an error", self.0.label))
        })?;
        consume(&text);
        Ok(())
    }
}

impl<P: Part> Part for &P {
    fn read_value(&self, consume: Consumer<'_>) -> Result<(), LockError> {
        P::read_value(self, consume)
    }
}

struct KeyWriter<F>(F);

impl<F: Fn(&mut String) -> bool> RedisLockable for KeyWriter<F> {
    fn key(&self) -> String {
        render_key(self)
    }

    fn __write_key(&self, text: &mut String) -> bool {
        self.0(text)
    }
}

/// A value of `#[lock_request]`.
pub struct RequestPart {
    pub source: Source,
    pub name: &'static str,
    pub required: bool,
}

impl Part for RequestPart {
    fn read_value(&self, consume: Consumer<'_>) -> Result<(), LockError> {
        consume(&get_request_value(self.source, self.name, self.required)?);
        Ok(())
    }
}
