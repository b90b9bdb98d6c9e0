//! Merges files and environment variables into a [`Config`], through one table of fields.

use std::fmt;

use serde::de::{self, Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::Value;

use self::Kind::{Identifier, Message, Password, Scalar};
use super::schema::Config;
use super::value::{
    parse_bool, parse_interop, parse_lease, parse_replicas, parse_restart_grace, parse_size,
    parse_timeout,
};
use crate::LockError;

const VARIABLE_PREFIX: &str = "REDIS_LOCK_";

/// The syntax that a field's value has.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// A number, a Boolean or a keyword.
    Scalar,
    /// A name, a path or a URL, in which every character is significant.
    Identifier,
    /// Like `Identifier`, but surrounding spaces are significant too.
    Password,
    /// Free text.
    Message,
}

type Setter = fn(&mut Config, &str) -> Result<(), String>;

struct Field {
    name: &'static str,
    kind: Kind,
    setter: Setter,
}

#[rustfmt::skip]
const FIELDS: [Field; 19] = [
    Field::new("url", Identifier, |config, text| set(&mut config.url, Ok(text))),
    Field::new("prefix", Identifier, |config, text| set(&mut config.prefix, Ok(text))),
    Field::new("timeout", Scalar, |config, text| set(&mut config.timeout, parse_timeout(text))),
    Field::new("live_time", Scalar, |config, text| set(&mut config.live_time, parse_lease(text))),
    Field::new("default_error", Message, |config, text| set(&mut config.default_error, Ok(text))),
    Field::new("command_timeout", Scalar, |config, text| set(&mut config.command_timeout, parse_timeout(text))),
    Field::new("replicas", Scalar, |config, text| set(&mut config.replicas, parse_replicas(text))),
    Field::new("allow_eviction", Scalar, |config, text| set(&mut config.allow_eviction, parse_bool(text))),
    Field::new("interop", Scalar, |config, text| set(&mut config.interop, parse_interop(text))),
    Field::new("restart_grace", Scalar, |config, text| set(&mut config.restart_grace, parse_restart_grace(text))),
    Field::new("max_result_size", Scalar, |config, text| set(&mut config.max_result_size, parse_size(text))),
    Field::new("username", Identifier, |config, text| set_optional(&mut config.username, text)),
    Field::new("password", Password, |config, text| set_optional(&mut config.password, text)),
    Field::new("password_file", Identifier, |config, text| set_optional(&mut config.password_file, text)),
    Field::new("sentinel_username", Identifier, |config, text| set_optional(&mut config.sentinel_username, text)),
    Field::new("sentinel_password", Password, |config, text| set_optional(&mut config.sentinel_password, text)),
    Field::new("tls.ca_file", Identifier, |config, text| set_optional(&mut config.tls.ca_file, text)),
    Field::new("tls.cert_file", Identifier, |config, text| set_optional(&mut config.tls.cert_file, text)),
    Field::new("tls.key_file", Identifier, |config, text| set_optional(&mut config.tls.key_file, text)),
];

fn set<T>(field: &mut T, value: Result<impl Into<T>, String>) -> Result<(), String> {
    value.map(|value| *field = value.into())
}

fn set_optional<T: for<'a> From<&'a str>>(field: &mut Option<T>, text: &str) -> Result<(), String> {
    set(field, Ok((!text.is_empty()).then(|| T::from(text))))
}

impl Field {
    const fn new(name: &'static str, kind: Kind, setter: Setter) -> Self {
        Self { name, kind, setter }
    }

