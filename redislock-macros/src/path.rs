//! Key paths such as `"user.id()"`, `"tags['x-id']"`, `"items[0].1"` and `"lines[*].sku"`.

use std::fmt;

use proc_macro2::Span;
use syn::ext::IdentExt;
use syn::{Error, Ident, Index, LitStr, Result};

pub enum Step {
    /// A struct's field or a map's key.
    Name(Ident),
    TupleField(Index),
    Getter(Ident),
    MapKey(String),
    Index(usize),
    /// `[*]`: every item of a collection.
    Wildcard,
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => write!(f, ".{}", name.unraw()),
            Self::TupleField(field) => write!(f, ".{}", field.index),
            Self::Getter(name) => write!(f, ".{}()", name.unraw()),
            Self::MapKey(key) => write!(f, "['{key}']"),
            Self::Index(index) => write!(f, "[{index}]"),
            Self::Wildcard => f.write_str("[*]"),
        }
    }
}

pub struct KeyPath {
    pub steps: Vec<Step>,
    pub span: Span,
}

impl KeyPath {
    /// Creates the path of the argument itself.
    pub fn empty(span: Span) -> Self {
        Self { steps: Vec::new(), span }
    }

    pub fn parse(literal: &LitStr) -> Result<Self> {
        let (text, mut path) = (literal.value(), Self::empty(literal.span()));
        let mut rest = text.trim();
        loop {
            let Some((step, after_step)) = parse_step(rest, path.steps.is_empty(), path.span)
            else {
                let problem = if rest.is_empty() {
                    "is empty".into()
                } else {
                    format!("is invalid at `{rest}`")
                };
                let examples =
                    r#""user.id", "user.id()", "tags['x-id']", "items[0]" or "lines[*].sku""#;
                let message = format!("the path {problem}; write it as in {examples}");
                return Err(Error::new(path.span, message));
            };
            path.steps.push(step);
            rest = after_step.trim_start();
            if rest.is_empty() {
                return Ok(path);
            }
        }
    }

    pub fn has_wildcard(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::Wildcard))
    }
}

/// Returns the first step of `text`, and the text after it.
fn parse_step(text: &str, is_first: bool, span: Span) -> Option<(Step, &str)> {
    if let Some(subscript) = text.strip_prefix('[').map(str::trim_start) {
        let Some(quote) = subscript.chars().next().filter(|c| ['\'', '"'].contains(c)) else {
            let (index, rest) = subscript.split_once(']')?;
            let step = match index.trim() {
                "*" => Step::Wildcard,
                index => Step::Index(index.parse().ok()?),
            };
            return Some((step, rest));
        };
        let (key, rest) = subscript[1..].split_once(quote)?;
        return Some((Step::MapKey(key.to_owned()), rest.trim_start().strip_prefix(']')?));
    }
    let text = if is_first { text } else { text.strip_prefix('.')?.trim_start() };
    let text = text.strip_prefix("r#").unwrap_or(text);
    let (word, rest) = text.split_at(crate::names::split_words(text).next()?.len());
    if let Ok(index) = word.parse() {
        return Some((Step::TupleField(Index { index, span }), rest));
    }
    if ["_", "self", "Self", "super", "crate"].contains(&word) {
        return None;
    }
    let mut name =
        syn::parse_str::<Ident>(word).or_else(|_| syn::parse_str(&format!("r#{word}"))).ok()?;
    name.set_span(span);
    Some(match rest.strip_prefix("()") {
        Some(rest) => (Step::Getter(name), rest),
        None => (Step::Name(name), rest),
    })
}
