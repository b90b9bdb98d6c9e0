//! Parses the options of one `#[redis_lock(...)]`.

use std::time::Duration;

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote};
use syn::ext::IdentExt;
use syn::parse::{Parse, ParseStream, Parser};
use syn::spanned::Spanned;
use syn::{
    Error, Expr, ExprLit, ExprUnary, Ident, Lit, LitBool, LitStr, Path, Result, Token, UnOp,
};

/// An option's value, and its name as the span of errors.
pub struct ParsedOption<T> {
    pub name: Ident,
    pub value: T,
}

pub enum DurationExpr {
    Literal(Duration),
    Computed(Box<Expr>),
}

/// Defines [`Options`] from one row per option: the field, its type, its name in the attribute, its
/// parser, and an example value. An option without an example is a flag.
macro_rules! define_options {
    ($($field:ident: $type:ty = $name:literal, $parse:expr, $example:expr;)*) => {
        #[derive(Default)]
        pub struct Options {
            $(pub $field: Option<ParsedOption<$type>>,)*
        }

        const OPTION_NAMES: &[&str] = &[$($name),*];

        impl Options {
            fn parse_value(&mut self, name: Ident, input: ParseStream<'_>) -> Result<()> {
                match name.to_string().as_str() {
                    $($name => parse_into(&mut self.$field, name, input, $parse, $example),)*
                    unknown => Err(Error::new(name.span(), describe_unknown_option(unknown))),
                }
            }
        }
    };
}

define_options! {
    value: Expr = "value", parse_string, Some("\"order\"");
    suffix: Expr = "suffix", parse_string, Some("\"x\"");
    global: bool = "global", parse_flag, None;
    key: Expr = "key", Expr::parse, Some("format!(\"order:{id}\")");
    blocked: bool = "blocked", parse_flag, None;
    timeout: DurationExpr = "timeout", parse_duration, Some("\"1s\"");
    error: Expr = "error", parse_string, Some("\"Try again.\"");
    live_time: DurationExpr = "live_time", parse_duration, Some("\"30s\"");
    watchdog: bool = "watchdog", parse_flag, None;
    client: Expr = "client", Expr::parse, Some("self.locks");
    on_busy: Expr = "on_busy", Expr::parse, Some("Ok(None)");
    on_error: Expr = "on_error", parse_ungrouped, Some("|error| ...");
    on_lost: Ident = "on_lost", |input| parse_variant(input, ["Cancel", "Finish"]), Some("\"finish\"");
    release: Ident = "release", |input| parse_variant(input, ["Confirmed", "Background"]), Some("\"background\"");
    reentrant: bool = "reentrant", parse_flag, None;
    fair: bool = "fair", parse_flag, None;
    shared: bool = "shared", parse_flag, None;
    permits: Expr = "permits", parse_permits, Some("5");
    hold_at_least: DurationExpr = "hold_at_least", parse_duration, Some("\"5m\"");
    hold_at_most: DurationExpr = "hold_at_most", parse_duration, Some("\"10m\"");
    once: DurationExpr = "once", parse_duration, Some("\"24h\"");
    fingerprint: Expr = "fingerprint", Expr::parse, Some("(order.cents, &order.currency)");
    on_unfinished: Ident = "on_unfinished", |input| parse_variant(input, ["Refuse", "Rerun"]), Some("\"rerun\"");
    every: DurationExpr = "every", parse_duration, Some("\"1h\"");
    label: Expr = "label", parse_ungrouped, Some("request_id");
    crate_path: Path = "crate", parse_crate_path, Some("my_crate::locks");
}

/// The names that other libraries use, in lowercase without underscores, and the equivalent here.
const FOREIGN_NAMES: &[(&[&str], &str)] = &[
    (
        &["ttl", "lease", "leasetime", "expire", "expires", "expiry", "expiration", "duration"],
        "the lease is `live_time = \"30s\"`, and a hard limit is `hold_at_most = \"10m\"`",
    ),
    (
        &["wait", "waittime", "retry", "retries", "retrycount", "retrydelay", "acquiretimeout"],
        "to wait for a busy lock, write `blocked, timeout = \"1s\"`",
    ),
    (&["name", "lockname", "prefix", "resource"], "the lock's name is `value = \"order\"`"),
    (&["renew", "autorenew", "extend"], "renewal is `watchdog`, which is on by default"),
    (&["read", "readonly"], "a read lock is `shared`"),
    (&["semaphore", "limit", "concurrency"], "a limit on holders is `permits = 5`"),
    (&["message", "msg"], "the message of a busy lock is `error = \"...\"`"),
    (&["fallback"], "the result for a busy lock is `on_busy = ...`"),
    (
        &["idempotent", "idempotency", "dedupe", "cache"],
        "to run once per key, write `once = \"24h\"`",
    ),
    (&["period", "interval", "schedule", "cron"], "to run once per period, write `every = \"1h\"`"),
    (&["lockatleastfor"], "write `hold_at_least = \"5m\"`"),
    (&["lockatmostfor"], "write `hold_at_most = \"10m\"`"),
];

