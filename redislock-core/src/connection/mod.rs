//! Everything that concerns one Redis server. A backend only chooses the [`Server`] for a key.
//!
//! Each module imports only from the rows below it:
//!
//! | modules | job |
//! |---|---|
//! | `server` | the handle that backends use |
//! | `audit` | the tests of `check` |
//! | `executor`, `direct`, `blocking`, `monitor`, `subscription` | run operations; probe the server; receive pushes |
//! | `direct_request` | what `direct` and `blocking` share |
//! | `pool`, `call` | choose a connection; encode a script call and decode its reply |
//! | `status` | what the client knows about the server, without I/O |
//! | `probe`, `protection`, `replication`, `restart`, `release_log`, `server_info` | the parts of that knowledge |
//! | `environment`, `reconnect`, `multiplexed` | what a client's servers share; one connection and its replacement |
//! | `dialer`, `stream`, `tls`, `credentials`, `resolver`, `refresh`, `slots` | open and authenticate a socket |

mod audit;
mod blocking;
mod call;
mod credentials;
mod dialer;
mod direct;
mod direct_request;
mod environment;
mod executor;
mod monitor;
mod multiplexed;
mod pool;
mod probe;
mod protection;
mod reconnect;
mod refresh;
mod release_log;
mod replication;
mod resolver;
mod restart;
mod server;
mod server_info;
mod slots;
mod status;
mod stream;
mod subscription;
#[cfg(feature = "tls")]
mod tls;

pub(crate) use self::dialer::Dialer;
pub(crate) use self::direct::{Batch, DirectChannel};
pub(crate) use self::environment::{Environment, Listener};
pub(crate) use self::multiplexed::parse_reply;
pub(crate) use self::protection::Assessment;
pub(crate) use self::reconnect::ReconnectingConnection;
pub(crate) use self::replication::{KnownReplica, KnownReplicas};
pub(crate) use self::server::Server;
pub(crate) use self::server_info::ServerInfo;
pub(crate) use self::slots::{SLOT_COUNT, get_slot};
pub(crate) use self::status::{DirectTimeouts, Role};
