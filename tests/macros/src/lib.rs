//! A stand-in for a transaction attribute.

use proc_macro::TokenStream;
use quote::ToTokens;
use syn::{Expr, ItemFn, parse_macro_input, parse_quote};

/// Evaluates its argument after the body of an `async fn`, as a commit would.
#[proc_macro_attribute]
pub fn then_commit(commit: TokenStream, item: TokenStream) -> TokenStream {
    let commit = parse_macro_input!(commit as Expr);
    let mut function = parse_macro_input!(item as ItemFn);
    let body = &function.block;
    function.block = parse_quote!({
        let result = async #body.await;
        #commit;
        result
    });
    function.into_token_stream().into()
}
