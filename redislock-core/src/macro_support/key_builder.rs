//! Builds a call's keys from its parts, and creates its request.
//!
//! The parts are trait objects, so this code is compiled once and not for each locked function.

use super::part::{Part, create_invalid_key_error};
use crate::client::with_default;
use crate::key::KeySetSize;
use crate::{Key, LockClient, LockError, LockRequest, RedisLockable};

/// Adds any number of parts or items to a key.
pub trait KeySource {
    fn add_to(&self, builder: &mut KeyBuilder) -> Result<(), LockError>;
}

impl<P: Part> KeySource for P {
    fn add_to(&self, builder: &mut KeyBuilder) -> Result<(), LockError> {
        builder.push_part(self)
    }
}

/// The generated code that follows a key path, or iterates for `each`.
pub struct KeyPath<F>(F);

impl<F: Fn(&mut KeyBuilder) -> Result<(), LockError>> KeyPath<F> {
    pub fn new(traverse: F) -> Self {
        Self(traverse)
    }
}

impl<F: Fn(&mut KeyBuilder) -> Result<(), LockError>> KeySource for KeyPath<F> {
    fn add_to(&self, builder: &mut KeyBuilder) -> Result<(), LockError> {
        self.0(builder)
    }
}

/// A part that is kept until the keys of all items are built.
struct RenderedPart {
    text: String,
    has_empty_field: bool,
}

impl RenderedPart {
    fn new(part: &dyn Part) -> Result<Self, LockError> {
        let (mut text, mut has_empty_field) = (String::new(), false);
        part.read_value(&mut |value| has_empty_field = value.__write_key(&mut text))?;
        Ok(Self { text, has_empty_field })
    }
}

impl RedisLockable for RenderedPart {
    fn key(&self) -> String {
        self.text.clone()
    }

    fn __write_key(&self, text: &mut String) -> bool {
        text.push_str(&self.text);
        self.has_empty_field
    }
}

pub struct KeyBuilder {
    /// The key up to the first `each` argument.
    base_key: Key,
    /// The items of all `each` arguments. Each produces one key.
    items: Vec<RenderedPart>,
    items_size: KeySetSize,
    /// The length of `items` when the current `each` argument began.
    first_item_index: usize,
    /// The parts after the first `each` argument.
    trailing_parts: Vec<RenderedPart>,
}

impl KeyBuilder {
    pub fn push_part(&mut self, part: &dyn Part) -> Result<(), LockError> {
        if self.items.is_empty() {
            return part.read_value(&mut |value| self.base_key.push_part(value));
        }
        self.trailing_parts.push(RenderedPart::new(part)?);
        Ok(())
    }

    pub fn push_item(&mut self, item: &dyn Part, label: &str) -> Result<(), LockError> {
        let item = RenderedPart::new(item)?;
        self.items_size.add_key(item.text.len(), label)?;
        self.items.push(item);
        Ok(())
    }

    /// Ends the `each` argument `label`, which must have given an item.
    pub fn end_items(&mut self, label: &str) -> Result<(), LockError> {
        if self.items.len() == self.first_item_index {
            return Err(create_invalid_key_error(label, "has no item"));
        }
        self.first_item_index = self.items.len();
        Ok(())
    }

    fn into_request(self, client: &LockClient, labels: &str) -> LockRequest {
        if self.items.is_empty() {
            return client.request([self.base_key], labels);
        }
        let build_key = |item| {
            let parts = std::iter::once(item).chain(&self.trailing_parts);
            parts.fold(self.base_key.clone(), Key::part)
        };
        client.request(self.items.iter().map(build_key), labels)
    }
}

/// Creates the request for a key with parts. `labels` names `sources` in errors.
pub fn create_request(
    client: Option<&LockClient>,
    name: &'static str,
    suffix: &'static str,
    labels: &str,
    sources: &[&dyn KeySource],
) -> LockRequest {
    let mut builder = KeyBuilder {
        base_key: Key::with_name_and_suffix(name.into(), suffix),
        items: Vec::new(),
        items_size: KeySetSize::default(),
        first_item_index: 0,
        trailing_parts: Vec::new(),
    };
    match sources.iter().try_for_each(|source| source.add_to(&mut builder)) {
        Ok(()) => with_client(client, |client| builder.into_request(client, labels)),
        Err(error) => LockRequest::new(Err(error)),
    }
}

/// Creates the request for the `key` option.
pub fn create_verbatim_request(client: Option<&LockClient>, key: String) -> LockRequest {
    with_client(client, |client| client.request([Key::from(key)], "`key`"))
}

fn with_client(
    client: Option<&LockClient>,
    create: impl FnOnce(&LockClient) -> LockRequest,
) -> LockRequest {
    match client {
        Some(client) => create(client),
        None => with_default(create).unwrap_or_else(|error| LockRequest::new(Err(error))),
    }
}
