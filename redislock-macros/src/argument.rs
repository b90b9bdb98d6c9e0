//! The function's arguments: their key parts, and how they move into the locked body.
//!
//! An argument stays in the signature under a simple name. The body binds it again with the user's
//! pattern, so it is dropped before the release, and the compiler lints that pattern as usual.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote};
use syn::ext::IdentExt;
use syn::parse::ParseStream;
use syn::spanned::Spanned;
use syn::visit_mut::{self, VisitMut};
use syn::{
    Attribute, Error, FnArg, Ident, LitStr, Meta, Pat, PatIdent, ReceiverKind, Result, Token, Type,
};

use crate::attribute::{get_attributes_mut, has_name, take_conditional_attributes};
use crate::names::{NameSet, split_words};
use crate::options::parse_separator;
use crate::path::{KeyPath, Step};
use crate::span::mark_generated;

/// The names that the options of all locks use.
pub struct OptionUses {
    pub request: NameSet,
    pub handlers: NameSet,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ownership {
    Owned,
    SharedReference,
    MutableReference,
}

pub struct Argument {
    /// The name in the rewritten signature.
    pub name: Ident,
    /// The user's pattern, or `None` for `self`.
    pattern: Option<Pat>,
    /// The pattern for a reference to the value, unless the user's pattern is a simple name.
    reference_pattern: Option<Pat>,
    bindings: Vec<Binding>,
    pub ownership: Ownership,
    /// The predicates of its `#[cfg]` attributes.
    predicates: Vec<TokenStream>,
    lint_attributes: Vec<Attribute>,
    pub parts: Vec<KeyPart>,
}

/// A variable that the user's pattern binds.
struct Binding {
    name: Ident,
    is_mutable: bool,
    /// Whether the key, or an option that is evaluated before the acquire, uses it.
    is_used_by_request: bool,
    is_used_by_handler: bool,
}

pub struct KeyPart {
    /// The variable at which `path` starts.
    pub root: Ident,
    pub path: KeyPath,
    pub is_each: bool,
    /// The `cfg` predicates that must all hold for this part to exist.
    pub predicates: Vec<TokenStream>,
}

impl Argument {
    /// Parses the argument at `index`, and leaves it in the signature under a simple name.
    pub fn extract(input: &mut FnArg, index: usize, uses: &OptionUses) -> Result<Self> {
        let attributes = get_attributes_mut(input);
        let markers = take_conditional_attributes(attributes, "lock_param");
        let cfg_attributes =
            attributes.iter().filter(|attribute| has_name(attribute.path(), "cfg"));
        let predicates = cfg_attributes
            .map(|attribute| Ok(attribute.meta.require_list()?.tokens.clone()))
            .collect::<Result<_>>()?;
        let mut argument = Self {
            name: Ident::new("self", Span::call_site()),
            pattern: None,
            reference_pattern: None,
            bindings: Vec::new(),
            ownership: get_ownership(input),
            predicates,
            lint_attributes: Vec::new(),
            parts: Vec::new(),
        };
        match input {
            FnArg::Receiver(receiver) => argument.name.set_span(receiver.self_token.span),
            FnArg::Typed(typed) => {
                argument.lint_attributes = extract_lint_attributes(&mut typed.attrs);
                argument.extract_pattern(&mut typed.pat, index, uses);
            }
        }
        for marker in markers {
            let predicates = [argument.predicates.as_slice(), &marker.predicates].concat();
            for (path, is_each) in parse_marker(&marker.meta)? {
                argument.add_parts(path, is_each, &predicates);
            }
        }
        Ok(argument)
    }

    fn extract_pattern(&mut self, pattern: &mut Pat, index: usize, uses: &OptionUses) {
        let mut reference_pattern = pattern.clone();
        let mut collector = BindingCollector { bindings: &mut self.bindings, uses };
        collector.visit_pat_mut(&mut reference_pattern);
        if let Pat::Ident(PatIdent { ident, by_ref: None, subpat: None, .. }) = pattern {
            self.name = ident.clone();
            let is_used = uses.request.contains(ident) || uses.handlers.contains(ident);
            if !is_used && ident.to_string().starts_with('_') {
                // Otherwise clippy would report the move into the body as a use of `_name`.
                self.name.set_span(mark_generated(ident.span()));
            }
        } else {
            self.name = format_ident!("argument_{index}", span = mark_generated(pattern.span()));
            self.reference_pattern = Some(reference_pattern);
        }
        self.pattern = Some(std::mem::replace(pattern, Pat::Verbatim(self.name.to_token_stream())));
    }