    fn find_by_name(name: &str) -> Option<&'static Self> {
        let name = normalize_name(name);
        FIELDS.iter().find(|field| normalize_name(field.name) == name)
    }

    fn merge_text(&self, config: &mut Config, text: &str) -> Result<(), String> {
        // A secret that was created from a file or by `echo` ends with a line break.
        let text =
            if self.kind == Password { text.trim_end_matches(['\r', '\n']) } else { text.trim() };
        (self.setter)(config, text)
    }

    fn merge_variable(&self, config: &mut Config, text: &str) -> Result<(), String> {
        // Deployment tools write an unset variable as an empty one. An empty prefix is valid.
        if text.trim().is_empty() && self.name != "prefix" {
            return Ok(());
        }
        if self.kind != Message && is_quoted(text.trim()) {
            return Err(
                "the value is enclosed in quotes, which `docker run --env-file` and similar \
                        tools do not strip; remove the quotes"
                    .into(),
            );
        }
        if self.kind == Identifier && (text.contains(" #") || text.contains("\t#")) {
            return Err(
                "the value contains a # comment, which `docker run --env-file` and similar \
                        tools do not strip; move the comment to its own line"
                    .into(),
            );
        }
        self.merge_text(config, text)
    }

    fn merge_value(&self, config: &mut Config, value: &Value) -> Result<(), String> {
        match value {
            Value::Null => Ok(()),
            Value::String(text) => self.merge_text(config, text),
            Value::Array(_) | Value::Object(_) => Err("expected a string or a number".into()),
            // The file's parser has already turned `4711.50` into 4711.5, and `007` into 7.
            _ if matches!(self.kind, Identifier | Password) => {
                Err("expected a string, found a number or a Boolean; enclose the value in quotes"
                    .into())
            }
            _ => self.merge_text(config, &value.to_string()),
        }
    }
}

/// Removes the separators and the letter case from `name`.
fn normalize_name(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

fn is_quoted(text: &str) -> bool {
    [('"', '"'), ('\'', '\''), ('“', '”'), ('‘', '’')].into_iter().any(|(opening, closing)| {
        text.strip_prefix(opening).is_some_and(|remainder| remainder.ends_with(closing))
    })
}

impl Config {
    /// Returns the defaults, overridden by the `REDIS_LOCK_*` variables.
    ///
    /// # Errors
    /// [`LockError::Config`] names a variable whose value is invalid.
    pub fn from_env() -> Result<Self, LockError> {
        Self::default().merge_env()
    }

    /// Overrides this configuration with the `REDIS_LOCK_*` variables.
    ///
    /// # Errors
    /// [`LockError::Config`] names a variable whose value is invalid.
    pub fn merge_env(mut self) -> Result<Self, LockError> {
        let mut variables: Vec<_> = std::env::vars_os().collect();
        // If two variables name one field, the upper-case one is merged last and takes precedence.
        variables.sort_by(|a, b| b.0.cmp(&a.0));
        for (name, value) in variables {
            let name = name.to_string_lossy();
            // Kubernetes and `redislock run` set other variables with this prefix.
            let Some(field) =
                name.to_uppercase().strip_prefix(VARIABLE_PREFIX).and_then(Field::find_by_name)
            else {
                continue;
            };
            value
                .to_str()
                .ok_or_else(|| "the value is not UTF-8".to_owned())
                .and_then(|text| field.merge_variable(&mut self, text))
                .map_err(|cause| LockError::config(format!("{name}: {cause}")))?;
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Config {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ConfigVisitor::default())
    }
}

#[derive(Default)]
struct ConfigVisitor {
    config: Config,
    merged_fields: Vec<&'static str>,
}

impl ConfigVisitor {
    fn merge_entry(&mut self, key: &str, value: &Value) -> Result<(), String> {
        if normalize_name(key) == "tls" {
            return match value {
                Value::Object(entries) => entries.iter().try_for_each(|(name, value)| {
                    self.merge_entry(&format!("{key}.{name}"), value)
                }),
                Value::Null => Ok(()),
                _ => Err(format!("{key}: expected a table of files; a rediss:// URL enables TLS")),
            };
        }
        let Some(field) = Field::find_by_name(key) else {
            let field_names = FIELDS.map(|field| field.name).join(", ");
            return Err(format!("unknown setting {key:?}; expected one of {field_names}"));
        };
        if self.merged_fields.contains(&field.name) {
            return Err(format!("{key}: {} is set twice", field.name));
        }
        self.merged_fields.push(field.name);
        field.merge_value(&mut self.config, value).map_err(|cause| format!("{key}: {cause}"))
    }
}

impl<'de> Visitor<'de> for ConfigVisitor {
    type Value = Config;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a lock configuration table")
    }

    // serde's default message would quote the string, which is likely a URL with a password.
    fn visit_str<E: de::Error>(self, _: &str) -> Result<Config, E> {
        Err(E::invalid_type(de::Unexpected::Other("string"), &self))
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Config, A::Error> {
        while let Some((key, value)) = map.next_entry::<String, Value>()? {
            self.merge_entry(&key, &value).map_err(de::Error::custom)?;
        }
        Ok(self.config)
    }
}
