//! The annotated item. Its body is not parsed, so that the compiler reports the errors in it.

use proc_macro2::{Delimiter, TokenStream, TokenTree};
use quote::{ToTokens, TokenStreamExt, quote};
use syn::parse::{Parse, ParseStream};
use syn::{Attribute, Error, Result, Signature, Token, Visibility};

use crate::attribute::{get_attributes_mut, take_attributes, take_conditional_attributes};

pub struct Function {
    pub attributes: Vec<Attribute>,
    pub visibility: Visibility,
    pub signature: Signature,
    /// A block, or the `;` of a trait's method.
    pub body: TokenTree,
}

impl Parse for Function {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        let (attributes, visibility) = (input.call(Attribute::parse_outer)?, input.parse()?);
        let start = input.span();
        let signature = input.parse().map_err(|_| {
            Error::new(
                start,
                "#[redis_lock] applies only to a function or a method; move it to one",
            )
        })?;
        let body =
            if input.peek(Token![;]) { input.parse()? } else { unwrap_group(input.parse()?) };
        Ok(Self { attributes, visibility, signature, body })
    }
}

/// Unwraps the invisible group around a `$body:block` of `macro_rules!`.
fn unwrap_group(tree: TokenTree) -> TokenTree {
    match &tree {
        TokenTree::Group(group) if group.delimiter() == Delimiter::None => {
            group.stream().into_iter().next().map_or(tree, unwrap_group)
        }
        _ => tree,
    }
}

impl ToTokens for Function {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        tokens.append_all(&self.attributes);
        self.visibility.to_tokens(tokens);
        self.signature.to_tokens(tokens);
        self.body.to_tokens(tokens);
    }
}

impl Function {
    /// Removes and returns the function's attributes called `name`.
    pub fn take_attributes(&mut self, name: &str) -> Vec<Attribute> {
        take_attributes(&mut self.attributes, name)
    }
}

/// Applies `rewrite` to `item`. If that fails, returns the error and the function without this
/// crate's attributes, so that its callers still compile and no second error follows.
pub fn rewrite_function(
    item: TokenStream,
    rewrite: impl FnOnce(Function) -> Result<TokenStream>,
) -> TokenStream {
    syn::parse2(item.clone()).and_then(rewrite).unwrap_or_else(|error| {
        let error = error.into_compile_error();
        let Ok(mut function) = syn::parse2::<Function>(item.clone()) else {
            return quote!(#error #item);
        };
        function.take_attributes("redis_lock");
        function.take_attributes("lock_request");
        for input in &mut function.signature.inputs {
            take_conditional_attributes(get_attributes_mut(input), "lock_param");
        }
        quote!(#error #function)
    })
}
