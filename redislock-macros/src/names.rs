//! Finds the variables that an option's expression may use.
//!
//! It scans tokens, so that it also sees into macro calls and format strings. The result is a
//! superset of the variables that the expression uses.

use std::collections::BTreeSet;

use proc_macro2::{Spacing, TokenStream, TokenTree};
use quote::ToTokens;
use syn::ext::IdentExt;
use syn::visit::{self, Visit};
use syn::{Expr, Ident, PatIdent};

#[derive(Default)]
pub struct NameSet(BTreeSet<String>);

impl NameSet {
    /// Collects the names that `expressions` use, including those in format strings.
    pub fn from_expressions<'a>(expressions: impl IntoIterator<Item = &'a Expr>) -> Self {
        let mut names = Self::default();
        for expression in expressions {
            names.scan_tokens(expression.to_token_stream(), false);
        }
        names
    }

    /// Collects the names that `expression` uses and does not bind itself.
    pub fn from_free_variables(expression: &Expr) -> Self {
        struct RemoveBindings(NameSet);

        impl Visit<'_> for RemoveBindings {
            fn visit_pat_ident(&mut self, binding: &PatIdent) {
                self.0.0.remove(&binding.ident.unraw().to_string());
                visit::visit_pat_ident(self, binding);
            }
        }

        let mut visitor = RemoveBindings(Self::from_expressions([expression]));
        visitor.visit_expr(expression);
        visitor.0
    }

    pub fn contains(&self, name: &Ident) -> bool {
        !self.0.is_empty() && self.0.contains(&name.unraw().to_string())
    }

    fn scan_tokens(&mut self, tokens: TokenStream, is_in_macro: bool) {
        let tokens: Vec<_> = tokens.into_iter().collect();
        let has_punct_at = |index: Option<usize>, character| {
            let token = index.and_then(|index| tokens.get(index));
            matches!(token, Some(TokenTree::Punct(punct)) if punct.as_char() == character)
        };
        for (index, token) in tokens.iter().enumerate() {
            let previous = index.checked_sub(1);
            match token {
                TokenTree::Group(group) => {
                    self.scan_tokens(group.stream(), is_in_macro || has_punct_at(previous, '!'));
                }
                TokenTree::Ident(name) => {
                    let is_member =
                        has_punct_at(previous, '.') && !has_punct_at(index.checked_sub(2), '.');
                    // A path segment or a field's name. In a macro, `name: value` may use `name`.
                    let is_label = matches!(
                        tokens.get(index + 1),
                        Some(TokenTree::Punct(punct))
                            if punct.as_char() == ':' && (!is_in_macro || punct.spacing() == Spacing::Joint)
                    );
                    if !is_member && !is_label {
                        self.0.insert(name.unraw().to_string());
                    }
                }
                TokenTree::Literal(literal) if is_in_macro => {
                    let text = literal.to_string();
                    self.0
                        .extend(find_placeholders(&text).flat_map(split_words).map(str::to_owned));
                }
                _ => {}
            }
        }
    }
}

/// Returns the content of each `{...}` in `text`.
pub fn find_placeholders(text: &str) -> impl Iterator<Item = &str> {
    text.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0))
}

/// Splits `text` at each character that cannot occur in an identifier.
pub fn split_words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character: char| character != '_' && !character.is_alphanumeric())
}
