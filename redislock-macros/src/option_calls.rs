//! Expands the options into calls of `LockRequest`'s methods, which have the same names.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::Ident;
use syn::spanned::Spanned;

use crate::options::{DurationExpr, Options, ParsedOption, get_enabled_flag};
use crate::span::{mark_generated, relocate_tokens};

/// `is_stacked` is true if another `#[redis_lock]` on the same function encloses this one.
pub fn expand_option_calls(options: &Options, is_stacked: bool) -> TokenStream {
    let crate_path = options.get_crate_path();
    let mut calls = TokenStream::new();
    for flag in [&options.blocked, &options.fair, &options.shared] {
        calls.extend(get_enabled_flag(flag).map(|name| quote!(.#name())));
    }
    for ParsedOption { name, value } in
        [&options.watchdog, &options.reentrant].into_iter().flatten()
    {
        calls.extend(quote!(.#name(#value)));
    }
    for ParsedOption { name, value } in [&options.error, &options.permits].into_iter().flatten() {
        calls.extend(quote!(.#name(#value)));
    }
    for ParsedOption { name, value } in options.get_durations() {
        let duration = match value {
            DurationExpr::Literal(duration) => {
                let (seconds, nanoseconds) = (duration.as_secs(), duration.subsec_nanos());
                quote!(::core::time::Duration::new(#seconds, #nanoseconds))
            }
            DurationExpr::Computed(expression) => {
                let span = mark_generated(expression.span());
                let convert =
                    relocate_tokens(quote!(#crate_path::__private::ToDuration::to_duration), span);
                quote_spanned!(span=> #convert(&(#expression)))
            }
        };
        calls.extend(quote!(.#name(#duration)));
    }
    // `fingerprint` and `on_unfinished` exist only after `once`, which is a duration.
    for ParsedOption { name, value } in [&options.label, &options.fingerprint].into_iter().flatten()
    {
        calls.extend(quote_spanned!(mark_generated(value.span())=> .#name(&(#value))));
    }
    let choices = [
        (&options.on_lost, "OnLost"),
        (&options.release, "Release"),
        (&options.on_unfinished, "OnUnfinished"),
    ];
    for (option, enum_name) in choices {
        if let Some(ParsedOption { name, value }) = option {
            let enum_name = Ident::new(enum_name, Span::call_site());
            calls.extend(quote!(.#name(#crate_path::#enum_name::#value)));
        }
    }
    calls.extend(is_stacked.then(|| quote!(.__stacked())));
    calls
}
