//! The values of one `#[lock_request(...)]`.

use syn::parse::ParseStream;
use syn::{Attribute, Error, Ident, LitStr, Meta, Result, Token};

use crate::options::parse_separator;

const USAGE: &str =
    "write a parameter's name in quotes, `header = \"...\"`, `path = \"...\"` or `required`";

pub struct RequestValue {
    /// The variant of `Source`.
    pub source: &'static str,
    pub name: LitStr,
    pub required: bool,
}

pub fn parse_request_values(attribute: &Attribute) -> Result<Vec<RequestValue>> {
    let values = match &attribute.meta {
        Meta::List(list) => list.parse_args_with(parse_list)?,
        _ => Vec::new(),
    };
    if values.is_empty() {
        let message =
            "#[lock_request] names no value; write it as in `#[lock_request(\"order_id\")]`";
        return Err(Error::new_spanned(attribute, message));
    }
    Ok(values)
}

fn parse_list(input: ParseStream<'_>) -> Result<Vec<RequestValue>> {
    let (mut values, mut required) = (Vec::new(), false);
    while !input.is_empty() {
        if input.peek(LitStr) {
            values.push(("Parameter", input.parse::<LitStr>()?));
        } else {
            let keyword: Ident = input.parse().map_err(|error| Error::new(error.span(), USAGE))?;
            let has_value = input.parse::<Option<Token![=]>>()?.is_some();
            match (keyword.to_string().as_str(), has_value) {
                ("required", false) => required = true,
                ("header", true) => values.push(("Header", validate_header_name(input.parse()?)?)),
                ("path", true) => values.push(("Path", input.parse()?)),
                _ => return Err(Error::new(keyword.span(), USAGE)),
            }
        }
        parse_separator(input)?;
    }
    if let Some((_, name)) = values.iter().find(|(_, name)| name.value().is_empty()) {
        let message = "the name is empty; write the name of a parameter, header or path segment";
        return Err(Error::new(name.span(), message));
    }
    Ok(values.into_iter().map(|(source, name)| RequestValue { source, name, required }).collect())
}

fn validate_header_name(name: LitStr) -> Result<LitStr> {
    if name.value().chars().all(|c| c.is_ascii_alphanumeric() || "!#$%&'*+-.^_`|~".contains(c)) {
        return Ok(name);
    }
    Err(Error::new(name.span(), "invalid header name; write it as in \"Idempotency-Key\""))
}
