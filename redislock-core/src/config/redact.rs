//! Removes passwords from a URL before it appears in an error or a log line.

/// Returns `url` without any substring that could be a password, even if `url` is malformed.
pub(super) fn redact_url(url: &str) -> String {
    let is_scheme = |scheme: &str| !scheme.contains([':', '@']);
    let scheme_end = url.find("://").filter(|end| is_scheme(&url[..*end])).map_or(0, |end| end + 3);
    let (scheme, remainder) = url.split_at(scheme_end);
    let (userinfo, remainder) = match remainder.rsplit_once('@') {
        // The `@` may be inside a password in the query.
        Some((userinfo, _)) if userinfo.contains('=') => return format!("{scheme}***"),
        Some((_, remainder)) => ("***@", remainder),
        None => ("", remainder),
    };
    let address = remainder.split(['?', '=']).next().unwrap_or_default();
    // Without `@host`, `user:password` has the syntax of a host and a port.
    let is_port =
        |text: &str| text.split(['/', ',']).next().is_some_and(|port| port.parse::<u16>().is_ok());
    match address.split_once(':') {
        Some((host, port)) if !is_port(port) && !host.starts_with('[') => {
            format!("{scheme}{userinfo}{host}:***")
        }
        _ => format!("{scheme}{userinfo}{address}"),
    }
}
