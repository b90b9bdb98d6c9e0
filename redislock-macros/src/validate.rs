//! Rejects each misuse with an error at its token that names the fix. A valid model always expands.

use std::time::Duration;

use proc_macro2::Span;
use syn::ext::IdentExt;
use syn::visit::Visit;
use syn::{Error, Expr, ExprLit, Lit, LitStr, Result, Type};

use crate::argument::Argument;
use crate::model::Model;
use crate::names::{NameSet, find_placeholders, split_words};
use crate::options::{
    DurationExpr, Options, ParsedOption, get_enabled_flag, get_name, get_value, is_async_handler,
};

pub const NO_KEY_PART: &str = "this function has no key part; mark an argument with #[lock_param], \
    add #[lock_request(...)], or write `global` for one lock over all calls";

const MIN_DURATION: Duration = Duration::from_millis(10);
const MAX_LABEL_BYTES: usize = 256;

pub fn validate_model(model: &Model) -> Result<()> {
    for options in &model.locks {
        validate_options(options)?;
        validate_key_parts(model, options)?;
        validate_literals(model, options)?;
        validate_signature(model, options)?;
        validate_once(model, options)?;
    }
    Ok(())
}

fn reject(span: Span, message: &str) -> Result<()> {
    Err(Error::new(span, message))
}

fn get_literal_duration(option: &Option<ParsedOption<DurationExpr>>) -> Option<Duration> {
    match get_value(option)? {
        DurationExpr::Literal(duration) => Some(*duration),
        DurationExpr::Computed(_) => None,
    }
}

/// Rejects options that are out of range or contradict each other.
fn validate_options(options: &Options) -> Result<()> {
    let (global, shared) = (get_enabled_flag(&options.global), get_enabled_flag(&options.shared));
    let [key, permits] = [&options.key, &options.permits].map(get_name);
    let [once, every] = [&options.once, &options.every].map(get_name);
    let is_label_too_long = matches!(
        get_value(&options.label),
        Some(Expr::Lit(ExprLit { lit: Lit::Str(text), .. })) if text.value().len() > MAX_LABEL_BYTES
    );
    let hold_limits = get_literal_duration(&options.hold_at_least)
        .zip(get_literal_duration(&options.hold_at_most));
    let find_too_short = |option| {
        get_name(option)
            .filter(|_| get_literal_duration(option).is_some_and(|it| it < MIN_DURATION))
    };
    let violations = [
        (
            get_name(&options.timeout).filter(|_| get_enabled_flag(&options.blocked).is_none()),
            "`timeout` is how long a blocked call waits; add `blocked`, or remove `timeout`",
        ),
        (key.and(global), "`global` and `key` both set the key; remove one"),
        (
            global.filter(|_| options.value.is_none()),
            "a global lock needs a name; add `value = \"...\"`",
        ),
        (
            key.and(get_name(&options.suffix)),
            "`key` is the whole key, so `suffix` would be ignored; move the suffix into `key`",
        ),
        (
            options.value.as_ref().and(key),
            "`key` is the whole key, so the lock's name would be ignored; remove the name, or \
             replace `key` with #[lock_param] on an argument",
        ),
        (
            shared.and(permits),
            "`shared` admits any number of readers and `permits` a fixed number of holders; remove one",
        ),
        (
            get_name(&options.hold_at_least)
                .filter(|_| hold_limits.is_some_and(|(minimum, maximum)| minimum > maximum)),
            "`hold_at_least` is longer than `hold_at_most`; shorten it",
        ),
        (
            once.and(shared.or(permits)),
            "`once` needs an exclusive lock, or duplicates would run together; remove this option",
        ),
        (
            every.and(shared.or(permits)),
            "`every` needs an exclusive lock, since one call runs per period; remove this option",
        ),
        (
            once.and(every),
            "`once` replays a stored value and `every` runs again in each period; remove one",
        ),
        (
            get_name(&options.fingerprint)
                .or(get_name(&options.on_unfinished))
                .filter(|_| once.is_none()),
            "this option applies only to `once`; add `once = \"24h\"`, or remove it",
        ),
        (
            get_name(&options.label).filter(|_| is_label_too_long),
            "`label` is limited to 256 bytes; shorten it",
        ),
        (
            [&options.live_time, &options.hold_at_most, &options.once, &options.every]
                .into_iter()
                .find_map(find_too_short),
            "this duration must be at least 10 ms, and a bare number is milliseconds; write it as in \"30s\"",
        ),
    ];
    violations.into_iter().try_for_each(|(option, message)| {
        option.map_or(Ok(()), |option| reject(option.span(), message))
    })
}

fn validate_key_parts(model: &Model, options: &Options) -> Result<()> {
    let has_parts = !model.request_values.is_empty() || model.get_key_parts().next().is_some();
    let parts_are_used = model.locks.iter().any(|lock| lock.get_fixed_key_option().is_none());
    match options.get_fixed_key_option() {
        None if !has_parts => reject(model.function.signature.ident.span(), NO_KEY_PART),
        Some(option) if has_parts && !parts_are_used => reject(
            option.span(),
            &format!("`{option}` excludes #[lock_param] and #[lock_request]; remove it or them"),
        ),
        _ => Ok(()),
    }
}

