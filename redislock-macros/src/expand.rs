//! Generates the locked function. The code only calls `redislock-core`, which has all the logic.
//!
//! Its size is the attribute's build cost, so the common case is one `.await` and no closure:
//!
//! ```text
//! let request = create_request(client, "order", "", labels, &[&part]).blocked();
//! match create_execution(request).run(async move { let id = id; { body } }, output_slot).await {
//!     Ok(value) => value,
//!     Err(error) => from_lock_error(error),
//! }
//! ```

use proc_macro2::{Delimiter, Group, Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::{Expr, Ident, Type};

use crate::argument::{Argument, Ownership};
use crate::body::BodyKind;
use crate::key::expand_request;
use crate::model::Model;
use crate::names::NameSet;
use crate::option_calls::expand_option_calls;
use crate::options::{Options, get_value, is_async_handler};
use crate::span::{create_local, mark_generated, relocate_tokens};
use crate::validate::NO_KEY_PART;

pub fn expand_function(model: Model) -> TokenStream {
    let bindings = model.arguments.iter().map(Argument::expand_body_binding);
    let block = &model.body.block;
    let mut statements = quote!(#(#bindings)* #block);
    for (depth, options) in model.locks.iter().enumerate().rev() {
        statements = LockExpander::new(&model, options, depth > 0).expand_lock(&statements);
    }
    if let BodyKind::ReturnsFuture { pin } = &model.body.kind {
        let typed_return = expand_typed_return(&model);
        statements = quote!(async move { #typed_return #statements });
        if let Some(pin) = pin {
            statements = quote!(#pin(#statements));
        }
    }
    if let Some(check) = expand_conditional_parts_check(&model) {
        statements = quote!(#check #statements);
    }
    let mut function = model.function;
    let mut body = Group::new(Delimiter::Brace, statements);
    body.set_span(function.body.span());
    function.body = body.into();
    function.into_token_stream()
}

/// Fails the build in a configuration that disables every key part.
fn expand_conditional_parts_check(model: &Model) -> Option<TokenStream> {
    let conditions: Vec<_> = model.get_key_parts().map(|part| &part.predicates).collect();
    let has_unconditional_part =
        !model.request_values.is_empty() || conditions.iter().any(|it| it.is_empty());
    (!conditions.is_empty() && !has_unconditional_part).then(|| {
        let conditions = conditions.iter().map(|predicates| quote!(all(#(#predicates),*)));
        quote_spanned! {model.function.signature.ident.span()=>
            #[cfg(not(any(#(#conditions),*)))]
            ::core::compile_error!(#NO_KEY_PART);
        }
    })
}

/// A `return` that is never reached. It fixes a block's type, which `?` and coercions need.
fn expand_typed_return(model: &Model) -> Option<TokenStream> {
    let (output, value) = (model.body.get_nameable_output()?, create_local("value"));
    Some(quote! {
        if let ::core::option::Option::Some(#value) = ::core::option::Option::None::<#output> {
            return #value;
        }
    })
}

/// Expands one `#[redis_lock]`.
struct LockExpander<'a> {
    model: &'a Model,
    options: &'a Options,
    /// Whether another `#[redis_lock]` on the same function encloses this one.
    is_stacked: bool,
    crate_path: TokenStream,
    /// The module `__private`.
    private: TokenStream,
    /// The span of the return type.
    output_span: Span,
    /// The variables that `on_error` captures.
    error_handler_names: NameSet,
}

impl<'a> LockExpander<'a> {
    fn new(model: &'a Model, options: &'a Options, is_stacked: bool) -> Self {
        let crate_path = options.get_crate_path();
        let first_output_token =
            model.body.output.as_ref().and_then(|it| it.to_token_stream().into_iter().next());
        Self {
            model,
            options,
            is_stacked,
            private: quote!(#crate_path::__private),
            crate_path,
            output_span: mark_generated(
                first_output_token.map_or_else(Span::call_site, |it| it.span()),
            ),
            error_handler_names: (get_value(&options.on_error).map(NameSet::from_free_variables))
                .unwrap_or_default(),
        }
    }

    /// Acquires the lock and runs `statements` under it.
    fn expand_lock(&self, statements: &TokenStream) -> TokenStream {
        let arguments = &self.model.arguments;
        let moves = arguments.iter().filter(|_| self.is_stacked).map(Argument::expand_move);
        let borrows = arguments.iter().map(Argument::expand_borrow);
        let base_request = expand_request(self.model, self.options, &self.crate_path);
        let (request, option_calls) =
            (create_local("request"), expand_option_calls(self.options, self.is_stacked));
        let call = if self.model.body.is_synchronous() {
            self.expand_synchronous_call(&request, statements)
        } else {
            self.expand_async_call(&request, statements)
        };
        quote! {
            #(#moves)*
            let #request = { #(#borrows)* #base_request #option_calls };
            #call
        }
    }

    /// The body is inline where possible, so that `#[track_caller]` applies to it. The destructor
    /// of the scope releases the lock on every exit.
    fn expand_synchronous_call(&self, request: &Ident, statements: &TokenStream) -> TokenStream {
        let private = &self.private;
        let [scope, value, probe] = ["_scope", "value", "probe"].map(create_local);
        let expand_closure_call = || {
            let typed_return = expand_typed_return(self.model);
            quote!(#private::call_body(move || { #typed_return #statements }))
        };
        let never_returns = self.model.body.never_returns();
        // Only a closure can take `self` and drop it before the release. An opaque return type
        // needs a `return` to be inferred before the probe.
        let needs_closure = self.get_receiver_ownership() == Some(Ownership::Owned)
            || matches!(self.model.body.output, Some(Type::ImplTrait(_)));
        let body = if self.options.once.is_some() {
            let (call, record) = (expand_closure_call(), quote!(#scope.record_result(&#value)));
            let record = relocate_tokens(record, self.output_span);
            quote!({ let #value = #call; #record; #value })
        } else if needs_closure {
            let (call, keyword) = (expand_closure_call(), (!never_returns).then(|| quote!(return)));
            quote!(#keyword #call)
        } else {
            quote!({ #statements })
        };
        // This follows the body, which infers the type behind an `impl Trait`.
        let output_check = (!never_returns).then(|| {
            let check = self.expand_output_check(&probe, true);
            quote!(let #probe = #private::OutputProbe::new(); #check)
        });
        let enter = match self.options.once {
            Some(_) => quote!(enter_blocking_once),
            None => quote!(enter_blocking),
        };
        let error_arm = self.expand_error_arm(output_check);
        quote! {
            match #private::#enter(#request) {
                ::core::result::Result::Ok(#scope) => #body,
                #error_arm
            }
        }
    }

    fn expand_async_call(&self, request: &Ident, statements: &TokenStream) -> TokenStream {
        let Self { options, private, .. } = self;
        let runs_to_completion = get_value(&options.on_lost).is_some_and(|it| it == "Finish");
        let shares_arguments = runs_to_completion && self.get_handler_arguments().next().is_some();
        let new_execution = quote!(#private::create_execution(#request));
        if options.on_busy.is_none() && options.once.is_none() && !shares_arguments {
            return self.expand_cancellable_run(&new_execution, statements);
        }
        // The arguments move into the body only after the acquire, so the handlers can use them.
        let execution = create_local("execution").into_token_stream();
        let run = if shares_arguments {
            let run = self.expand_run(&execution, statements, true);
            quote!(#private::unwrap_finished(#run))
        } else {
            self.expand_cancellable_run(&execution, statements)
        };
        let start = if options.once.is_some() { quote!(start_once) } else { quote!(start) };
        let error_arm = self.expand_error_arm(None);
        quote! {
            match #new_execution.#start().await {
                ::core::result::Result::Ok(#execution) => { #run }
                #error_arm
            }
        }
    }

    /// Runs the body and handles its error. `on_error` may follow a cancelled body, so the body
    /// gets a clone or a reborrow of each argument that `on_error` uses.
    fn expand_cancellable_run(
        &self,
        execution: &TokenStream,
        statements: &TokenStream,
    ) -> TokenStream {
        let (mut copies, mut is_move) = (TokenStream::new(), true);
        for argument @ Argument { name, ownership, .. } in self.get_handler_arguments() {
            let copy = match ownership {
                Ownership::SharedReference => continue,
                _ if argument.is_receiver() => {
                    is_move = *ownership == Ownership::Owned;
                    continue;
                }
                Ownership::MutableReference => quote!(&mut *#name),
                Ownership::Owned => {
                    let (private, span) = (&self.private, mark_generated(name.span()));
                    let clone =
                        relocate_tokens(quote!(#private::CloneArgument::clone_argument), span);
                    quote_spanned!(span=> #clone(&#name))
                }
            };
            copies.extend(argument.expand_statement(quote!(let #name = #copy;)));
        }
        let mut run = self.expand_run(execution, statements, is_move);
        if !copies.is_empty() {
            run = quote!({ #copies #run });
        }
        let [value, error] = ["value", "error"].map(create_local);
        let handler = self.expand_error_handler(&error);
        if get_value(&self.options.on_error).is_some_and(is_async_handler) {
            // The result, which may not be `Send`, must go out of scope before the handler awaits.
            return quote! {
                let #error = match #run {
                    ::core::result::Result::Ok(#value) => return #value,
                    ::core::result::Result::Err(#error) => #error,
                };
                #handler
            };
        }
        quote! {
            match #run {
                ::core::result::Result::Ok(#value) => #value,
                ::core::result::Result::Err(#error) => #handler,
            }
        }
    }

    /// Awaits the body under `execution`. Without `is_move`, the body reborrows `self`.
    fn expand_run(
        &self,
        execution: &TokenStream,
        statements: &TokenStream,
        is_move: bool,
    ) -> TokenStream {
        let (private, typed_return) = (&self.private, expand_typed_return(self.model));
        let [body, probe, slot] = ["body", "probe", "slot"].map(create_local);
        let capture = is_move.then(|| quote!(move));
        let output_check = if typed_return.is_some() {
            self.expand_output_check(&probe, self.model.body.has_impl_trait())
        } else {
            // The type may not be inferred yet, and would then be taken for a future.
            quote!(let _: &#private::OutputProbe<_, ()> = &#probe;)
        };
        let mut new_slot = quote!(#probe.create_output_slot());
        if self.options.once.is_some() {
            new_slot = relocate_tokens(
                quote!(#private::RecordingSlot::new(&#body, #new_slot)),
                self.output_span,
            );
        }
        quote! {
            {
                let #body = async #capture { #typed_return #statements };
                let #probe = #private::OutputProbe::for_future(&#body);
                #output_check
                let #slot = #new_slot;
                #execution.run(#body, #slot)
            }.await
        }
    }

    /// Rejects an output that contains a future. With `infers_from_return`, the probe first takes
    /// the function's return type, including the bounds of an `impl Trait`.
    fn expand_output_check(&self, probe: &Ident, infers_from_return: bool) -> TokenStream {
        let value = create_local("value");
        let inference = infers_from_return.then(|| {
            quote!(if let ::core::option::Option::Some(#value) = #probe.get_none() { return #value; })
        });
        let private = &self.private;
        let check = quote!(#private::reject_future(#probe.find_future()););
        inference.into_iter().chain([relocate_tokens(check, self.output_span)]).collect()
    }

    /// Expands the match arm for a call that did not acquire its lock. It starts with `prelude`.
    fn expand_error_arm(&self, prelude: Option<TokenStream>) -> TokenStream {
        let Self { options, crate_path, private, .. } = self;
        let [value, error] = ["value", "error"].map(create_local);
        let replay = options.once.is_some().then(|| {
            let replay = relocate_tokens(quote!(#private::replay_output(#error)), self.output_span);
            quote! {
                let #error = match #replay {
                    ::core::result::Result::Ok(#value) => return #value,
                    ::core::result::Result::Err(#error) => #error,
                };
            }
        });
        let mut handler = self.expand_error_handler(&error);
        if let Some(result) = get_value(&options.on_busy) {
            let bindings = self.expand_handler_bindings(&NameSet::from_expressions([result]));
            handler = quote! {
                match #error {
                    #crate_path::LockError::Busy { .. } => { #bindings #result }
                    #error => #handler,
                }
            };
        }
        quote!(::core::result::Result::Err(#error) => { #prelude #replay #handler })
    }

    /// Expands to the function's result for `error`.
    fn expand_error_handler(&self, error: &Ident) -> TokenStream {
        let private = &self.private;
        let Some(handler) = get_value(&self.options.on_error) else {
            let convert = quote!(#private::FromLockError::from_lock_error);
            let convert = relocate_tokens(convert, self.output_span);
            return quote_spanned!(self.output_span=> #convert(#error));
        };
        let bindings = self.expand_handler_bindings(&self.error_handler_names);
        match handler {
            // Inlined, because the future of an async closure is not always known to be `Send`.
            Expr::Closure(closure) if is_async_handler(handler) => {
                let (parameter, body) = (closure.inputs.first(), &closure.body);
                let suffix = closure.asyncness.is_none().then(|| quote!(.await));
                quote!({ #bindings let #parameter = #error; #body #suffix })
            }
            _ => quote!({ #bindings #private::handle_error(#error, #handler) }),
        }
    }

    fn expand_handler_bindings(&self, names: &NameSet) -> TokenStream {
        self.model.arguments.iter().filter_map(|it| it.expand_handler_binding(names)).collect()
    }

    /// Returns the arguments that `on_error` uses.
    fn get_handler_arguments(&self) -> impl Iterator<Item = &Argument> {
        let is_used = |name| self.error_handler_names.contains(name);
        self.model.arguments.iter().filter(move |argument| argument.get_user_names().any(is_used))
    }

    fn get_receiver_ownership(&self) -> Option<Ownership> {
        self.model.arguments.first().filter(|first| first.is_receiver()).map(|it| it.ownership)
    }
}
