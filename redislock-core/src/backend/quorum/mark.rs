//! The quorum mark, which each member stores: `<time from which it may vote> <longest TTL granted>`,
//! `founding`, or `restarted:<time> <longest TTL granted>`. Version 0.1 reads and writes it too.

use std::time::Duration;

use redis::Cmd;

use crate::connection::{Server, ServerInfo};
use crate::protocol::ClientIdentity;
use crate::time::{ms, to_millis};

/// The steps of `mark.lua`.
#[derive(Clone, Copy)]
pub(super) enum Step<'a> {
    Identify,
    Read,
    Found,
    Admit,
    Exclude(Duration),
    Shorten(Duration, &'a Mark),
}

pub(super) struct Mark {
    text: String,
    /// The server's time in milliseconds when the mark was read.
    read_at: u64,
}

impl Step<'_> {
    pub fn build_command(self, identity: &ClientIdentity, info: &ServerInfo) -> Cmd {
        let (name, duration, expected) = match self {
            // Rounded down, so that the start time is never too early.
            Self::Identify => ("identify", info.min_uptime.map(|it| it.saturating_sub(ms(1))), ""),
            Self::Read => ("read", None, ""),
            Self::Found => ("found", None, ""),
            Self::Admit => ("admit", None, ""),
            Self::Exclude(duration) => ("exclude", Some(duration), ""),
            Self::Shorten(duration, mark) => ("shorten", Some(duration), &*mark.text),
        };
        let mut command = redis::cmd("EVAL");
        command.arg(include_str!("mark.lua")).arg(2);
        command.arg(identity.get_internal_key("quorum")).arg(identity.get_internal_key("run"));
        command.arg(name).arg(info.run_id.as_deref().unwrap_or_default());
        command.arg(duration.map(|it| to_millis(it).to_string()).unwrap_or_default()).arg(expected);
        command
    }

    /// Returns the resulting mark, or `None` if `server` fails.
    pub async fn apply_to(self, server: &Server) -> Option<Mark> {
        let command = self.build_command(&server.get_environment().identity, &server.get_info());
        let (text, read_at) = server.query(command).await.ok()?;
        Some(Mark { text, read_at })
    }
}

impl Mark {
    /// Returns how long the member stays excluded: zero if it may vote, `None` if the mark is
    /// invalid.
    pub fn get_remaining_exclusion(&self) -> Option<Duration> {
        let ready_at: u64 = self.text.split_once(' ')?.0.parse().ok()?;
        Some(ms(ready_at.saturating_sub(self.read_at)))
    }

    pub fn get_longest_ttl(&self) -> Option<Duration> {
        self.text.split_once(' ')?.1.parse().ok().map(ms)
    }
}
