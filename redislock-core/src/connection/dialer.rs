//! Opens an authenticated stream to an address, and names the cause when that fails.
//!
//! [`Dialer::prepare_endpoint`] needs the background runtime. [`Endpoint::open_stream`] uses no
//! timer and no file, so it can run on a caller's runtime.

use std::fmt::Display;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use redis::{Pipeline, RedisConnectionInfo, ServerError, Value};
use tokio::io::AsyncWriteExt;

use super::credentials::CredentialsSource;
use super::resolver::Resolver;
use super::stream::{self, Stream};
#[cfg(feature = "tls")]
use super::tls::{PemFiles, TlsContext};
use crate::config::{Address, Connector};
use crate::protocol::BackendErrorKind::{Misconfigured, Refused, Transient, Unreachable};
use crate::protocol::{BackendError, Timeouts};
use crate::time::Clock;

const TLS_HINT: &str = "if the port does not use TLS, use redis:// in url";

pub(crate) struct Dialer {
    /// Its provider has moved to `credentials`.
    connector: Connector,
    credentials: Option<CredentialsSource>,
    /// The setting to name when the server rejects the password.
    password_setting: &'static str,
    resolver: Resolver,
    #[cfg(feature = "tls")]
    tls: TlsContext,
}

/// The step that a connection attempt has reached, for the error of a timeout.
#[derive(Clone, Default)]
pub(super) struct Progress(Arc<Mutex<Step>>);

#[derive(Clone, Copy, Default)]
enum Step {
    Credentials,
    Lookup,
    #[default]
    Connect,
    #[cfg_attr(not(feature = "tls"), expect(dead_code, reason = "only TLS has this step"))]
    TlsHandshake,
    FirstReply,
}

/// Everything that one connection attempt needs, already fetched.
pub(super) struct Endpoint {
    label: String,
    transport: Transport,
    login: RedisConnectionInfo,
    password_setting: &'static str,
    /// Why the provider's credentials may be out of date.
    stale_reason: Option<String>,
}

enum Transport {
    Unix(PathBuf),
    Tcp(Vec<SocketAddr>),
    #[cfg(feature = "tls")]
    Tls(Vec<SocketAddr>, tokio_rustls::TlsConnector, rustls::pki_types::ServerName<'static>),
}

impl Progress {
    fn set_step(&self, step: Step) {
        *self.0.lock() = step;
    }

    pub fn describe_stall(&self) -> String {
        match *self.0.lock() {
            Step::Credentials => "the credentials provider has not returned".into(),
            Step::Lookup => "the DNS lookup has not returned".into(),
            Step::Connect => "the server has not accepted the connection".into(),
            Step::TlsHandshake => format!("no reply to the TLS handshake; {TLS_HINT}"),
            Step::FirstReply => "no reply on a new connection".into(),
        }
    }
}

impl Dialer {
    pub fn new(
        mut connector: Connector,
        password_setting: &'static str,
        timeouts: &Timeouts,
        clock: &Clock,
    ) -> Self {
        let create_source =
            |provider| CredentialsSource::new(provider, timeouts.credentials, clock.clone());
        Self {
            credentials: connector.provider.take().map(create_source),
            connector,
            password_setting,
            resolver: Resolver::new(clock.clone()),
            #[cfg(feature = "tls")]
            tls: TlsContext::default(),
        }
    }

    /// Accepts a certificate for `host` from servers that are addressed by IP. The first call wins.
    #[cfg_attr(not(feature = "tls"), expect(unused_variables, reason = "only TLS checks names"))]
    pub fn set_tls_service_name(&self, host: &str) {
        #[cfg(feature = "tls")]
        if let Ok(name) = host.to_owned().try_into() {
            let _ = self.tls.service_name.set(name);
        }
    }

