//! Expands a lock's key into the call that creates its request.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::Ident;
use syn::ext::IdentExt;
use syn::spanned::Spanned;

use crate::argument::KeyPart;
use crate::model::Model;
use crate::options::{Options, get_value};
use crate::path::Step;
use crate::request_value::RequestValue;
use crate::span::{create_local, mark_generated, relocate_tokens};

pub fn expand_request(model: &Model, options: &Options, crate_path: &TokenStream) -> TokenStream {
    let private = quote!(#crate_path::__private);
    let client = match get_value(&options.client) {
        Some(client) => {
            let reference = quote_spanned!(mark_generated(client.span())=> &(#client));
            quote!(::core::option::Option::Some::<&#crate_path::LockClient>(#reference))
        }
        None => quote!(::core::option::Option::None),
    };
    if let Some(key) = get_value(&options.key) {
        let text = quote!(::std::string::ToString::to_string(&(#key)));
        return quote!(#private::create_verbatim_request(#client, #text));
    }
    let (mut sources, mut labels) = (Vec::new(), Vec::new());
    if options.get_fixed_key_option().is_none() {
        for RequestValue { source, name, required } in &model.request_values {
            let source = Ident::new(source, Span::call_site());
            sources.push(quote! {
                &#private::RequestPart { source: #private::Source::#source, name: #name, required: #required }
            });
            labels.push(format!("{:?}", name.value()));
        }
        for part in model.get_key_parts() {
            let expander = PartExpander::new(part, &private);
            let (predicates, source) = (&part.predicates, expander.expand_source());
            sources.push(quote!(#(#[cfg(#predicates)])* &#source));
            labels.push(expander.format_label(part.path.steps.len()));
        }
    }
    let labels = if labels.is_empty() { "`value`".to_owned() } else { labels.join(", ") };
    let [name, suffix] = [&options.value, &options.suffix]
        .map(|option| get_value(option).map_or_else(|| quote!(""), ToTokens::to_token_stream));
    quote!(#private::create_request(#client, #name, #suffix, #labels, &[#(#sources),*]))
}

/// Expands one key part. The tokens have the path's span, so that a type error points at it.
struct PartExpander<'a> {
    part: &'a KeyPart,
    span: Span,
    /// The module `__private`.
    private: TokenStream,
}

impl<'a> PartExpander<'a> {
    fn new(part: &'a KeyPart, private: &TokenStream) -> Self {
        let span = mark_generated(part.path.span);
        Self { part, span, private: relocate_tokens(private.clone(), span) }
    }

    /// Names the value after the first `step_count` steps, for errors.
    fn format_label(&self, step_count: usize) -> String {
        let KeyPart { root, path, is_each, .. } = self.part;
        let selects_in_item = *is_each && step_count > 0 && !path.has_wildcard();
        let steps: String = path.steps[..step_count].iter().map(Step::to_string).collect();
        format!("`{}{}{steps}`", root.unraw(), if selects_in_item { "[*]" } else { "" })
    }

    /// Expands to a `KeySource`.
    fn expand_source(&self) -> TokenStream {
        let Self { part: KeyPart { root, path, is_each, .. }, span, private } = self;
        if path.steps.is_empty() && !is_each {
            return self.expand_leaf(quote_spanned!(*span=> &#root));
        }
        let (builder, value) = (create_local("builder"), Ident::new("value", *span));
        let leaf = self.expand_leaf(value.to_token_stream());
        let collection_depth = path.steps.iter().rposition(|step| matches!(step, Step::Wildcard));
        let collection_label = self.format_label(collection_depth.unwrap_or(0));
        let mut statements = if *is_each {
            quote_spanned!(*span=> #builder.push_item(&#leaf, #collection_label)?;)
        } else {
            quote_spanned!(*span=> #builder.push_part(&#leaf))
        };
        for index in (0..path.steps.len()).rev() {
            statements = self.expand_step(index, &value, statements);
        }
        if *is_each {
            if !matches!(path.steps.first(), Some(Step::Wildcard)) {
                let probe = self.expand_unwrapped_probe(&value, 0);
                statements =
                    quote_spanned!(*span=> for #value in #probe.get_each_items()? { #statements });
            }
            statements.extend(quote!(#builder.end_items(#collection_label)));
        }
        quote_spanned!(*span=> #private::KeyPath::new(|#builder| { let #value = &#root; #statements }))
    }

    /// Expands to the `Part` for `reference`, the value at the end of the path.
    fn expand_leaf(&self, reference: TokenStream) -> TokenStream {
        let (private, label) = (&self.private, self.format_label(self.part.path.steps.len()));
        quote_spanned! {self.span=>
            #private::create_probe(#reference, #label)
                .begin_leaf().unwrap_option().unwrap_option().strip_pointers().to_key_part()
        }
    }

    /// Expands to a probe of `value` that looks through pointers and up to two `Option`s.
    fn expand_unwrapped_probe(&self, value: &Ident, step_count: usize) -> TokenStream {
        let (private, label) = (&self.private, self.format_label(step_count));
        quote_spanned! {self.span=>
            #private::create_probe(#value, #label)
                .strip_pointers().unwrap_option().unwrap_option().strip_pointers()
        }
    }

    /// Expands the step at `index`, which shadows `value` for the statements in `rest`.
    fn expand_step(&self, index: usize, value: &Ident, rest: TokenStream) -> TokenStream {
        let (probe, label) =
            (self.expand_unwrapped_probe(value, index), self.format_label(index + 1));
        let next_value = match &self.part.path.steps[index] {
            Step::Name(field) => {
                let name = field.unraw().to_string();
                // With the macro's hygiene, a name such as `userId` causes no lint.
                let mut entry_field = field.clone();
                entry_field.set_span(self.span);
                quote_spanned! {self.span=>
                    &#probe.get_field_owner(#name, #label, |#value| {
                        struct Entry<V> { #entry_field: V }
                        Entry { #entry_field: #value }
                    })?.#field
                }
            }
            Step::TupleField(field) => quote_spanned!(self.span=> &#probe.get_receiver()?.#field),
            Step::Getter(getter) => quote_spanned!(self.span=> &#probe.get_receiver()?.#getter()),
            Step::MapKey(key) => quote_spanned!(self.span=> #probe.get_map_entry(#key, #label)?),
            Step::Index(index) => {
                quote_spanned!(self.span=> #probe.get_indexed_entry(#index, #label)?)
            }
            Step::Wildcard => {
                return quote_spanned!(self.span=> for #value in #probe.get_wildcard_items()? { #rest });
            }
        };
        quote_spanned!(self.span=> let #value = #next_value; #rest)
    }
}