    /// On a pattern, a path starts at the binding that it names, or else at the only binding.
    fn add_parts(&mut self, mut path: KeyPath, is_each: bool, predicates: &[TokenStream]) {
        let is_simple = self.reference_pattern.is_none();
        let has_fields = self.bindings.len() > 1 || matches!(self.pattern, Some(Pat::Struct(_)));
        // Without `[*]`, the path of an `each` selects within an item.
        let starts_at_item = is_each && !path.has_wildcard();
        let named_index = self.bindings.iter().position(|binding| {
            matches!(path.steps.first(), Some(Step::Name(name)) if name.unraw() == binding.name.unraw())
        });
        let root_indexes = match named_index {
            Some(index) if has_fields && !starts_at_item => {
                path.steps.remove(0);
                index..index + 1
            }
            _ if path.steps.is_empty() => 0..self.bindings.len(),
            _ if self.bindings.len() == 1 && (!has_fields || starts_at_item) => 0..1,
            _ => 0..0,
        };
        let mut roots = Vec::new();
        for binding in &mut self.bindings[root_indexes] {
            binding.is_used_by_request = true;
            roots.push(binding.name.clone());
        }
        if is_simple || roots.is_empty() {
            roots = vec![self.name.clone()];
        }
        for root in roots {
            // There are several roots only if the path is empty.
            let steps = std::mem::take(&mut path.steps);
            let path =
                KeyPath { span: if steps.is_empty() { root.span() } else { path.span }, steps };
            self.parts.push(KeyPart { root, path, is_each, predicates: predicates.to_vec() });
        }
    }

    pub fn is_receiver(&self) -> bool {
        self.pattern.is_none()
    }

    /// Returns the names by which the user's code refers to this argument.
    pub fn get_user_names(&self) -> impl Iterator<Item = &Ident> {
        let receiver = self.is_receiver().then_some(&self.name);
        self.bindings.iter().map(|binding| &binding.name).chain(receiver)
    }

