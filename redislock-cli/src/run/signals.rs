//! Receives signals with `sigwait`. Handlers would reset the dispositions that the command must
//! inherit, such as the ignored `SIGHUP` under `nohup`.

use std::future::pending;
use std::time::Duration;
use std::{io, thread};

use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigSet, kill, raise};
use nix::unistd::Pid;
use rustix::process::{Resource, Rlimit, setrlimit};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

/// The intercepted signals whose default action terminates a process.
pub const TERMINATING_SIGNALS: [Signal; 7] =
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];
const OTHER_SIGNALS: [Signal; 6] = [SIGWINCH, SIGCHLD, SIGTSTP, SIGTTIN, SIGTTOU, SIGCONT];

/// The recipients of a raised signal.
#[derive(Clone, Copy, PartialEq)]
pub enum Target {
    Process,
    /// This process's group, which includes the calling script. It is used for a signal that the
    /// terminal sent to the command's group alone.
    Group,
}

/// How `redislock run` ends, once its lock is released.
pub enum Exit {
    Code(u8),
    /// A shell ends a loop or script on Ctrl-C only if its child terminates by the signal.
    Signal(Signal, Target),
}

impl Exit {
    /// Returns the exit code, unless the signal terminates this process.
    pub fn raise_or_get_code(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal, target) => {
                raise_unblocked(signal, target);
                to_exit_code(signal as i32)
            }
        }
    }
}

pub struct Signals {
    received: mpsc::UnboundedReceiver<Signal>,
    continued: watch::Receiver<()>,
}

impl Signals {
    /// Blocks the signals and starts receiving them. The process must have only one thread.
    pub fn intercept() -> io::Result<Self> {
        let set = SigSet::from_iter(TERMINATING_SIGNALS.into_iter().chain(OTHER_SIGNALS));
        let (received_sender, received) = mpsc::unbounded_channel();
        let (continued_sender, continued) = watch::channel(());
        set.thread_block()?;
        let relay_signal = move |signal| match signal {
            SIGCONT => continued_sender.send(()).is_ok(),
            _ => received_sender.send(signal).is_ok(),
        };
        thread::Builder::new().spawn(move || while set.wait().is_ok_and(&relay_signal) {})?;
        Ok(Self { received, continued })
    }

    /// Stops `target` with `signal` until `SIGCONT`. Returns false if the kernel discarded
    /// `signal`, which it does for an orphaned process group.
    pub async fn suspend_process(&mut self, signal: Signal, target: Target) -> bool {
        self.continued.mark_unchanged();
        raise_unblocked(signal, target);
        timeout(Duration::from_secs(1), self.continued.changed()).await.is_ok()
    }

    /// Terminates this process if Ctrl-C or Ctrl-\ arrived while the lock was being released.
    pub fn raise_pending_interrupt(&mut self) {
        while let Ok(signal) = self.received.try_recv() {
            if matches!(signal, SIGINT | SIGQUIT) {
                raise_unblocked(signal, Target::Process);
            }
        }
    }

    pub async fn receive_signal(&mut self) -> Signal {
        match self.received.recv().await {
            Some(signal) => signal,
            None => pending().await,
        }
    }
}

/// Sends the intercepted `signal` to `target`, with its default action on this process.
pub fn raise_unblocked(signal: Signal, target: Target) {
    if signal == SIGQUIT {
        // A core dump of this process would overwrite the command's.
        let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    }
    let set = SigSet::from(signal);
    // These calls fail only for an invalid signal.
    let _ = set.thread_unblock();
    let _ = match target {
        Target::Process => raise(signal),
        Target::Group => kill(Pid::from_raw(0), signal),
    };
    let _ = set.thread_block();
}

/// Whether this process inherited `SIG_IGN` for `signal`. Linux queues a blocked signal even then.
pub fn is_ignored(signal: Signal) -> bool {
    let mask: u64 = cfg_select! {
        target_os = "linux" => procfs::process::Process::myself()
            .and_then(|process| process.status())
            .map_or(0, |status| status.sigign),
        _ => 0,
    };
    mask & (1 << (signal as i32 - 1)) != 0
}

/// Returns the exit code that a shell reports for a process that `signal` terminated.
pub fn to_exit_code(signal: i32) -> u8 {
    (128 + signal) as u8
}
