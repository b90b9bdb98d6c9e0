//! The command's processes, including those outside its process group, such as a step under
//! `timeout`. They are read from `/proc`, so on systems other than Linux the tree is the group.

use std::collections::{BTreeSet, HashSet};

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getppid};

struct Process {
    pid: Pid,
    parent: Pid,
    group: Pid,
    /// The process is in another session than `redislock`, as a daemon is.
    is_detached: bool,
    is_stopped: bool,
    is_supervisor: bool,
}

#[derive(Clone, Copy)]
pub struct ProcessTree {
    /// The ancestor of all members. If it has exited, the roots are the group of `leader`.
    pub supervisor: Option<Pid>,
    /// The command's first process, whose pid is also the id of its process group.
    pub leader: Pid,
}

impl ProcessTree {
    /// Whether any member other than a daemon is running.
    pub fn is_running(self) -> bool {
        // Two scans, because one can miss a process that forks and exits while it runs.
        (0..2).any(|_| self.scan_members(|_| true).0.iter().any(|member| !member.is_detached))
    }

    /// Sends `signal` once to each process group in the tree, except to daemons and `skipped_group`.
    pub fn forward_signal(self, signal: Signal, skipped_group: Option<Pid>) {
        // A nested `redislock run` forwards the signal to its own command.
        let (mut members, others) = self.scan_members(|process| !process.is_supervisor);
        members.retain(|member| !member.is_detached);
        let groups: BTreeSet<_> =
            members.iter().map(|member| member.group).chain([self.leader]).collect();
        for group in groups.into_iter().filter(|group| Some(*group) != skipped_group) {
            signal_group(group, signal, &members, &others);
        }
        if matches!(signal, Signal::SIGHUP | Signal::SIGINT | Signal::SIGQUIT | Signal::SIGTERM) {
            // A stopped process handles no signal until it is continued.
            for member in members.iter().filter(|member| member.is_stopped) {
                let _ = kill(member.pid, Signal::SIGCONT);
            }
        }
    }

    /// Stops all members, so that none can fork unnoticed, and then sends `signal` to them. Returns
    /// the pids of those that `signal` could not affect, because they belong to another user.
    pub fn stop_and_signal(self, signal: Signal) -> Vec<i32> {
        let (mut visited, mut denied) = (HashSet::new(), Vec::new());
        let (members, others) = loop {
            let (visited_count, denied_count) = (visited.len(), denied.len());
            let (members, others) = self.scan_members(|_| true);
            for member in members.iter().filter(|member| visited.insert(member.pid)) {
                let is_affected = signal == Signal::SIGSTOP && member.is_stopped;
                if kill(member.pid, Signal::SIGSTOP) == Err(Errno::EPERM) && !is_affected {
                    denied.push(member.pid.as_raw());
                }
            }
            // Another user's process can fork indefinitely, so only a new stop causes a rescan.
            if visited.len() - visited_count == denied.len() - denied_count {
                break (members, others);
            }
        };
        for pid in visited {
            let _ = kill(pid, signal);
        }
        signal_group(self.leader, signal, &members, &others);
        denied
    }

    /// Partitions all processes into members and others. A process for which `is_included` is
    /// false is no member, and neither are its descendants.
    fn scan_members(self, is_included: fn(&Process) -> bool) -> (Vec<Process>, Vec<Process>) {
        let (mut members, mut others) = (Vec::new(), list_processes());
        let mut parents = HashSet::<Pid>::from_iter(self.supervisor);
        loop {
            let is_member = |process: &mut Process| {
                let is_root = self.supervisor.is_none() && process.group == self.leader;
                (is_root || parents.contains(&process.parent)) && is_included(process)
            };
            let children: Vec<_> = others.extract_if(.., is_member).collect();
            if children.is_empty() {
                return (members, others);
            }
            parents = children.iter().map(|process| process.pid).collect();
            members.extend(children);
        }
    }
}

/// Sends `signal` to the `members` in `group`. `killpg` also reaches a process forked since the
/// scan, so it is used unless the group contains one of `others`.
fn signal_group(group: Pid, signal: Signal, members: &[Process], others: &[Process]) {
    if others.iter().any(|process| process.group == group) {
        for member in members.iter().filter(|member| member.group == group) {
            let _ = kill(member.pid, signal);
        }
    } else {
        let _ = killpg(group, signal);
    }
}

/// Returns the pid of each `redislock run` that holds its lock until this process exits.
pub fn find_enclosing_runs() -> Vec<u32> {
    std::iter::successors(read_process(getppid()), |process| read_process(process.parent))
        .filter(|process| process.is_supervisor && !process.is_detached)
        .map(|supervisor| supervisor.parent.as_raw().cast_unsigned())
        .collect()
}

cfg_select! {
    target_os = "linux" => {
        fn list_processes() -> Vec<Process> {
            let entries = procfs::process::all_processes().into_iter().flatten();
            entries.filter_map(|entry| parse_process(&entry.ok()?)).collect()
        }

        fn read_process(pid: Pid) -> Option<Process> {
            parse_process(&procfs::process::Process::new(pid.as_raw()).ok()?)
        }

        /// Returns `None` for a process that has exited.
        fn parse_process(entry: &procfs::process::Process) -> Option<Process> {
            // A process whose main thread has exited is shown as a zombie while other threads run.
            let stat = entry.stat().ok().filter(|stat| stat.state != 'Z' || stat.num_threads > 1)?;
            Some(Process {
                pid: Pid::from_raw(stat.pid),
                parent: Pid::from_raw(stat.ppid),
                group: Pid::from_raw(stat.pgrp),
                is_detached: nix::unistd::getsid(None) != Ok(Pid::from_raw(stat.session)),
                is_stopped: stat.state == 'T',
                is_supervisor: stat.comm == super::helper::SUPERVISOR_NAME,
            })
        }
    }
    _ => {
        fn list_processes() -> Vec<Process> {
            Vec::new()
        }

        fn read_process(_: Pid) -> Option<Process> {
            None
        }
    }
}