impl Options {
    pub fn parse(tokens: TokenStream, attribute_span: Span) -> Result<Self> {
        let parser = |input: ParseStream<'_>| {
            let mut options = Self::default();
            if starts_with_lock_name(input) {
                let name = Ident::new("value", attribute_span);
                options.value = Some(ParsedOption { name, value: parse_string(input)? });
                parse_separator(input)?;
            }
            while !input.is_empty() {
                let message =
                    "expected an option; only the first may be a bare name, so write `value = ...`";
                let name =
                    Ident::parse_any(input).map_err(|error| Error::new(error.span(), message))?;
                options.parse_value(name, input)?;
                parse_separator(input)?;
            }
            Ok(options)
        };
        parser.parse2(tokens)
    }

    pub fn get_crate_path(&self) -> TokenStream {
        let renamed = self.crate_path.as_ref().map(|option| option.value.to_token_stream());
        renamed.unwrap_or_else(|| quote!(::redislock_core))
    }

    /// Returns the name of the option that sets a key without parts: `global` or `key`.
    pub fn get_fixed_key_option(&self) -> Option<&Ident> {
        get_enabled_flag(&self.global).or(get_name(&self.key))
    }

    /// Returns the expressions that are evaluated before the lock is acquired.
    pub fn get_request_expressions(&self) -> impl Iterator<Item = &Expr> {
        let durations = self.get_durations().filter_map(|option| match &option.value {
            DurationExpr::Computed(expression) => Some(&**expression),
            DurationExpr::Literal(_) => None,
        });
        let others =
            [&self.key, &self.error, &self.client, &self.permits, &self.label, &self.fingerprint];
        others.into_iter().filter_map(get_value).chain(durations)
    }

    /// Returns the expressions that are evaluated instead of the body.
    pub fn get_handler_expressions(&self) -> impl Iterator<Item = &Expr> {
        [&self.on_busy, &self.on_error].into_iter().filter_map(get_value)
    }

    pub fn get_durations(&self) -> impl Iterator<Item = &ParsedOption<DurationExpr>> {
        [
            &self.timeout,
            &self.live_time,
            &self.hold_at_least,
            &self.hold_at_most,
            &self.every,
            &self.once,
        ]
        .into_iter()
        .flatten()
    }
}

pub fn get_name<T>(option: &Option<ParsedOption<T>>) -> Option<&Ident> {
    option.as_ref().map(|option| &option.name)
}

pub fn get_value<T>(option: &Option<ParsedOption<T>>) -> Option<&T> {
    option.as_ref().map(|option| &option.value)
}

/// Returns the name of `flag` if it is enabled.
pub fn get_enabled_flag(flag: &Option<ParsedOption<bool>>) -> Option<&Ident> {
    get_name(flag).filter(|_| get_value(flag) == Some(&true))
}

/// Whether `on_error` is `async |error| ...` or `|error| async { ... }`.
pub fn is_async_handler(handler: &Expr) -> bool {
    matches!(handler, Expr::Closure(closure)
        if closure.asyncness.is_some() || matches!(*closure.body, Expr::Async(_)))
}

pub fn parse_separator(input: ParseStream<'_>) -> Result<()> {
    if input.is_empty() { Ok(()) } else { input.parse::<Token![,]>().map(drop) }
}

