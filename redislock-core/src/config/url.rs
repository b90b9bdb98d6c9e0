//! Parses the URL. It may list several hosts, so the `redis` crate receives one URL per host.

use redis::{
    ConnectionAddr, ConnectionInfo, IntoConnectionInfo, ProtocolVersion, RedisConnectionInfo,
};

use super::endpoint::{Address, Connector};
use super::schema::{Config, Tls};
use crate::LockError;

/// The kind of deployment, and the addresses at which to discover it.
pub(crate) enum Location {
    Memory(Option<String>),
    Standalone(Address),
    Quorum(Vec<Address>),
    Cluster(Vec<Address>),
    Sentinel { sentinels: Vec<Address>, name: String, connector: Box<Connector> },
}

const UNKNOWN_SCHEME: &str = "use redis://, rediss://, valkey://, unix://, redis+sentinel://, \
                              redis+cluster://, redis+quorum:// or memory://";

impl Config {
    pub(crate) fn parse_url(&self) -> Result<(Location, Connector), LockError> {
        if self.url.trim().is_empty() {
            return Err(LockError::config(
                "no Redis URL is set; set the variable REDIS_LOCK_URL=redis://host:6379, or set \
                 Config::url and pass the client to redislock_core::set_default",
            ));
        }
        self.parse_by_scheme().map_err(|cause| {
            LockError::config(format!("url = {:?}: {cause}", self.get_redacted_url()))
        })
    }

    fn parse_by_scheme(&self) -> Result<(Location, Connector), String> {
        let (scheme, remainder) = self.url.trim().split_once("://").ok_or(UNKNOWN_SCHEME)?;
        let scheme = scheme.to_lowercase();
        match scheme.split_once('+').unwrap_or((&scheme, "")) {
            ("memory", "") => {
                let name = Some(remainder.trim_end_matches('/')).filter(|name| !name.is_empty());
                Ok((Location::Memory(name.map(str::to_owned)), Connector::default()))
            }
            ("unix", "") | ("redis" | "valkey", "unix") => {
                let info = parse_single_url(&format!("unix://{remainder}"))?;
                Ok((Location::Standalone(get_address(&info)), self.build_connector(&info, false)?))
            }
            ("redis" | "valkey", topology) => self.parse_tcp_url(topology, remainder, false),
            ("rediss" | "valkeys", topology) if cfg!(feature = "tls") => {
                self.parse_tcp_url(topology, remainder, true)
            }
            ("rediss" | "valkeys", _) => Err("enable the `tls` feature of redislock-core".into()),
            _ => Err(UNKNOWN_SCHEME.into()),
        }
    }

    /// Parses `remainder`, the text after `://`. `topology` is the scheme's suffix after `+`.
    fn parse_tcp_url(
        &self,
        topology: &str,
        remainder: &str,
        uses_tls: bool,
    ) -> Result<(Location, Connector), String> {
        if remainder.contains("://") && remainder.contains(',') {
            return Err("write the scheme once, as in redis+cluster://host:port,host:port".into());
        }
        let (userinfo, remainder) = split_userinfo(remainder, !topology.is_empty())?;
        self.validate_userinfo(userinfo)?;
        let remainder = strip_protocol_option(&remainder)?;
        let (hosts, path) = remainder.split_once('/').unwrap_or((remainder, ""));
        let path = path.trim_end_matches('/');
        let ((primary_name, database), default_port) = match topology {
            "sentinel" => (path.split_once('/').unwrap_or((path, "")), 26379),
            _ => (("", path), 6379),
        };
        let parse_host = |host: &str| {
            let has_port = host.rsplit(']').next().is_some_and(|suffix| suffix.contains(':'));
            let port = if has_port { String::new() } else { format!(":{default_port}") };
            parse_single_url(&format!("redis://{userinfo}{}{port}/{database}", host.trim()))
        };
        let infos = hosts.split(',').map(parse_host).collect::<Result<Vec<_>, _>>()?;
        let connector = self.build_connector(&infos[0], uses_tls)?;
        let mut addresses: Vec<_> = infos.iter().map(get_address).collect();
        if (1..addresses.len()).any(|index| addresses[..index].contains(&addresses[index])) {
            return Err("a server is listed twice".into());
        }
        let location = match topology {
            "" if addresses.len() == 1 => Location::Standalone(addresses.remove(0)),
            "" => {
                return Err(
                    "several hosts need redis+sentinel, redis+cluster or redis+quorum".into()
                );
            }
            "quorum" if addresses.len() >= 3 => Location::Quorum(addresses),
            "quorum" => return Err("a quorum needs at least three servers".into()),
            "cluster" => Location::Cluster(addresses),
            "sentinel" if primary_name.is_empty() => {
                return Err("append the primary's name, as in /mymaster".into());
            }
            "sentinel" => Location::Sentinel {
                sentinels: addresses,
                name: primary_name.to_owned(),
                connector: Box::new(self.build_sentinel_connector(uses_tls)),
            },
            _ => return Err(UNKNOWN_SCHEME.into()),
        };
        Ok((location, connector))
    }

