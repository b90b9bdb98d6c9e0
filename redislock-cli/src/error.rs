//! The command's errors and their exit codes, which follow `sysexits.h` and the shell.

use std::ffi::OsString;
use std::io;

use nix::errno::Errno;
use redislock_core::LockError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Lock(#[from] LockError),
    #[error(
        "lock {name:?} is held by the enclosing `redislock run` (pid {pid}); waiting would deadlock"
    )]
    Deadlock { name: String, pid: u32 },
    #[error("lock {key:?} was lost, so the command was killed")]
    Killed { key: String },
    #[error(
        "lock {key:?} was lost, and the command is still running: no permission to kill pids {pids:?}"
    )]
    StillRunning { key: String, pids: Vec<i32> },
    #[error("lock {key:?} was lost before the command started")]
    LostBeforeStart { key: String },
    #[error("the command was killed: it needs the terminal, and its process group is orphaned")]
    NoTerminal,
    #[error("the command was killed: its supervisor process exited unexpectedly")]
    SupervisorExited,
    #[error("cannot run {program:?}: {cause}")]
    Exec { program: OsString, cause: io::Error },
    #[error(transparent)]
    System(#[from] io::Error),
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self::System(errno.into())
    }
}

impl Error {
    pub fn is_busy(&self) -> bool {
        matches!(self, Self::Lock(LockError::Busy { .. }) | Self::Deadlock { .. })
    }

    pub fn to_exit_code(&self) -> u8 {
        match self {
            Self::Lock(LockError::InvalidKey { .. }) => 2,
            Self::Lock(LockError::Unavailable { .. }) | Self::LostBeforeStart { .. } => 69,
            Self::Lock(LockError::Busy { .. }) | Self::Deadlock { .. } => 75,
            Self::Lock(LockError::Config { .. }) => 78,
            Self::Lock(_) | Self::Killed { .. } | Self::StillRunning { .. } => 70,
            Self::Exec { cause, .. } if cause.kind() == io::ErrorKind::NotFound => 127,
            Self::Exec { .. } => 126,
            Self::System(_) | Self::NoTerminal | Self::SupervisorExited => 74,
        }
    }
}