fn validate_once(model: &Model, options: &Options) -> Result<()> {
    let Some(once) = get_name(&options.once) else { return Ok(()) };
    // An inner lock's `Lost` would be an `Err` to `once`, which lets a duplicate run.
    if !model.locks.last().is_some_and(|innermost| std::ptr::eq(innermost, options)) {
        return reject(
            once.span(),
            "`once` must be on the innermost lock; move this attribute below the other #[redis_lock]",
        );
    }
    if options.get_fixed_key_option().is_none() && model.get_key_parts().any(|part| part.is_each) {
        return reject(
            once.span(),
            "`once` stores its value under one key, and `each` produces several; remove `each`, or add \
             a second #[redis_lock(key = ..., once = ...)] below this one",
        );
    }
    match get_value(&options.fingerprint) {
        Some(Expr::Lit(ExprLit { lit: Lit::Str(literal), .. }))
            if is_quoted_expression(model, &literal.value()) =>
        {
            reject(literal.span(), "`fingerprint` takes an expression; remove the quotes")
        }
        _ => Ok(()),
    }
}

fn starts_with_argument(model: &Model, text: &str) -> bool {
    let mut names = model.arguments.iter().flat_map(Argument::get_user_names);
    split_words(text).next().is_some_and(|word| names.any(|name| name.unraw() == word))
}

/// Whether `text` is an argument or one of its fields, such as `order.id`.
fn is_quoted_expression(model: &Model, text: &str) -> bool {
    let root = text.trim_start_matches('&').split('.').next().unwrap_or_default();
    starts_with_argument(model, root) && split_words(root).count() == 1
}

/// Rejects a string literal that was meant to be interpolated, such as `key = "order:{id}"`.
fn validate_literals(model: &Model, options: &Options) -> Result<()> {
    let get_names = || model.arguments.iter().flat_map(|argument| argument.get_user_names());
    let starts_with_argument = |text: &str| starts_with_argument(model, text);
    // The placeholders of `format!`, of Spring's expression language and of shell templates.
    let interpolates_argument = |text: &str| {
        find_placeholders(text).map(str::trim).any(starts_with_argument)
            || text.split(['#', '$']).skip(1).any(starts_with_argument)
    };

    if let Some(Expr::Lit(ExprLit { lit: Lit::Str(literal), .. })) = get_value(&options.key) {
        let text = literal.value();
        if is_quoted_expression(model, &text) || find_placeholders(&text).next().is_some() {
            return reject(literal.span(), KEY_IS_CONSTANT);
        }
    }
    let named_options = [
        &options.key,
        &options.value,
        &options.suffix,
        &options.error,
        &options.label,
        &options.fingerprint,
    ];
    for ParsedOption { name, value } in named_options.into_iter().flatten() {
        let mut collector = LiteralCollector(Vec::new());
        collector.visit_expr(value);
        let is_template = |literal: &&&LitStr| match literal.value() {
            // A message may well contain `#order` or `$amount`.
            text if name == "error" || name == "label" => {
                find_placeholders(&text).any(starts_with_argument)
            }
            text => interpolates_argument(&text),
        };
        let Some(literal) = collector.0.iter().find(is_template) else { continue };
        // An expression that uses an argument may fill in the template itself.
        let used_names = NameSet::from_expressions([value]);
        if get_names().any(|name| used_names.contains(name)) {
            continue;
        }
        let message = if name == "key" {
            KEY_IS_CONSTANT.to_owned()
        } else if name == "value" || name == "suffix" {
            format!(
                "`{name}` is a constant, and this placeholder is not interpolated; remove it, and \
                 mark the argument with #[lock_param]"
            )
        } else {
            format!("a string literal is not interpolated; write `{name} = format!(...)`")
        };
        return reject(literal.span(), &message);
    }
    Ok(())
}

const KEY_IS_CONSTANT: &str = "a string literal is not interpolated, so all calls would share one \
    lock; write `key = format!(\"order:{id}\")`, or for one lock with this name, `\"...\", global`";

/// Collects the string literals outside macro calls.
struct LiteralCollector<'a>(Vec<&'a LitStr>);

impl<'a> Visit<'a> for LiteralCollector<'a> {
    fn visit_lit_str(&mut self, literal: &'a LitStr) {
        self.0.push(literal);
    }
}

fn validate_signature(model: &Model, options: &Options) -> Result<()> {
    let signature = &model.function.signature;
    if let Some(constness) = signature.constness {
        return reject(constness.span, "a locked function cannot be `const`; remove it");
    }
    if model.body.is_synchronous() {
        if let Some(action) = get_value(&options.on_lost).filter(|action| *action == "Cancel") {
            return reject(
                action.span(),
                "a synchronous function cannot be cancelled; make it an `async fn`, or remove \
                 `on_lost` and check `current()` before it commits",
            );
        }
        if let Some(handler) = options.on_error.as_ref().filter(|it| is_async_handler(&it.value)) {
            return reject(
                handler.name.span(),
                "a synchronous function cannot await `on_error`; make it an `async fn`, or remove \
                 `async` from `on_error`",
            );
        }
    }
    if let Some(Expr::Closure(closure)) = get_value(&options.on_error)
        && closure.inputs.len() != 1
    {
        let message = "`on_error` takes one parameter, the `LockError`; write `|error| ...`";
        return reject(closure.inputs_begin.span, message);
    }
    let returns_unit =
        matches!(&model.body.output, Some(Type::Tuple(tuple)) if tuple.elems.is_empty());
    if returns_unit && options.on_error.is_none() {
        return reject(
            signature.ident.span(),
            "this function cannot report a `LockError`; return `Result<T, E>` with \
             `E: From<LockError>`, or add `on_error = |error| ...`",
        );
    }
    Ok(())
}
