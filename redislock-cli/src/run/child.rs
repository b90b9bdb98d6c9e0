//! The running command: its state, its signals and its access to the terminal.

use std::ffi::OsString;
use std::fs::File;
use std::io;

use nix::sys::signal::Signal::{self, SIGCONT, SIGINT, SIGKILL, SIGQUIT, SIGSTOP, SIGTSTP};
use nix::sys::signal::Signal::{SIGTTIN, SIGTTOU};
use nix::sys::signal::{SigSet, kill, killpg};
use nix::sys::wait::waitpid;
use nix::unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp};
use rustix::process::{WaitOptions, wait};

use super::process_tree::ProcessTree;
use super::signals::{Exit, TERMINATING_SIGNALS, Target, to_exit_code};
use super::supervisor::{Event, Supervisor};

pub enum ChildState {
    Running,
    /// A job control signal has stopped the command, and `Target` must stop with it.
    Stopped(Signal, Target),
    /// The supervisor has exited, and processes of the command remain.
    Unsupervised,
    /// All its processes have exited. The status is unknown if the supervisor exited first.
    Exited(Option<Exit>),
}

/// The command. Dropping it kills the processes that are still running, other than the daemons of
/// a command that has exited.
pub struct Child {
    leader: Pid,
    supervisor: Option<Supervisor>,
    exit_code: Option<u8>,
    forwarded_signals: SigSet,
    /// The signal by which Ctrl-C or Ctrl-\ terminated `leader` while it had the terminal.
    keyboard_signal: Option<Signal>,
    has_exited: bool,
}

impl Child {
    /// Spawns a process that executes `command` only after [`start`](Self::start).
    pub fn spawn(command: &[OsString], variables: &[(&str, String)]) -> io::Result<Self> {
        let (supervisor, leader) = Supervisor::spawn(command, variables)?;
        Ok(Self {
            leader,
            supervisor: Some(supervisor),
            exit_code: None,
            forwarded_signals: SigSet::empty(),
            keyboard_signal: None,
            has_exited: false,
        })
    }

    pub fn start(&self) {
        let _ = killpg(self.leader, SIGCONT);
    }

    pub fn forward_signal(&mut self, signal: Signal) {
        self.forwarded_signals.add(signal);
        self.get_tree().forward_signal(signal, None);
    }

    /// Stops all processes. Returns the pids of those that could not be stopped.
    pub fn suspend(&self) -> Vec<i32> {
        let running_pids = self.get_tree().stop_and_signal(SIGSTOP);
        transfer_terminal(self.leader, getpgrp());
        running_pids
    }

    pub fn resume(&mut self) {
        // Discards the reports of stops that this call ends.
        self.read_events();
        self.get_tree().stop_and_signal(SIGCONT);
    }

    /// Kills all processes. Returns the pids of those that could not be killed.
    pub fn kill(&self) -> Vec<i32> {
        self.get_tree().stop_and_signal(SIGKILL)
    }

    pub fn poll_state(&mut self) -> ChildState {
        reap_children();
        let stop_signal = self.read_events();
        let has_leader_exited = self.exit_code.is_some() || self.supervisor.is_none();
        self.has_exited = has_leader_exited && !self.get_tree().is_running();
        if self.has_exited {
            return ChildState::Exited(self.get_exit());
        }
        if has_leader_exited && killpg(self.leader, None).is_err() {
            // Ctrl-C must not go to an empty process group.
            transfer_terminal(self.leader, getpgrp());
        }
        match stop_signal {
            _ if self.supervisor.is_none() => ChildState::Unsupervised,
            Some(SIGTSTP) if is_foreground(self.leader) => {
                ChildState::Stopped(SIGTSTP, Target::Group)
            }
            Some(SIGTSTP) => ChildState::Stopped(SIGTSTP, Target::Process),
            // The command gets the terminal only on demand: the rest of a pipeline may need it.
            Some(signal) => {
                transfer_terminal(getpgrp(), self.leader);
                if !is_foreground(self.leader) {
                    return ChildState::Stopped(signal, Target::Group);
                }
                let _ = killpg(self.leader, SIGCONT);
                ChildState::Running
            }
            None => ChildState::Running,
        }
    }

    /// Applies the pending events. Returns the last job control signal that stopped the command.
    fn read_events(&mut self) -> Option<Signal> {
        let mut stop_signal = None;
        while let Some(supervisor) = &mut self.supervisor {
            match supervisor.read_event() {
                Ok(Some(Event::Exited { code })) => self.exit_code = Some(code as u8),
                Ok(Some(Event::Signaled { signal })) => self.handle_termination(signal),
                Ok(Some(Event::Stopped { signal }))
                    if let Ok(signal @ (SIGTSTP | SIGTTIN | SIGTTOU)) = signal.try_into() =>
                {
                    stop_signal = Some(signal);
                }
                Ok(Some(_)) => {}
                Ok(None) => break,
                Err(_) => self.supervisor = None,
            }
        }
        stop_signal
    }

    /// Records that `signal` terminated `leader`. A signal from the keyboard has reached only the
    /// foreground process group, so it is forwarded to the command's other groups.
    fn handle_termination(&mut self, signal: i32) {
        self.exit_code = Some(to_exit_code(signal));
        if let Ok(signal @ (SIGINT | SIGQUIT)) = signal.try_into()
            && !self.forwarded_signals.contains(signal)
            && is_foreground(self.leader)
        {
            self.keyboard_signal = Some(signal);
            self.get_tree().forward_signal(signal, Some(self.leader));
        }
    }

    /// Chooses to re-raise a received signal if the command's exit code is 128 + that signal.
    fn get_exit(&self) -> Option<Exit> {
        let code = self.exit_code?;
        let forwarded_signal = TERMINATING_SIGNALS.into_iter().find(|signal| {
            self.forwarded_signals.contains(*signal) && to_exit_code(*signal as i32) == code
        });
        Some(match (self.keyboard_signal, forwarded_signal) {
            (Some(signal), _) => Exit::Signal(signal, Target::Group),
            (None, Some(signal)) => Exit::Signal(signal, Target::Process),
            (None, None) => Exit::Code(code),
        })
    }

    fn get_tree(&self) -> ProcessTree {
        let supervisor = self.supervisor.as_ref().map(|supervisor| supervisor.pid);
        ProcessTree { supervisor, leader: self.leader }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if !self.has_exited {
            self.kill();
        } else if cfg!(not(target_os = "linux")) {
            // The rest of the process group cannot be waited for on this system.
            let _ = killpg(self.leader, SIGKILL);
        }
        transfer_terminal(self.leader, getpgrp());
        // Before its socket closes, which would make it kill the command's daemons.
        if let Some(supervisor) = &self.supervisor {
            let _ = (kill(supervisor.pid, SIGKILL), waitpid(supervisor.pid, None));
        }
    }
}

/// Reaps inherited children, and any orphan if this process is a container's init process.
fn reap_children() {
    while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
}

fn is_foreground(group: Pid) -> bool {
    File::open("/dev/tty").is_ok_and(|terminal| tcgetpgrp(&terminal) == Ok(group))
}

/// Makes `to` the terminal's foreground process group, if `from` is that now.
fn transfer_terminal(from: Pid, to: Pid) {
    if let Ok(terminal) = File::open("/dev/tty")
        && tcgetpgrp(&terminal) == Ok(from)
    {
        let _ = tcsetpgrp(&terminal, to);
    }
}
