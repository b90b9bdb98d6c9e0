//! A locked function with its attributes parsed.

use proc_macro2::TokenStream;
use syn::spanned::Spanned;
use syn::{Meta, Result};

use crate::argument::{Argument, KeyPart, OptionUses};
use crate::body::Body;
use crate::function::Function;
use crate::names::NameSet;
use crate::options::Options;
use crate::request_value::{RequestValue, parse_request_values};

pub struct Model {
    /// The function without this crate's attributes.
    pub function: Function,
    pub body: Body,
    /// The options of each lock, outermost first.
    pub locks: Vec<Options>,
    pub request_values: Vec<RequestValue>,
    pub arguments: Vec<Argument>,
}

impl Model {
    /// `locks` are the attributes that are already parsed and removed from `function`.
    pub fn new(mut locks: Vec<Options>, mut function: Function) -> Result<Self> {
        for attribute in function.take_attributes("redis_lock") {
            let tokens = match &attribute.meta {
                Meta::Path(_) => TokenStream::new(),
                meta => meta.require_list()?.tokens.clone(),
            };
            locks.push(Options::parse(tokens, attribute.span())?);
        }
        let mut request_values = Vec::new();
        for attribute in function.take_attributes("lock_request") {
            request_values.extend(parse_request_values(&attribute)?);
        }
        let uses = OptionUses {
            request: NameSet::from_expressions(
                locks.iter().flat_map(Options::get_request_expressions),
            ),
            handlers: NameSet::from_expressions(
                locks.iter().flat_map(Options::get_handler_expressions),
            ),
        };
        let inputs = function.signature.inputs.iter_mut().enumerate();
        let arguments = inputs
            .map(|(index, input)| Argument::extract(input, index, &uses))
            .collect::<Result<_>>()?;
        Ok(Self {
            body: Body::from_function(&function)?,
            function,
            locks,
            request_values,
            arguments,
        })
    }

    pub fn get_key_parts(&self) -> impl Iterator<Item = &KeyPart> {
        self.arguments.iter().flat_map(|argument| &argument.parts)
    }
}