    /// Reads credentials, certificates and DNS again, so that changes take effect.
    pub(super) async fn prepare_endpoint(
        &self,
        address: &Address,
        progress: &Progress,
    ) -> Result<Endpoint, BackendError> {
        let label = address.to_string();
        let unreachable = |cause| BackendError::new(Unreachable, &label, cause);
        let (mut login, mut password_setting) =
            (self.connector.login.clone(), self.password_setting);
        let mut stale_reason = None;
        if let Some(source) = &self.credentials {
            progress.set_step(Step::Credentials);
            let reading = source.get_credentials().await.map_err(unreachable)?;
            login = login.set_password(reading.value.password);
            if let Some(username) = reading.value.username {
                login = login.set_username(username);
            }
            (password_setting, stale_reason) = ("the credentials provider", reading.stale_reason);
        } else if let Some(path) = &self.connector.password_file {
            password_setting = "password_file";
            let contents = read_file(password_setting, path).await?;
            let password = String::from_utf8_lossy(&contents);
            login = login.set_password(password.trim_end_matches(['\r', '\n']));
        }
        progress.set_step(Step::Lookup);
        let transport = match address {
            Address::Unix(path) => Transport::Unix(path.clone()),
            Address::Tcp { host, port } => {
                let addresses =
                    self.resolver.resolve_host(host, *port).await.map_err(unreachable)?;
                match &self.connector.tls {
                    #[cfg(feature = "tls")]
                    Some(files) => self.prepare_tls(files, host, addresses).await?,
                    _ => Transport::Tcp(addresses),
                }
            }
        };
        Ok(Endpoint { label, transport, login, password_setting, stale_reason })
    }

    #[cfg(feature = "tls")]
    async fn prepare_tls(
        &self,
        paths: &crate::Tls,
        host: &str,
        addresses: Vec<SocketAddr>,
    ) -> Result<Transport, BackendError> {
        let (mut files, mut system_roots) = (PemFiles { authorities: None, identity: None }, None);
        if let Some(ca_file) = &paths.ca_file {
            files.authorities = Some(read_file("tls.ca_file", ca_file).await?);
        } else {
            let cause = "the system's root certificates cannot be read; set tls.ca_file";
            let roots = self.tls.load_system_roots().await;
            system_roots = Some(roots.ok_or_else(|| BackendError::new(Unreachable, host, cause))?);
        }
        if let (Some(cert_file), Some(key_file)) = (&paths.cert_file, &paths.key_file) {
            let chain = read_file("tls.cert_file", cert_file).await?;
            files.identity = Some((chain, read_file("tls.key_file", key_file).await?));
        }
        let misconfigured = |cause: &dyn Display| BackendError::new(Misconfigured, host, cause);
        let config = self.tls.build_config(files, system_roots).map_err(|it| misconfigured(&it))?;
        let name = host.to_owned().try_into().map_err(|error| misconfigured(&error))?;
        Ok(Transport::Tls(addresses, config.into(), name))
    }
}

impl Endpoint {
    /// Connects on the current runtime, and sends `AUTH`, `SELECT` and `commands` in one round
    /// trip. Returns the replies to `commands`.
    pub async fn open_stream(
        &self,
        commands: &Pipeline,
        progress: &Progress,
    ) -> Result<(Box<dyn Stream>, Vec<Value>), BackendError> {
        let mut stream = self.connect_transport(progress).await?;
        progress.set_step(Step::FirstReply);
        let mut setup = Pipeline::new();
        if let Some(password) = self.login.password() {
            setup.cmd("AUTH").arg(self.login.username()).arg(password);
        }
        let select_index = (self.login.db() != 0).then_some(setup.len());
        if select_index.is_some() {
            setup.cmd("SELECT").arg(self.login.db());
        }
        let request = [setup.get_packed_pipeline(), commands.get_packed_pipeline()].concat();
        // A server that rejects the connection sends an error before it closes, so the read comes
        // next even if the write fails.
        let _ = stream.write_all(&request).await.and(stream.flush().await);

        let (mut decoder, mut replies) = (Default::default(), Vec::new());
        for index in 0..setup.len() + commands.len() {
            let reply = redis::parse_redis_value_async(&mut decoder, &mut stream).await;
            match reply.map_err(|error| self.describe_disconnect(replies.first(), error))? {
                Value::ServerError(error) if index < setup.len() || error.code() == "NOAUTH" => {
                    return Err(self.describe_rejection(&error, Some(index) == select_index));
                }
                reply => replies.push(reply),
            }
        }
        Ok((stream, replies.split_off(setup.len())))
    }

