//! Spans for generated code.
//!
//! The expansion has no `#[allow]`, which `#![forbid]` would reject. It avoids lints by giving its
//! tokens the macro's hygiene, and moves them to the user's source only for diagnostics.

use proc_macro2::{Group, Ident, Span, TokenStream, TokenTree};

/// Creates a local variable that the user's code can neither see nor shadow.
pub fn create_local(name: &str) -> Ident {
    Ident::new(name, Span::mixed_site())
}

/// Returns a span with the location of `span` and the macro's hygiene.
pub fn mark_generated(span: Span) -> Span {
    span.resolved_at(Span::mixed_site())
}

/// Moves `tokens` to `span` for diagnostics. Their names resolve as before.
pub fn relocate_tokens(tokens: TokenStream, span: Span) -> TokenStream {
    let relocate = |mut token: TokenTree| {
        let relocated = token.span().located_at(span);
        if let TokenTree::Group(group) = &token {
            token = Group::new(group.delimiter(), relocate_tokens(group.stream(), span)).into();
        }
        token.set_span(relocated);
        token
    };
    tokens.into_iter().map(relocate).collect()
}
