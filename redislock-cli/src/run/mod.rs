//! `run`: holds a lock while a command runs.
//!
//! There are three processes. `redislock` holds the lock and receives signals. Its child, the
//! [`supervisor`], is the parent of the [`launcher`], which executes the command.

mod child;
mod helper;
mod launcher;
mod nesting;
mod process_tree;
mod signals;
mod supervisor;

use std::env;
use std::pin::pin;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish};
use nix::sys::signal::Signal::{self, SIGCHLD, SIGTSTP, SIGTTIN, SIGTTOU};
use redislock_core::{LockClient, LockGuard, LockRequest};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep};

use self::child::{Child, ChildState};
pub use self::signals::{Exit, Signals};
use self::signals::{TERMINATING_SIGNALS, Target};
use crate::arguments::{OnLost, RunArguments};
use crate::error::Error;
use crate::output::print_error;

/// A process that calls `setsid` causes no signal, so the command's state is also polled.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// If this process is a helper, runs the helper and returns its exit code.
pub fn dispatch_helper() -> Option<Result<u8, Error>> {
    match env::args_os().next()?.to_str()? {
        helper::SUPERVISOR_NAME => Some(supervisor::main()),
        helper::LAUNCHER_NAME => Some(launcher::main()),
        _ => None,
    }
}

/// Acquires the lock, runs the command and releases the lock.
pub async fn run_locked(
    client: &LockClient,
    arguments: &RunArguments,
    signals: &mut Signals,
) -> Result<Exit, Error> {
    // Replaces an inherited `SIG_IGN`, under which the kernel discards exit statuses.
    let _sigchld_handler = signal(SignalKind::child())?;
    let result = tokio::select! {
        biased;
        signal = wait_for_termination(signals) => {
            return Ok(Exit::Signal(signal, Target::Process));
        }
        result = acquire_with_spinner(client, arguments) => result,
    };
    let guard = match result {
        Err(error) if error.is_busy() => return arguments.on_busy.map(Exit::Code).ok_or(error),
        result => result?,
    };
    let exit = run_command(arguments, &guard, signals).await?;
    // A completed command keeps its exit code, because a failure could cause a second run.
    if let Err(error) = guard.unlock().await {
        print_error(&error.to_string());
    }
    Ok(exit)
}

fn build_request(client: &LockClient, arguments: &RunArguments) -> LockRequest {
    fn set_option<T>(
        request: LockRequest,
        value: Option<T>,
        setter: fn(LockRequest, T) -> LockRequest,
    ) -> LockRequest {
        match value {
            Some(value) => setter(request, value),
            None => request,
        }
    }

    let mut request = client.lock_all(&arguments.names).watchdog(arguments.watchdog);
    request = if arguments.blocked { request.blocked() } else { request };
    request = if arguments.fair { request.fair() } else { request };
    request = if arguments.shared { request.shared() } else { request };
    request = set_option(request, arguments.timeout, LockRequest::timeout);
    request = set_option(request, arguments.error.clone(), LockRequest::error);
    request = set_option(request, arguments.live_time, LockRequest::live_time);
    request = set_option(request, arguments.permits, LockRequest::permits);
    request = set_option(request, arguments.hold_at_least, LockRequest::hold_at_least);
    request = set_option(request, arguments.every, LockRequest::every);
    request = set_option(request, arguments.label.as_ref(), LockRequest::label);
    set_option(request, arguments.hold_at_most, LockRequest::hold_at_most)
}

/// Returns the first signal that would terminate this process. Others get their default action.
async fn wait_for_termination(signals: &mut Signals) -> Signal {
    loop {
        let signal = signals.receive_signal().await;
        if TERMINATING_SIGNALS.contains(&signal) && !signals::is_ignored(signal) {
            return signal;
        }
        signals::raise_unblocked(signal, Target::Process);
    }
}

/// Acquires the lock, and shows a spinner if stderr is a terminal.
async fn acquire_with_spinner(
    client: &LockClient,
    arguments: &RunArguments,
) -> Result<LockGuard, Error> {
    if arguments.blocked || arguments.timeout.is_some() {
        nesting::check_deadlock(client, arguments).await?;
    }
    let spinner = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
    let (names, started_at) = (arguments.names.join(", "), Instant::now());
    let mut acquire = pin!(build_request(client, arguments).acquire());
    loop {
        tokio::select! {
            result = &mut acquire => return Ok(result?),
            () = sleep(POLL_INTERVAL) => {
                let seconds = started_at.elapsed().as_secs();
                spinner.set_message(format!("waiting for {}: {seconds} s", names.escape_debug()));
                spinner.tick();
            }
        }
    }
}

/// Runs the command until all its processes have exited, or until the lock is lost.
async fn run_command(
    arguments: &RunArguments,
    guard: &LockGuard,
    signals: &mut Signals,
) -> Result<Exit, Error> {
    let key = guard.key().to_owned();
    let variables =
        [("REDIS_LOCK_TOKEN", guard.token().to_string()), ("REDIS_LOCK_KEY", key.clone())];
    let mut child = Child::spawn(&arguments.command, &variables)?;
    if !guard.is_held() {
        return Err(Error::LostBeforeStart { key });
    }
    child.start();
    let may_run = || arguments.on_lost == OnLost::Finish || guard.is_held();
    // Returned only once all processes have exited: those of another user survive a kill.
    let mut kill_reason = None;
    let mut is_suspend_requested = false;
    loop {
        let stop = match child.poll_state() {
            ChildState::Exited(exit) => {
                return kill_reason.map_or(exit.ok_or(Error::SupervisorExited), Err);
            }
            _ if !may_run() => {
                return Err(match child.kill() {
                    pids if pids.is_empty() => Error::Killed { key },
                    pids => Error::StillRunning { key, pids },
                });
            }
            ChildState::Unsupervised => {
                child.kill();
                kill_reason = Some(Error::SupervisorExited);
                None
            }
            ChildState::Stopped(signal, target) => Some((signal, target)),
            ChildState::Running => is_suspend_requested.then_some((SIGTSTP, Target::Process)),
        };
        if let Some((signal, target)) = stop {
            // A stopped `redislock` renews no lease, so it stops only if the whole command has.
            let running_pids = child.suspend();
            if !running_pids.is_empty() {
                print_error(&format!(
                    "cannot suspend: no permission to stop pids {running_pids:?}"
                ));
                // Limits the retry rate of a background command that needs the terminal.
                let _ = tokio::time::timeout(10 * POLL_INTERVAL, guard.lost()).await;
            } else if !signals.suspend_process(signal, target).await && signal != SIGTSTP {
                child.kill();
                kill_reason = Some(Error::NoTerminal);
            }
            if may_run() {
                child.resume();
            }
        }
        is_suspend_requested = false;
        tokio::select! {
            signal = signals.receive_signal() => match signal {
                SIGCHLD | SIGTTIN | SIGTTOU => {}
                SIGTSTP => is_suspend_requested = true,
                _ => child.forward_signal(signal),
            },
            () = guard.lost(), if arguments.on_lost == OnLost::Cancel => {}
            () = sleep(POLL_INTERVAL) => {}
        }
    }
}
