//! Every timeout that derives from `Config::command_timeout`.

use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timeouts {
    /// The limit for one connection attempt or one reply, and the lifetime of an acquire: the
    /// server ignores one that arrives later than this after `Operation::sent_at`.
    pub command: Duration,
    /// How long an operation stays unanswered before it is resent, and a connection makes no
    /// progress before it is replaced.
    pub retry: Duration,
    /// How long a caller waits for a reply after its own wait has ended. It is below `command`,
    /// so that the error arrives within `command`.
    pub reply: Duration,
    /// After this, the client treats an unanswered acquire as unable to take effect.
    pub acquire_expiry: Duration,
    /// The timeout argument of `WAIT`.
    pub replica_confirmation: Duration,
    /// The upper bound of a direct connection's stall timeout.
    pub max_direct_stall: Duration,
    /// How long shutdown and process exit wait for pending releases: `acquire_expiry`, and then
    /// one more command.
    pub flush: Duration,
    /// After this, a call of the credentials provider is cancelled and may be repeated.
    pub credentials: Duration,
}

impl Timeouts {
    pub fn new(command: Duration) -> Self {
        let acquire_expiry = command + command / 10;
        Self {
            command,
            retry: command / 4,
            reply: command - command / 10,
            acquire_expiry,
            replica_confirmation: command / 2,
            max_direct_stall: command / 2,
            flush: acquire_expiry + command,
            credentials: (command * 5).max(Duration::from_secs(10)),
        }
    }
}
