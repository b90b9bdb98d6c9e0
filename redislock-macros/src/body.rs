//! Finds the code that the lock must cover, which for a returned future is inside that future.

use proc_macro2::{Delimiter, Group, Span, TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::spanned::Spanned;
use syn::visit::Visit;
use syn::visit_mut::{self, VisitMut};
use syn::{
    AssocType, Block, Error, Expr, Result, ReturnType, Stmt, Type, parse_quote, parse_quote_spanned,
};

use crate::function::Function;
use crate::span::mark_generated;

pub enum BodyKind {
    Synchronous,
    Async,
    /// The body is one async block, as `async_trait` and `async_recursion` generate it. `pin` is the
    /// `Box::pin` around it.
    ReturnsFuture {
        pin: Option<Box<Expr>>,
    },
}

pub struct Body {
    pub kind: BodyKind,
    /// The user's statements, in generated braces so that those cause no lint.
    pub block: TokenStream,
    /// The block's type, if the signature states it.
    pub output: Option<Type>,
}

impl Body {
    pub fn from_function(function: &Function) -> Result<Self> {
        let signature = &function.signature;
        let TokenTree::Group(braces) = &function.body else {
            let message = "a method without a body has nothing to lock; put #[redis_lock] on its implementations";
            return Err(Error::new(signature.ident.span(), message));
        };
        let return_type = match &signature.output {
            ReturnType::Type(_, return_type) => (**return_type).clone(),
            ReturnType::Default => parse_quote!(()),
        };
        if signature.asyncness.is_some() {
            return Ok(Self::new(BodyKind::Async, braces.stream(), Some(return_type)));
        }
        Ok(match parse_sole_async_block(braces) {
            None => Self::new(BodyKind::Synchronous, braces.stream(), Some(return_type)),
            Some((pin, Block { stmts, .. })) => {
                let output = find_future_output(return_type);
                Self::new(BodyKind::ReturnsFuture { pin }, quote!(#(#stmts)*), output)
            }
        })
    }

    fn new(kind: BodyKind, statements: TokenStream, output: Option<Type>) -> Self {
        let mut block = Group::new(Delimiter::Brace, statements);
        block.set_span(Span::mixed_site());
        Self { kind, block: block.into_token_stream(), output }
    }

    pub fn is_synchronous(&self) -> bool {
        matches!(self.kind, BodyKind::Synchronous)
    }

    pub fn never_returns(&self) -> bool {
        matches!(self.output, Some(Type::Never(_)))
    }

    /// Returns the output type as it can be written inside the function.
    pub fn get_nameable_output(&self) -> Option<Type> {
        let mut output = self.output.clone().filter(|_| !self.never_returns())?;
        erase_impl_trait(&mut output);
        Some(output)
    }

    pub fn has_impl_trait(&self) -> bool {
        self.output.clone().as_mut().is_some_and(erase_impl_trait)
    }
}

fn parse_sole_async_block(braces: &Group) -> Option<(Option<Box<Expr>>, Block)> {
    let mut block: Block = syn::parse2(braces.to_token_stream()).ok()?;
    let (Some(Stmt::Expr(expression, None)), None) = (block.stmts.pop(), block.stmts.pop()) else {
        return None;
    };
    match expression {
        Expr::Async(future) => Some((None, future.block)),
        Expr::Call(call) if call.args.len() == 1 && is_box_pin(&call.func) => {
            match call.args.into_iter().next()? {
                Expr::Async(future) => Some((Some(call.func), future.block)),
                _ => None,
            }
        }
        _ => None,
    }
}

fn is_box_pin(function: &Expr) -> bool {
    let Expr::Path(function) = function else { return false };
    let names: Vec<_> =
        function.path.segments.iter().map(|segment| segment.ident.to_string()).collect();
    names.ends_with(&["Box".to_owned(), "pin".to_owned()])
}

/// Returns the output type of the future `return_type`, unless an opaque type hides it.
fn find_future_output(return_type: Type) -> Option<Type> {
    struct OutputFinder<'a>(Option<&'a Type>);

    impl<'a> Visit<'a> for OutputFinder<'a> {
        fn visit_assoc_type(&mut self, binding: &'a AssocType) {
            if binding.ident == "Output" {
                self.0.get_or_insert(&binding.ty);
            }
        }
    }

    let mut finder = OutputFinder(None);
    finder.visit_type(&return_type);
    finder.0.cloned().or_else(|| {
        let span = mark_generated(return_type.span());
        (!erase_impl_trait(&mut return_type.clone())).then(
            || parse_quote_spanned!(span=> <#return_type as ::core::future::IntoFuture>::Output),
        )
    })
}

/// Replaces each `impl Trait` in `root` with `_`. Returns whether there was one.
fn erase_impl_trait(root: &mut Type) -> bool {
    struct Eraser {
        has_erased: bool,
    }

    impl VisitMut for Eraser {
        fn visit_type_mut(&mut self, node: &mut Type) {
            if matches!(node, Type::ImplTrait(_)) {
                *node = parse_quote!(_);
                self.has_erased = true;
            }
            visit_mut::visit_type_mut(self, node);
        }
    }

    let mut eraser = Eraser { has_erased: false };
    eraser.visit_type_mut(root);
    eraser.has_erased
}
