//! The task-local request context, and the extraction of a key part from it.
//!
//! A key part must equal the value that the handler extracts. Where the two could differ, the
//! result is [`LockError::InvalidKey`].

use std::borrow::Cow;
use std::fmt;

use bytes::Bytes;

use crate::LockError;

tokio::task_local! {
    static CURRENT_REQUEST: RequestContext;
}

/// The URI and headers of a request, implemented on each framework's own types.
pub(crate) trait RequestHead: Send + Sync {
    fn get_query(&self) -> &str;

    fn get_header_values(&self, name: &str) -> Vec<&[u8]>;

    /// Returns each decoded value of the route segment `name`; nested routes can repeat a name.
    fn get_segment_values(&self, name: &str) -> Result<Vec<Cow<'_, str>>, LockError>;
}

/// A buffered urlencoded body, classified by how the handler decodes it.
#[cfg_attr(not(feature = "actix-web"), allow(dead_code))]
pub(crate) enum Form {
    /// The body is not an urlencoded form.
    Absent,
    Utf8(Bytes),
    /// In a charset such as ISO-8859-1, where only ASCII values decode as they do in UTF-8.
    AsciiCompatible(Bytes),
    /// Compressed, or in a charset that can change how the body splits into parameters.
    Undecodable,
}

impl Form {
    /// Returns the values of the parameter `name`, or `None` if the handler may decode others.
    fn get_values(&self, name: &str) -> Option<Vec<Cow<'_, str>>> {
        match self {
            Self::Absent => Some(Vec::new()),
            Self::Utf8(body) => Some(parse_parameter(body, name)),
            Self::AsciiCompatible(body) => Some(parse_parameter(body, name))
                .filter(|values| name.is_ascii() && values.iter().all(|value| value.is_ascii())),
            Self::Undecodable => None,
        }
    }
}

fn parse_parameter<'a>(urlencoded: &'a [u8], name: &str) -> Vec<Cow<'a, str>> {
    let pairs = form_urlencoded::parse(urlencoded);
    pairs.filter(|(key, _)| key == name).map(|(_, value)| value).collect()
}

/// The component of a request that contains a value.
#[derive(Clone, Copy)]
pub enum Source {
    /// The query or the form.
    Parameter,
    /// A header.
    Header,
    /// A route segment.
    Path,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Parameter => "parameter",
            Self::Header => "header",
            Self::Path => "route segment",
        })
    }
}

/// The data of one request that `#[lock_request]` can read.
pub(crate) struct RequestContext {
    pub head: Box<dyn RequestHead>,
    pub form: Form,
}

impl RequestContext {
    /// Makes this the current request while `handler` is polled.
    pub fn scope<F: Future>(self, handler: F) -> impl Future<Output = F::Output> {
        CURRENT_REQUEST.scope(self, handler)
    }

    pub fn scope_blocking<T>(self, handler: impl FnOnce() -> T) -> T {
        CURRENT_REQUEST.sync_scope(self, handler)
    }

    fn get_values(&self, source: Source, name: &str) -> Result<Vec<Cow<'_, str>>, LockError> {
        match source {
            Source::Parameter => {
                let mut values = self.form.get_values(name).ok_or_else(|| {
                    LockError::bad_input(format!(
                        "the parameter {name:?} cannot be decoded; send the form uncompressed and \
                         in UTF-8"
                    ))
                })?;
                values.extend(parse_parameter(self.head.get_query().as_bytes(), name));
                Ok(values)
            }
            Source::Header => {
                let values = self.head.get_header_values(name).into_iter();
                values
                    .map(|value| str::from_utf8(value).map(Cow::Borrowed))
                    .collect::<Result<_, _>>()
                    .map_err(|_| LockError::bad_input(format!("the header {name:?} is not UTF-8")))
            }
            Source::Path => self.head.get_segment_values(name),
        }
    }
}

/// Returns one value of the current request. An absent value is empty, unless `is_required`.
pub(crate) fn get_request_value(
    source: Source,
    name: &str,
    is_required: bool,
) -> Result<String, LockError> {
    let get_value = |context: &RequestContext| match &context.get_values(source, name)?[..] {
        [first, others @ ..] if others.iter().any(|other| other != first) => {
            Err(LockError::bad_input(format!(
                "the {source} {name:?} is given twice with different values"
            )))
        }
        [first, ..] if !first.is_empty() => Ok(first.to_string()),
        _ if is_required => Err(LockError::bad_input(format!("the {source} {name:?} is required"))),
        _ => Ok(String::new()),
    };
    CURRENT_REQUEST.try_with(get_value).unwrap_or_else(|_| {
        Err(LockError::bad_program(format!(
            "#[lock_request] reads the {source} {name:?} outside a request; add LockRequestLayer \
             to the service, and call the function from the handler's own task"
        )))
    })
}
