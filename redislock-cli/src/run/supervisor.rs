//! The helper that is the command's parent.
//!
//! It adopts the command's orphans and has no other children, so its descendants are exactly the
//! command's processes. `redislock` cannot do that itself: it inherits children across `exec`.
//!
//! Its stdin is a socket to `redislock`, which sends the real stdin and the command, and receives
//! [`Event`]s. If the socket closes, nothing renews the lock, so the supervisor kills the command.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::thread;

use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::{Pid, getpgid, getpid, getppid};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use rustix::process::{WaitOptions, wait};
use serde::{Deserialize, Serialize};

use super::helper::{self, SUPERVISOR_NAME};
use super::launcher;
use super::process_tree::ProcessTree;
use super::signals::TERMINATING_SIGNALS;
use crate::error::Error;

/// A state change of the command. Signals are numbers, since [`Signal`] has no real-time signals.
#[derive(Serialize, Deserialize)]
pub enum Event {
    /// The command's first process exists and waits for `SIGCONT`.
    Spawned { pid: i32 },
    /// A process in the command's process group has stopped.
    Stopped { signal: i32 },
    /// The command's first process has exited.
    Exited { code: i32 },
    /// A signal has terminated the command's first process.
    Signaled { signal: i32 },
}

/// The connection to a supervisor. Dropping it makes the supervisor kill the command.
pub struct Supervisor {
    pub pid: Pid,
    socket: BufReader<UnixStream>,
    partial_line: String,
}

impl Supervisor {
    /// Starts a supervisor for `command`. Returns it with the pid of the stopped command.
    pub fn spawn(command: &[OsString], variables: &[(&str, String)]) -> io::Result<(Self, Pid)> {
        let (socket, peer) = UnixStream::pair()?;
        let process = helper::create_command(SUPERVISOR_NAME)?
            .envs(variables.iter().cloned())
            .stdin(OwnedFd::from(peer))
            .spawn();
        let pid = Pid::from_raw(process?.id().cast_signed());
        send_stdin(&socket)?;
        // Not in argv: killing the command by its command line must not match the supervisor.
        send_message(&socket, &command)?;
        let socket = BufReader::new(socket);
        let mut supervisor = Self { pid, socket, partial_line: String::new() };
        let Ok(Some(Event::Spawned { pid: leader })) = supervisor.read_event() else {
            return Err(io::Error::other(format!("{SUPERVISOR_NAME} did not start the command")));
        };
        supervisor.socket.get_ref().set_nonblocking(true)?;
        Ok((supervisor, Pid::from_raw(leader)))
    }

    /// Returns the next event, `None` if none is pending, or an error if the supervisor has exited.
    /// The supervisor sends `SIGCHLD` after each event, and when it reaps an orphan.
    pub fn read_event(&mut self) -> io::Result<Option<Event>> {
        match self.socket.read_line(&mut self.partial_line) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            result => result?,
        };
        Ok(Some(serde_json::from_str(&std::mem::take(&mut self.partial_line))?))
    }
}

/// The entry point.
pub fn main() -> Result<u8, Error> {
    SigSet::all().thread_block()?;
    #[cfg(target_os = "linux")]
    {
        let name = std::ffi::CString::new(SUPERVISOR_NAME).map_err(io::Error::from)?;
        nix::sys::prctl::set_name(&name)?;
        // User-mode emulators reject this call. Only the process group is tracked there.
        let _ = nix::sys::prctl::set_child_subreaper(true);
    }
    let parent = getppid();
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (stdin, mut line) = (receive_stdin(&socket)?, String::new());
    io::stdin().read_line(&mut line)?;
    let command: Vec<OsString> = serde_json::from_str(&line).map_err(io::Error::from)?;
    let leader = launcher::spawn_stopped(&command, stdin)?;
    thread::Builder::new().spawn(move || relay_signals(parent))?;
    thread::Builder::new().spawn(move || report_events(&socket, leader, parent))?;
    let _ = io::stdin().read_line(&mut line);
    ProcessTree { supervisor: Some(getpid()), leader }.stop_and_signal(Signal::SIGKILL);
    Ok(0)
}

/// Reaps children until none is left, and reports the state changes of `leader` and its group.
fn report_events(socket: &UnixStream, leader: Pid, parent: Pid) -> io::Result<()> {
    send_message(socket, &Event::Spawned { pid: leader.as_raw() })?;
    let mut is_leader_running = true;
    // Unlike nix, rustix decodes the status of a process that a real-time signal terminated.
    while let Some((pid, status)) = rustix::io::retry_on_intr(|| wait(WaitOptions::UNTRACED))? {
        let pid = Pid::from_raw(pid.as_raw_pid());
        let event = if let Some(signal) = status.stopping_signal() {
            (getpgid(Some(pid)) == Ok(leader)).then_some(Event::Stopped { signal })
        } else if pid == leader && std::mem::take(&mut is_leader_running) {
            let signaled = status.terminating_signal().map(|signal| Event::Signaled { signal });
            signaled.or(status.exit_status().map(|code| Event::Exited { code }))
        } else {
            None
        };
        event.map_or(Ok(()), |event| send_message(socket, &event))?;
        signal_parent(parent, Signal::SIGCHLD);
    }
    Ok(())
}

/// Makes `kill $PPID` in the command reach `redislock`.
fn relay_signals(parent: Pid) {
    while let Ok(signal) = SigSet::from_iter(TERMINATING_SIGNALS).wait() {
        signal_parent(parent, signal);
    }
}

/// Sends `signal` to `parent`, unless it has exited and its pid may have been reused.
fn signal_parent(parent: Pid, signal: Signal) {
    if getppid() == parent {
        let _ = kill(parent, signal);
    }
}

fn send_message(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    socket.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}

fn send_stdin(socket: &UnixStream) -> io::Result<()> {
    let stdin = io::stdin();
    let descriptors = [stdin.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    ancillary.push(SendAncillaryMessage::ScmRights(&descriptors));
    sendmsg(socket, &[IoSlice::new(&[0])], &mut ancillary, SendFlags::empty())?;
    Ok(())
}

fn receive_stdin(socket: &UnixStream) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut ancillary, RecvFlags::empty())?;
    let stdin = ancillary.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    // The clone has `FD_CLOEXEC`, so the command gets no extra descriptor.
    stdin
        .ok_or_else(|| io::Error::other("received no stdin descriptor from redislock"))?
        .try_clone()
}
