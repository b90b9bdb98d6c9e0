//! Makes the lock the outermost wrapper. Attributes expand from the top, so the last one to expand
//! wraps the others. This crate's attributes therefore move to the end of the list.

use proc_macro2::{Span, TokenStream};
use quote::ToTokens;
use syn::{Error, Result, parse_quote};

use crate::attribute::has_name;
use crate::function::Function;
use crate::model::Model;
use crate::options::Options;
use crate::{expand, validate};

/// Expands the first `#[redis_lock]`, or defers it if another attribute may wrap the body.
pub fn expand_or_defer(tokens: TokenStream, mut function: Function) -> Result<TokenStream> {
    let options = Options::parse(tokens.clone(), Span::call_site())?;
    let mut deferred = function.take_attributes("redis_lock");
    deferred.extend(function.take_attributes("lock_request"));
    if function.attributes.iter().all(|attribute| has_name(attribute.path(), "doc")) {
        function.attributes.extend(deferred);
        return expand_locks(vec![options], function);
    }
    let crate_path = options.get_crate_path();
    function.attributes.push(parse_quote!(#[#crate_path::__private::expand_outermost]));
    function.attributes.push(parse_quote!(#[redis_lock(#tokens)]));
    function.attributes.extend(deferred);
    Ok(function.into_token_stream())
}

/// Expands `outer_locks`, followed by the `#[redis_lock]` attributes that `function` still has.
pub fn expand_locks(outer_locks: Vec<Options>, function: Function) -> Result<TokenStream> {
    let model = Model::new(outer_locks, function)?;
    validate::validate_model(&model)?;
    Ok(expand::expand_function(model))
}

/// Moves a `#[lock_request]` from above `#[redis_lock]` to below it.
pub fn defer_request(values: TokenStream, mut function: Function) -> Result<TokenStream> {
    if !function.attributes.iter().any(|attribute| has_name(attribute.path(), "redis_lock")) {
        let message =
            "#[lock_request] only adds parts to a key; add #[redis_lock] to this function";
        return Err(Error::new(Span::call_site(), message));
    }
    let following = function.take_attributes("lock_request");
    function.attributes.push(parse_quote!(#[lock_request(#values)]));
    function.attributes.extend(following);
    Ok(function.into_token_stream())
}
