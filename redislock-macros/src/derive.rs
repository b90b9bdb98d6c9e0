//! `#[derive(RedisLockable)]`.

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::visit::{self, Visit};
use syn::{
    Attribute, Data, DeriveInput, Error, Field, Fields, Generics, Ident, Member, Meta, Path,
    Result, Type, parse_quote,
};

use crate::attribute::has_name;
use crate::options::parse_crate_path;
use crate::span::{create_local, mark_generated, relocate_tokens};

/// The struct, or one variant of the enum.
struct Variant<'a> {
    /// `None` for a struct.
    name: Option<&'a Ident>,
    /// The fields that are part of the key.
    fields: Vec<(Member, &'a Field)>,
}

pub fn expand_derive(input: DeriveInput) -> Result<TokenStream> {
    let crate_path = parse_type_attributes(&input.attrs)?;
    let variants = parse_variants(&input)?;
    let mut generics = input.generics.clone();
    for (_, Field { ty, .. }) in variants.iter().flat_map(|variant| &variant.fields) {
        if uses_type_parameter(ty, &input.generics) {
            generics
                .make_where_clause()
                .predicates
                .push(parse_quote!(#ty: #crate_path::RedisLockable));
        }
    }
    let (impl_generics, type_generics, where_clause) = generics.split_for_impl();
    let (type_name, text) = (&input.ident, create_local("text"));
    let arms = variants.iter().map(|variant| expand_arm(variant, &text, &crate_path));
    Ok(quote! {
        #[automatically_derived]
        impl #impl_generics #crate_path::RedisLockable for #type_name #type_generics #where_clause {
            fn key(&self) -> ::std::string::String {
                #crate_path::__private::render_key(self)
            }

            fn __write_key(&self, #text: &mut ::std::string::String) -> ::core::primitive::bool {
                match *self { #(#arms)* }
            }
        }
    })
}

fn find_markers(attributes: &[Attribute]) -> impl Iterator<Item = &Attribute> {
    attributes.iter().filter(|attribute| has_name(attribute.path(), "lock_param"))
}

/// Returns the path of `redislock_core`.
fn parse_type_attributes(attributes: &[Attribute]) -> Result<Path> {
    let mut crate_path = parse_quote!(::redislock_core);
    for attribute in find_markers(attributes) {
        let parsed = attribute.parse_args_with(|input: syn::parse::ParseStream<'_>| {
            input.parse::<syn::Token![crate]>()?;
            input.parse::<syn::Token![=]>()?;
            parse_crate_path(input)
        });
        let message = "on a type, write only `#[lock_param(crate = path)]`; move this to a field";
        crate_path = parsed.map_err(|_| Error::new_spanned(attribute, message))?;
    }
    Ok(crate_path)
}

fn parse_variants(input: &DeriveInput) -> Result<Vec<Variant<'_>>> {
    match &input.data {
        Data::Struct(data) if data.fields.is_empty() => Err(Error::new(
            input.ident.span(),
            "a struct without fields has an empty key; add a field, or use a `global` lock",
        )),
        Data::Struct(data) => {
            Ok(vec![Variant { name: None, fields: select_fields(&data.fields)? }])
        }
        Data::Enum(data) => (data.variants.iter())
            .map(|variant| match find_markers(&variant.attrs).next() {
                Some(marker) => Err(Error::new_spanned(
                    marker,
                    "every variant is part of the key; move #[lock_param] to a field",
                )),
                None => Ok(Variant {
                    name: Some(&variant.ident),
                    fields: select_fields(&variant.fields)?,
                }),
            })
            .collect(),
        Data::Union(data) => Err(Error::new(
            data.union_token.span,
            "`RedisLockable` cannot be derived for a union; implement it by hand",
        )),
    }
}

/// Returns the fields with `#[lock_param]`, or all fields if none has it.
fn select_fields(fields: &Fields) -> Result<Vec<(Member, &Field)>> {
    let markers: Vec<_> = fields.iter().flat_map(|field| find_markers(&field.attrs)).collect();
    if let Some(marker) = markers.iter().find(|marker| !matches!(marker.meta, Meta::Path(_))) {
        let message = "on a field, #[lock_param] takes no arguments; derive `RedisLockable` for the \
                       field's type, or write the path on the function's argument";
        return Err(Error::new_spanned(marker, message));
    }
    let is_selected =
        |field: &Field| markers.is_empty() || find_markers(&field.attrs).next().is_some();
    Ok(fields.members().zip(fields).filter(|(_, field)| is_selected(field)).collect())
}

fn uses_type_parameter(field_type: &Type, generics: &Generics) -> bool {
    struct ParameterFinder<'a> {
        generics: &'a Generics,
        is_found: bool,
    }

    impl Visit<'_> for ParameterFinder<'_> {
        fn visit_path(&mut self, path: &Path) {
            let first_name = path.segments.first().map(|segment| &segment.ident);
            self.is_found |= self.generics.type_params().any(|it| Some(&it.ident) == first_name);
            visit::visit_path(self, path);
        }
    }

    let mut finder = ParameterFinder { generics, is_found: false };
    finder.visit_type(field_type);
    finder.is_found
}

fn expand_arm(variant: &Variant<'_>, text: &Ident, crate_path: &Path) -> TokenStream {
    let (mut patterns, mut values) = (Vec::new(), Vec::new());
    for (index, (member, field)) in variant.fields.iter().enumerate() {
        let binding = format_ident!("field_{index}", span = Span::mixed_site());
        let span = mark_generated(field.ty.span());
        let create_probe = relocate_tokens(quote!(#crate_path::__private::create_probe), span);
        patterns.push(quote!(#member: ref #binding));
        values.push(quote_spanned! {span=>
            &#create_probe(#binding, "").begin_leaf().to_key_part().to_key_field()
        });
    }
    let (path, name) = match variant.name {
        Some(variant) => {
            let name = variant.unraw().to_string();
            (quote!(Self::#variant), quote!(::core::option::Option::Some(#name)))
        }
        None => (quote!(Self), quote!(::core::option::Option::None)),
    };

    quote!(#path { #(#patterns,)* .. } => #crate_path::__private::write_fields(#text, #name, &[#(#values),*]),)
}
