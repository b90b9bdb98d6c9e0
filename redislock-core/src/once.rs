//! The encoding of `once`: a body's stored value, and a call's fingerprint.

use std::borrow::Cow;
use std::sync::Arc;

use ciborium::Value;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use crate::error::LockError;
use crate::protocol::OnceResult;
use crate::telemetry::{self, IncidentKind};

/// The output of a `once` body: a `Result` whose `Ok` value can be stored.
#[diagnostic::on_unimplemented(
    message = "`once` cannot store the result `{Self}`",
    label = "duplicates get this result from Redis",
    note = "return `Result<T, E>` with `T: Serialize + DeserializeOwned`"
)]
pub trait OnceOutput {
    type Value: Serialize + DeserializeOwned;

    fn get_value(&self) -> Option<&Self::Value>;
    fn from_value(value: Self::Value) -> Self;
}

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned, E> OnceOutput for Result<T, E> {
    type Value = T;

    fn get_value(&self) -> Option<&T> {
        self.as_ref().ok()
    }

    fn from_value(value: T) -> Self {
        Ok(value)
    }
}

/// The value that an earlier `once` call stored.
pub struct StoredValue {
    /// The lock's name, for telemetry.
    name: Cow<'static, str>,
    key: Arc<str>,
    json: Arc<str>,
}

impl StoredValue {
    pub(crate) fn new(name: Cow<'static, str>, key: Arc<str>, json: Arc<str>) -> Self {
        Self { name, key, json }
    }

    pub fn decode_value<T: DeserializeOwned>(&self) -> Result<T, LockError> {
        serde_json::from_str(&self.json).map_err(|error| {
            let reason = format!("it succeeded, but its stored value cannot be decoded: {error}");
            let error = LockError::unfinished(&self.key, &reason);
            telemetry::report_incident(IncidentKind::AcquireFailed, &self.name, &self.key, &error);
            error
        })
    }
}

/// `json` is `None` for a body that returned `Err`.
pub(crate) fn create_result(
    json: Option<serde_json::Result<String>>,
    max_size: usize,
) -> OnceResult {
    let problem = match json {
        None => return OnceResult::Failed,
        Some(Ok(json)) if json.len() <= max_size => return OnceResult::Value(json.into()),
        Some(Ok(json)) => format!("has {} bytes, over max_result_size={max_size}", json.len()),
        Some(Err(error)) => format!("cannot be serialized: {error}"),
    };
    OnceResult::Unstorable(format!("it succeeded, but its value {problem}").into())
}

/// The SHA-256 digest of the value's CBOR encoding, with each map sorted by its encoded keys.
/// Records outlive a release, so this encoding must never change.
pub(crate) fn compute_fingerprint(value: &(impl Serialize + ?Sized)) -> Result<String, String> {
    let mut value = Value::serialized(value).map_err(|error| error.to_string())?;
    sort_maps(&mut value);
    Ok(Sha256::digest(encode_value(&value)).iter().map(|byte| format!("{byte:02x}")).collect())
}

fn sort_maps(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(sort_maps),
        Value::Tag(_, item) => sort_maps(item),
        Value::Map(entries) => {
            entries.iter_mut().flat_map(|(key, item)| [key, item]).for_each(sort_maps);
            entries.sort_by_cached_key(|(key, _)| encode_value(key));
        }
        _ => {}
    }
}

fn encode_value(value: &Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    // Neither a `Value` nor a `Vec` can fail.
    let _ = ciborium::into_writer(value, &mut bytes);
    bytes
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, HashMap};

    use super::*;

    #[test]
    fn a_fingerprint_ignores_map_order_and_accepts_any_key_type() {
        let entries = || (0..50_u128).map(|index| ((index << 100, "key"), index));
        let sorted = compute_fingerprint(&BTreeMap::from_iter(entries())).unwrap();
        assert_eq!(compute_fingerprint(&entries().collect::<HashMap<_, _>>()).unwrap(), sorted);
        assert_ne!(compute_fingerprint(&BTreeMap::from_iter(entries().skip(1))).unwrap(), sorted);
    }

    #[test]
    fn the_fingerprint_encoding_is_stable() {
        // The digest of the CBOR bytes 82 19 07 cf 63 45 55 52.
        assert_eq!(
            compute_fingerprint(&(1999, "EUR")).unwrap(),
            "586c105f364ebb8ba70f2cfca3dfd7e539c4f6cc7aa602b57899cac6de3a7e19"
        );
    }
}