fn parse_into<T>(
    field: &mut Option<ParsedOption<T>>,
    name: Ident,
    input: ParseStream<'_>,
    parse: fn(ParseStream<'_>) -> Result<T>,
    example: Option<&str>,
) -> Result<()> {
    if field.is_some() {
        return Err(Error::new(name.span(), format!("`{name}` is given twice; remove one")));
    }
    let value = match example {
        None => parse(input).map_err(|error| {
            Error::new(error.span(), format!("write `{name}`, `{name} = true` or `{name} = false`"))
        })?,
        Some(_) if input.parse::<Option<Token![=]>>()?.is_some() => parse(input)?,
        Some(example) => {
            let message = format!("`{name}` needs a value, as in `{name} = {example}`");
            return Err(Error::new(name.span(), message));
        }
    };
    *field = Some(ParsedOption { name, value });
    Ok(())
}

fn parse_flag(input: ParseStream<'_>) -> Result<bool> {
    Ok(input.parse::<Option<Token![=]>>()?.is_none() || input.parse::<LitBool>()?.value)
}

/// Whether the list starts with a literal, a macro call or a constant, which is the lock's name.
fn starts_with_lock_name(input: ParseStream<'_>) -> bool {
    match parse_ungrouped(&input.fork()) {
        Ok(Expr::Path(constant)) => constant
            .path
            .get_ident()
            .is_none_or(|name| !name.to_string().contains(char::is_lowercase)),
        expression => matches!(expression, Ok(Expr::Lit(_) | Expr::Macro(_))),
    }
}

/// Parses an expression without the invisible groups that `macro_rules!` puts around it.
fn parse_ungrouped(input: ParseStream<'_>) -> Result<Expr> {
    let mut expression = input.parse()?;
    while let Expr::Group(group) = expression {
        expression = *group.expr;
    }
    Ok(expression)
}

fn parse_string(input: ParseStream<'_>) -> Result<Expr> {
    match parse_ungrouped(input)? {
        Expr::Lit(ExprLit { lit, .. }) if !matches!(lit, Lit::Str(_)) => {
            Err(Error::new(lit.span(), "expected a string; write it in double quotes"))
        }
        expression => Ok(expression),
    }
}

fn parse_permits(input: ParseStream<'_>) -> Result<Expr> {
    let expression = parse_ungrouped(input)?;
    match &expression {
        Expr::Lit(ExprLit { lit: Lit::Int(count), .. }) if count.base10_parse::<u32>()? > 0 => {
            Ok(expression)
        }
        Expr::Lit(_) | Expr::Unary(ExprUnary { op: UnOp::Neg(_), .. }) => {
            let message = "`permits` must be an integer of at least 1, as in `permits = 5`";
            Err(Error::new_spanned(expression, message))
        }
        _ => Ok(expression),
    }
}

fn parse_duration(input: ParseStream<'_>) -> Result<DurationExpr> {
    const FIX: &str = "write milliseconds as an integer, or a string such as \"1s 500ms\"";
    match parse_ungrouped(input)? {
        Expr::Lit(ExprLit { lit: Lit::Int(count), .. }) if matches!(count.suffix(), "" | "u64") => {
            Ok(DurationExpr::Literal(Duration::from_millis(count.base10_parse()?)))
        }
        Expr::Lit(ExprLit { lit: Lit::Str(literal), .. }) => {
            let text = literal.value().trim().to_lowercase();
            let duration = text
                .parse()
                .map(Duration::from_millis)
                .or_else(|_| humantime::parse_duration(&text));
            duration.map(DurationExpr::Literal).map_err(|error| {
                Error::new(literal.span(), format!("invalid duration ({error}); {FIX}"))
            })
        }
        invalid @ (Expr::Lit(_) | Expr::Unary(ExprUnary { op: UnOp::Neg(_), .. })) => {
            Err(Error::new_spanned(invalid, format!("invalid duration; {FIX}")))
        }
        expression => Ok(DurationExpr::Computed(Box::new(expression))),
    }
}

/// Parses a string that names one of an enum's `variants`, in any case.
fn parse_variant(input: ParseStream<'_>, variants: [&str; 2]) -> Result<Ident> {
    let expression = parse_ungrouped(input)?;
    if let Expr::Lit(ExprLit { lit: Lit::Str(literal), .. }) = &expression
        && let text = literal.value()
        && let Some(variant) = variants.iter().find(|name| text.trim().eq_ignore_ascii_case(name))
    {
        return Ok(Ident::new(variant, expression.span()));
    }
    let [first, second] = variants.map(str::to_lowercase);
    Err(Error::new_spanned(expression, format!("write \"{first}\" or \"{second}\"")))
}

pub fn parse_crate_path(input: ParseStream<'_>) -> Result<Path> {
    if input.peek(LitStr) {
        input.parse::<LitStr>()?.parse()
    } else {
        input.call(Path::parse_mod_style)
    }
}

fn describe_unknown_option(unknown: &str) -> String {
    let lowercase = unknown.to_lowercase();
    let normalized = lowercase.trim_end_matches("_ms").trim_end_matches("_secs").replace('_', "");
    let equivalent = FOREIGN_NAMES.iter().find(|(names, _)| names.contains(&normalized.as_str()));
    let get_similarity = |name: &str| strsim::jaro_winkler(&lowercase, name);
    let closest =
        OPTION_NAMES.iter().max_by(|a, b| get_similarity(a).total_cmp(&get_similarity(b)));
    let fix = match (equivalent, closest.filter(|name| get_similarity(name) > 0.8)) {
        (Some((_, fix)), _) => (*fix).to_owned(),
        (None, Some(name)) => format!("did you mean `{name}`?"),
        (None, None) => format!("the options are {}", OPTION_NAMES.join(", ")),
    };
    format!("unknown option `{unknown}`; {fix}")
}