    async fn connect_transport(
        &self,
        progress: &Progress,
    ) -> Result<Box<dyn Stream>, BackendError> {
        progress.set_step(Step::Connect);
        let unreachable = |error| BackendError::new(Unreachable, &self.label, error);
        match &self.transport {
            Transport::Unix(path) => stream::connect_unix(path).await.map_err(unreachable),
            Transport::Tcp(addresses) => {
                Ok(Box::new(stream::connect_tcp(addresses).await.map_err(unreachable)?))
            }
            #[cfg(feature = "tls")]
            Transport::Tls(addresses, connector, name) => {
                let stream = stream::connect_tcp(addresses).await.map_err(unreachable)?;
                progress.set_step(Step::TlsHandshake);
                let stream = connector.connect(name.clone(), stream).await.map_err(|error| {
                    let hint = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
                        Some(rustls::Error::InvalidCertificate(_)) => {
                            "check tls.ca_file and the host in url"
                        }
                        _ => TLS_HINT,
                    };
                    let cause = format!("the TLS handshake failed: {error}; {hint}");
                    BackendError::new(Unreachable, &self.label, cause)
                })?;
                Ok(Box::new(stream))
            }
        }
    }

    fn describe_disconnect(
        &self,
        first_reply: Option<&Value>,
        error: impl Display,
    ) -> BackendError {
        let hint = match (first_reply, &self.transport) {
            (Some(Value::ServerError(error)), _) => return self.describe_rejection(error, false),
            (None, Transport::Tcp(_)) => "; if the port uses TLS, use rediss:// in url",
            #[cfg(feature = "tls")]
            (None, Transport::Tls(..)) => {
                "; if the server requires a client certificate, set tls.cert_file and tls.key_file"
            }
            _ => "",
        };
        let cause = format!("a new connection was closed ({error}){hint}");
        BackendError::new(Unreachable, &self.label, cause)
    }

    fn describe_rejection(&self, reply: &ServerError, is_select: bool) -> BackendError {
        let error = BackendError::from_server_error(&self.label, reply);
        let setting = self.password_setting;
        // Redis has no error code for a connection beyond `maxclients`.
        let is_full = reply.details().is_some_and(|text| text.starts_with("max number of clients"));
        let (kind, remedy) = match (reply.code(), &self.stale_reason) {
            _ if is_full => (Unreachable, "raise the server's maxclients".to_owned()),
            _ if !error.is_final() => return error,
            ("NOAUTH", _) => (Refused, format!("set {setting}")),
            _ if is_select => {
                (Misconfigured, format!("change database {} in url", self.login.db()))
            }
            ("WRONGPASS", Some(reason)) => {
                (Transient, format!("the credentials are from an earlier call; {setting} {reason}"))
            }
            ("DENIED", _) => return error,
            _ => (Refused, format!("check {setting} and the user name")),
        };
        BackendError { kind, in_doubt: false, ..error }.with_remedy(remedy)
    }
}

/// Only an error that concerns `path` itself is final: `EMFILE`, for example, is not.
async fn read_file(setting: &str, path: &Path) -> Result<Vec<u8>, BackendError> {
    tokio::fs::read(path).await.map_err(|error| {
        let kind = match error.kind() {
            ErrorKind::NotFound
            | ErrorKind::PermissionDenied
            | ErrorKind::IsADirectory
            | ErrorKind::NotADirectory
            | ErrorKind::InvalidFilename
            | ErrorKind::InvalidInput => Misconfigured,
            _ => Transient,
        };
        BackendError::new(kind, &format!("{setting} = {path:?} cannot be read"), error)
    })
}
