//! The helper that executes the command. It stops itself first, so that `redislock` knows its pid
//! and has checked the lock before the command starts.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, io};

use nix::sys::signal::{SigSet, Signal, raise};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, getpid, getppid};

use super::helper::{self, LAUNCHER_NAME};
use crate::error::Error;

/// Returns the pid of a stopped process group leader, which executes `command` on `SIGCONT`.
pub fn spawn_stopped(command: &[OsString], stdin: OwnedFd) -> io::Result<Pid> {
    let mut launcher = helper::create_command(LAUNCHER_NAME)?;
    launcher.arg(getpid().to_string()).args(command).stdin(stdin);
    let pid = Pid::from_raw(launcher.spawn()?.id().cast_signed());
    match waitpid(pid, Some(WaitPidFlag::WUNTRACED))? {
        WaitStatus::Stopped(..) => Ok(pid),
        status => Err(io::Error::other(format!("{LAUNCHER_NAME} exited early: {status:?}"))),
    }
}

/// The entry point. The arguments are the parent's pid, the program and the program's arguments.
pub fn main() -> Result<u8, Error> {
    let mut arguments = env::args_os().skip(1);
    raise(Signal::SIGSTOP)?;
    // The kernel also continues a stopped process whose parent has exited.
    if arguments.next() != Some(getppid().to_string().into()) {
        return Ok(1);
    }
    SigSet::empty().thread_set_mask()?;
    let program = arguments.next().unwrap_or_default();
    let cause = Command::new(&program).args(arguments).exec();
    Err(Error::Exec { program, cause })
}