    /// Applies the argument's `#[cfg]` attributes to `statement`.
    pub fn expand_statement(&self, statement: TokenStream) -> TokenStream {
        let predicates = &self.predicates;
        if predicates.is_empty() { statement } else { quote!(#(#[cfg(#predicates)])* #statement) }
    }

    /// Binds the user's names by reference, for the key and the options.
    pub fn expand_borrow(&self) -> Option<TokenStream> {
        let is_used = self.bindings.iter().any(|binding| binding.is_used_by_request);
        let (name, pattern) = (&self.name, self.reference_pattern.as_ref().filter(|_| is_used)?);
        let mut statements = self.expand_statement(quote!(let #pattern = &#name;));
        statements.extend(self.bindings.iter().map(|binding| self.expand_use(binding, false)));
        Some(statements)
    }

    /// Moves the argument into the enclosing block, under its name in the signature.
    pub fn expand_move(&self) -> Option<TokenStream> {
        let name = &self.name;
        if self.is_receiver() {
            // `self` cannot be bound again, but a `move` block captures it whole if it is borrowed.
            return (self.ownership == Ownership::Owned).then(|| quote!(let _ = &#name;));
        }
        Some(self.expand_statement(quote!(let #name = #name;)))
    }

    /// Moves the argument into the body. Lints ignore what the key and the options use.
    pub fn expand_body_binding(&self) -> Option<TokenStream> {
        let Some(mut statements) = self.expand_binding(&self.lint_attributes) else {
            return self.expand_move();
        };
        for binding in &self.bindings {
            if binding.is_used_by_request || binding.is_used_by_handler {
                statements.extend(self.expand_use(binding, binding.is_used_by_handler));
            }
        }
        Some(statements)
    }

    /// Binds the user's names for `on_busy` or `on_error`, which use `names`. It causes no lint.
    pub fn expand_handler_binding(&self, names: &NameSet) -> Option<TokenStream> {
        let is_used = self.bindings.iter().any(|binding| names.contains(&binding.name));
        let mut statements = is_used.then(|| self.expand_binding(&[]))??;
        statements.extend(self.bindings.iter().map(|binding| self.expand_use(binding, true)));
        Some(statements)
    }

    fn expand_binding(&self, attributes: &[Attribute]) -> Option<TokenStream> {
        let (name, pattern) = (&self.name, self.pattern.as_ref()?);
        let mut statements = TokenStream::new();
        if self.reference_pattern.is_some() {
            // The pattern may leave a part of the value unbound, or borrow it with `ref mut`.
            statements.extend(self.expand_statement(quote!(let mut #name = #name;)));
        }
        statements.extend(self.expand_statement(quote!(#(#attributes)* let #pattern = #name;)));
        Some(statements)
    }

    /// Suppresses `unused_variables` for `binding`, and with `may_mutate` also `unused_mut`.
    fn expand_use(&self, binding: &Binding, may_mutate: bool) -> TokenStream {
        let name = &binding.name;
        if may_mutate && binding.is_mutable {
            self.expand_statement(quote!(let _ = &mut #name;))
        } else if name.to_string().starts_with('_') {
            TokenStream::new()
        } else {
            self.expand_statement(quote!(let _ = &#name;))
        }
    }
}

fn get_ownership(input: &FnArg) -> Ownership {
    let mut argument_type = match input {
        FnArg::Typed(typed) => &*typed.ty,
        FnArg::Receiver(receiver) => match &receiver.kind {
            ReceiverKind::Reference(_, _, Some(_)) => return Ownership::MutableReference,
            ReceiverKind::Reference(_, _, None) => return Ownership::SharedReference,
            ReceiverKind::Typed(_, receiver_type) => receiver_type,
            _ => return Ownership::Owned,
        },
    };
    while let Type::Group(group) = argument_type {
        argument_type = &group.elem;
    }
    match argument_type {
        Type::Reference(reference) if reference.mutability.is_some() => Ownership::MutableReference,
        Type::Reference(_) => Ownership::SharedReference,
        _ => Ownership::Owned,
    }
}

/// Returns the lint levels for the body's binding. An `#[expect]` must be fulfilled wherever it is
/// written, so it moves there if it names an `unused` lint, and else stays in the signature.
fn extract_lint_attributes(attributes: &mut Vec<Attribute>) -> Vec<Attribute> {
    let mut extracted = Vec::new();
    attributes.retain(|attribute| {
        let is_lint_level = ["allow", "warn", "deny", "forbid", "expect", "cfg_attr"]
            .iter()
            .any(|name| attribute.path().is_ident(name));
        let text = attribute.meta.to_token_stream().to_string();
        let is_expectation = split_words(&text).any(|word| word == "expect");
        let must_move = is_expectation && split_words(&text).any(|word| word.starts_with("unused"));
        if is_lint_level && (must_move || !is_expectation) {
            extracted.push(attribute.clone());
        }
        !must_move
    });
    extracted
}

/// Converts a pattern to one for a reference to its value, and collects the names that it binds.
struct BindingCollector<'a> {
    bindings: &'a mut Vec<Binding>,
    uses: &'a OptionUses,
}

impl VisitMut for BindingCollector<'_> {
    fn visit_pat_mut(&mut self, pattern: &mut Pat) {
        while let Pat::Reference(reference) = pattern {
            *pattern = (*reference.pat).clone();
        }
        if let Pat::Ident(binding) = pattern {
            let is_by_reference = binding.by_ref.take().is_some();
            self.bindings.push(Binding {
                name: binding.ident.clone(),
                is_mutable: binding.mutability.take().is_some() && !is_by_reference,
                is_used_by_request: self.uses.request.contains(&binding.ident),
                is_used_by_handler: self.uses.handlers.contains(&binding.ident),
            });
        }
        visit_mut::visit_pat_mut(self, pattern);
    }
}

/// Returns each path of a `#[lock_param]`, and whether it is an `each`.
fn parse_marker(marker: &Meta) -> Result<Vec<(KeyPath, bool)>> {
    const USAGE: &str = "write `#[lock_param]`, `#[lock_param(\"field\")]`, `#[lock_param(each)]` or `#[lock_param(each = \"field\")]`";
    let parse_list = |input: ParseStream<'_>| {
        let mut paths = Vec::new();
        while !input.is_empty() {
            let is_each = !input.peek(LitStr);
            if is_each && input.fork().parse::<Ident>().map_or(true, |keyword| keyword != "each") {
                return Err(input.error(USAGE));
            }
            input.parse::<Option<Ident>>()?;
            let path = if !is_each || input.parse::<Option<Token![=]>>()?.is_some() {
                KeyPath::parse(&input.parse()?)?
            } else {
                KeyPath::empty(Span::call_site())
            };
            if !is_each && path.has_wildcard() {
                let message = "`[*]` produces one key per item; write `each = ` before this path";
                return Err(Error::new(path.span, message));
            }
            paths.push((path, is_each));
            parse_separator(input)?;
        }
        Ok(paths)
    };
    match marker {
        Meta::List(list) if !list.tokens.is_empty() => list.parse_args_with(parse_list),
        Meta::NameValue(_) => Err(Error::new_spanned(marker, USAGE)),
        _ => Ok(vec![(KeyPath::empty(Span::call_site()), false)]),
    }
}
