//! A server's address, and the options for connecting to it.

use std::fmt::{self, Display};
use std::path::PathBuf;

use redis::RedisConnectionInfo;

use super::credentials::CredentialsProvider;
use super::schema::Tls;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Address {
    Tcp { host: String, port: u16 },
    Unix(PathBuf),
}

impl Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp { host, port } => write!(f, "{host}:{port}"),
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}

/// The credentials and TLS files for a deployment's connections.
#[derive(Clone, Default)]
pub(crate) struct Connector {
    pub login: RedisConnectionInfo,
    pub password_file: Option<PathBuf>,
    pub provider: Option<CredentialsProvider>,
    pub tls: Option<Tls>,
}
