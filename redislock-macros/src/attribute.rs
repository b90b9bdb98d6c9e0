//! Finds and removes attributes by name, also inside `cfg_attr`.

use proc_macro2::TokenStream;
use quote::quote;
use syn::parse::ParseStream;
use syn::punctuated::Punctuated;
use syn::{Attribute, FnArg, Meta, MetaList, Path, Result, Token};

/// An attribute, and the predicates of the `cfg_attr`s around it.
pub struct ConditionalAttribute {
    pub predicates: Vec<TokenStream>,
    pub meta: Meta,
}

pub fn has_name(path: &Path, name: &str) -> bool {
    path.segments.last().is_some_and(|segment| segment.ident == name)
}

pub fn take_attributes(attributes: &mut Vec<Attribute>, name: &str) -> Vec<Attribute> {
    attributes.extract_if(.., |attribute| has_name(attribute.path(), name)).collect()
}

pub fn get_attributes_mut(input: &mut FnArg) -> &mut Vec<Attribute> {
    match input {
        FnArg::Receiver(receiver) => &mut receiver.attrs,
        FnArg::Typed(typed) => &mut typed.attrs,
    }
}

/// Removes and returns the attributes called `name`. The compiler evaluates `cfg_attr` on an
/// argument only after the function's attribute macros, so it is unwrapped here.
pub fn take_conditional_attributes(
    attributes: &mut Vec<Attribute>,
    name: &str,
) -> Vec<ConditionalAttribute> {
    let mut taken = Vec::new();
    attributes.retain_mut(|attribute| extract_meta(&mut attribute.meta, name, &[], &mut taken));
    taken
}

/// Moves what is called `name` from `meta` to `taken`. Returns whether anything remains.
fn extract_meta(
    meta: &mut Meta,
    name: &str,
    outer_predicates: &[TokenStream],
    taken: &mut Vec<ConditionalAttribute>,
) -> bool {
    if has_name(meta.path(), name) {
        taken.push(ConditionalAttribute {
            predicates: outer_predicates.to_vec(),
            meta: meta.clone(),
        });
        return false;
    }
    let Meta::List(list) = meta else { return true };
    let Some((predicate, mut nested)) = parse_cfg_attr(list) else { return true };
    let predicates = [outer_predicates, std::slice::from_ref(&predicate)].concat();
    nested.retain_mut(|meta| extract_meta(meta, name, &predicates, taken));
    list.tokens = quote!(#predicate, #(#nested),*);
    !nested.is_empty()
}

/// Returns `None` for another attribute, and for invalid syntax, which the compiler reports.
fn parse_cfg_attr(list: &MetaList) -> Option<(TokenStream, Vec<Meta>)> {
    let parser = |input: ParseStream<'_>| -> Result<_> {
        let mut predicate = TokenStream::new();
        while input.parse::<Option<Token![,]>>()?.is_none() {
            predicate.extend([input.parse::<proc_macro2::TokenTree>()?]);
        }
        let nested = Punctuated::<Meta, Token![,]>::parse_terminated(input)?;
        Ok((predicate, nested.into_iter().collect()))
    };
    list.path.is_ident("cfg_attr").then(|| list.parse_args_with(parser).ok())?
}
