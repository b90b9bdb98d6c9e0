//! The client's configuration: its types, and their parsing from files, variables and the URL.

mod credentials;
mod endpoint;
mod merge;
mod redact;
mod schema;
mod url;
mod value;

pub use self::credentials::{Credentials, CredentialsProvider};
pub(crate) use self::endpoint::{Address, Connector};
pub(crate) use self::schema::validate_duration;
pub use self::schema::{Config, Interop, Replicas, RestartGrace, Tls};
pub(crate) use self::url::Location;
pub use self::value::{parse_duration, parse_live_time};