    /// Refuses `redis://name@host` without a password from another field. `redis-cli` reads `name`
    /// as a password, whereas the URL syntax makes it a username, which alone is never sent.
    fn validate_userinfo(&self, userinfo: &str) -> Result<(), String> {
        let has_password = userinfo.contains(':')
            || self.password.is_some()
            || self.password_file.is_some()
            || self.credentials.is_some();
        if has_password || matches!(userinfo, "" | "@" | "default@") {
            return Ok(());
        }
        Err("the text before @ is a username without a password; write :password@ or \
             username:password@"
            .into())
    }

    fn build_connector(&self, info: &ConnectionInfo, uses_tls: bool) -> Result<Connector, String> {
        if !uses_tls && self.tls != Tls::default() {
            return Err("tls files are set, but only a rediss URL uses TLS".into());
        }
        let login = info.redis_settings().clone().set_protocol(ProtocolVersion::RESP2);
        Ok(Connector {
            login: override_login(login, self.username.as_deref(), self.password.as_deref()),
            password_file: self.password_file.clone(),
            provider: self.credentials.clone(),
            tls: uses_tls.then(|| self.tls.clone()),
        })
    }

    fn build_sentinel_connector(&self, uses_tls: bool) -> Connector {
        let (username, password) =
            (self.sentinel_username.as_deref(), self.sentinel_password.as_deref());
        Connector {
            login: override_login(RedisConnectionInfo::default(), username, password),
            tls: uses_tls.then(|| self.tls.clone()),
            ..Connector::default()
        }
    }
}

/// Splits `text` into its `username:password@`, which may be empty, and the remainder. Each host of
/// a list may repeat the first host's userinfo.
fn split_userinfo(text: &str, is_host_list: bool) -> Result<(&str, String), String> {
    let (mut userinfo, remainder) = text.split_at(text.find('@').map_or(0, |index| index + 1));
    let mut remainder = remainder.replace(", ", ",").replace(&format!(",{userinfo}"), ",");
    if let Some((infix, _)) = remainder.rsplit_once('@') {
        if is_host_list && infix.contains(',') {
            return Err(
                "the hosts have different credentials, but all must accept the same; write \
                        them once before the first host, with any @ in the password as %40"
                    .into(),
            );
        }
        // The password contains an unescaped `@`.
        let (whole_userinfo, hosts) = text.split_at(text.rfind('@').map_or(0, |index| index + 1));
        (userinfo, remainder) = (whole_userinfo, hosts.to_owned());
    }
    if userinfo.contains(['/', '?', '#']) {
        return Err("write / ? # in a password as %2F %3F %23, or use the password setting".into());
    }
    Ok((userinfo, remainder))
}

/// Removes the `redis` crate's `?protocol=`, so that an application can share its URL with this
/// client. The option does not affect locks. Any other option is refused.
fn strip_protocol_option(text: &str) -> Result<&str, String> {
    let (address, query) = text.split_once('?').unwrap_or((text, ""));
    if text.contains('#')
        || form_urlencoded::parse(query.as_bytes()).any(|(key, _)| key != "protocol")
    {
        return Err(
            "it takes no options after ? or # except protocol; use the other settings".into()
        );
    }
    Ok(address)
}

fn override_login(
    mut login: RedisConnectionInfo,
    username: Option<&str>,
    password: Option<&str>,
) -> RedisConnectionInfo {
    if let Some(username) = username {
        login = login.set_username(username);
    }
    if let Some(password) = password {
        login = login.set_password(password);
    }
    login
}

fn parse_single_url(url: &str) -> Result<ConnectionInfo, String> {
    url.into_connection_info().map_err(|error| error.to_string())
}

fn get_address(info: &ConnectionInfo) -> Address {
    match info.addr() {
        ConnectionAddr::Tcp(host, port) => Address::Tcp { host: host.to_lowercase(), port: *port },
        other => Address::Unix(other.to_string().into()),
    }
}
