//! What the client knows about the server at one address, and what follows from it. No I/O.
//!
//! Every new connection starts with a probe. If that reports another server process, the
//! *generation* ends: all older connections close, so that no two of them lead to different servers.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;
use redis::Cmd;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::environment::{Environment, Listener};
use super::probe::{Probe, ProbeReport, Routing};
use super::protection::{self, Assessment};
use super::release_log::ReleaseLog;
use super::replication::{KnownReplicas, Replication};
use super::restart::{Grace, RestartTracker};
use super::server_info::ServerInfo;
use crate::config::{Address, Replicas, RestartGrace};
use crate::protocol::Waiting;
use crate::protocol::{BackendError, BackendErrorKind, ClientIdentity, Operation, Outcome};
use crate::time::{MonotonicTime, ms, to_millis};

/// A forward step of the server's clock beyond this makes every holder check its lock.
const MAX_CLOCK_STEP_US: i64 = 100_000;
/// How long after a failover replicas are expected to attach to the new primary.
const FAILOVER_SETTLE_TIME: Duration = ms(5000);
/// How long after an operation the client counts as active.
const ACTIVITY_PERIOD: Duration = ms(3000);

/// What a server is to its backend.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    /// Named by the URL, so it may be a proxy or a name that moves.
    Standalone,
    SentinelPrimary,
    ClusterPrimary,
    /// Each new connection runs the command that the function builds before it is used.
    QuorumMember(fn(&ClientIdentity, &ServerInfo) -> Cmd),
}

pub(super) struct ServerStatus {
    pub address: Address,
    pub label: Arc<str>,
    pub role: Role,
    pub environment: Arc<Environment>,
    /// The fencing counter and the quorum mark.
    pub internal_keys: [String; 2],
    /// Cancelled by the first successful probe.
    pub first_contact: CancellationToken,
    /// Asks the monitor to probe now.
    pub probe_request: Notify,
    /// The server's clock minus ours, in microseconds, wrapping. It is a lower bound.
    clock_offset_us: AtomicU64,
    /// Zero while the direct path is unusable.
    direct_stall_timeout_ms: AtomicU64,
    /// Whether `CallPolicy::required_replica_count` is positive.
    requires_replicas: AtomicBool,
    state: Mutex<State>,
}

struct State {
    generation: CancellationToken,
    info: ServerInfo,
    /// Why `info` is empty.
    info_problem: Option<String>,
    probe_sent_at: MonotonicTime,
    round_trip: Duration,
    /// An upper bound of the clock offset at the latest probe.
    max_clock_offset_us: Option<u64>,
    has_field_ttl: bool,
    routing: Routing,
    restarts: RestartTracker,
    replication: Replication,
    releases: ReleaseLog,
    /// The `Config` error of the protections that refuse grants.
    rejection: Option<BackendError>,
    is_reachable: bool,
    is_subscribed: bool,
    /// Another server has replaced this one as the primary.
    is_demoted: bool,
    /// A write got `READONLY` since the latest new connection.
    has_refused_write: bool,
    /// Whether this client has sent the script's source to this server process.
    has_uploaded_script: bool,
    settles_at: MonotonicTime,
    active_until: MonotonicTime,
}

/// A consistent view of the status, for one round of script calls.
pub(super) struct CallPolicy {
    pub routing: Routing,
    pub waiting: Waiting,
    pub uses_field_ttl: bool,
    pub required_replica_count: u32,
    /// That number must be computed again from the replicas that are attached after the calls.
    pub needs_recount: bool,
    pub grace: Option<Grace>,
    /// Why no acquire may be sent.
    pub rejection: Option<BackendError>,
}

/// How long a direct connection may make no progress.
#[derive(Clone, Copy)]
pub(crate) struct DirectTimeouts {
    pub stall: Duration,
    /// Replaces `stall` during a `WAIT`. `None` if no replica must confirm.
    pub confirmation: Option<Duration>,
}

/// The assessments of eviction, replicas and restart detection.
type Assessments = [Assessment; 3];

impl ServerStatus {
    pub fn new(address: Address, role: Role, environment: Arc<Environment>) -> Self {
        let state = State {
            generation: CancellationToken::new(),
            info: ServerInfo::default(),
            info_problem: None,
            probe_sent_at: MonotonicTime::PAST,
            round_trip: Duration::ZERO,
            max_clock_offset_us: None,
            has_field_ttl: false,
            routing: match role {
                Role::Standalone => Routing::Unverified,
                Role::ClusterPrimary => Routing::BySlot,
                Role::SentinelPrimary | Role::QuorumMember(_) => Routing::Single,
            },
            restarts: RestartTracker::default(),
            replication: Replication::default(),
            releases: ReleaseLog::default(),
            rejection: None,
            is_reachable: false,
            is_subscribed: false,
            is_demoted: false,
            has_refused_write: false,
            has_uploaded_script: false,
            settles_at: MonotonicTime::PAST,
            active_until: MonotonicTime::PAST,
        };
        Self {
            label: address.to_string().into(),
            address,
            role,
            internal_keys: ["fence", "quorum"].map(|it| environment.identity.get_internal_key(it)),
            environment,
            first_contact: CancellationToken::new(),
            probe_request: Notify::new(),
            clock_offset_us: AtomicU64::new(0),
            direct_stall_timeout_ms: AtomicU64::new(0),
            requires_replicas: AtomicBool::new(false),
            state: Mutex::new(state),
        }
    }

    pub fn get_time(&self) -> MonotonicTime {
        self.environment.clock.now()
    }

    pub fn is_quorum_member(&self) -> bool {
        matches!(self.role, Role::QuorumMember(_))
    }

    pub fn get_info(&self) -> ServerInfo {
        self.state.lock().info.clone()
    }

    pub fn is_cluster_member(&self) -> bool {
        self.state.lock().info.is_cluster
    }

    pub fn get_generation(&self) -> CancellationToken {
        self.state.lock().generation.clone()
    }

    /// Whether an operation was executed recently.
    pub fn is_active(&self) -> bool {
        self.get_time() < self.state.lock().active_until
    }

    /// Converts a local time to the server's clock, in microseconds. The result is never too late.
    pub fn to_server_time(&self, time: MonotonicTime) -> u64 {
        time.0.wrapping_add(self.clock_offset_us.load(Relaxed))
    }

    /// Returns an upper bound of the server's clock now, in microseconds.
    pub fn get_max_server_time(&self) -> Option<u64> {
        Some(self.get_time().0.wrapping_add(self.state.lock().max_clock_offset_us?))
    }

    /// `server_time_us` is from a reply that has just arrived.
    pub fn record_server_time(&self, server_time_us: u64) {
        self.clock_offset_us.store(server_time_us.wrapping_sub(self.get_time().0), Relaxed);
    }

    /// A periodic probe of a usable server is one command. A new connection asks everything, and so
    /// does an active client that a probe may unblock.
    pub fn plan_probe(&self, is_new_connection: bool) -> Probe {
        let state = self.state.lock();
        let is_unverified = state.routing == Routing::Unverified;
        let is_blocked = state.rejection.is_some() || is_unverified;
        let is_complete = is_new_connection || (is_blocked && self.get_time() < state.active_until);
        Probe {
            reads_info: is_complete || state.info_problem.is_none(),
            reads_time: is_complete || state.info.server_time_us.is_none(),
            tests_field_ttl: is_complete,
            tests_routing: is_complete && is_unverified,
        }
    }

    /// Whether the address may lead to another server than the open connections do.
    pub fn suspects_failover(&self) -> bool {
        let state = self.state.lock();
        matches!(self.role, Role::Standalone)
            && (state.has_refused_write
                || state.info.is_replica
                || state.replication.suspects_promotion())
    }

    /// Whether the next probe is likely to change what operations may do.
    pub fn is_changing(&self) -> bool {
        let (state, now) = (self.state.lock(), self.get_time());
        let is_awaited = state.info.is_replica || state.replication.is_changing();
        state.info.is_loading || now < state.settles_at || (is_awaited && now < state.active_until)
    }

    /// Applies `report`, and returns the generation of the server that sent it. `generation` is
    /// that of the connection that was probed, or `None` for a new connection.
    pub fn apply_probe(
        &self,
        mut report: ProbeReport,
        generation: Option<&CancellationToken>,
    ) -> CancellationToken {
        let (mut guard, now) = (self.state.lock(), self.get_time());
        let (state, is_new_connection) = (&mut *guard, generation.is_none());
        if let Some(ended) = generation.filter(|generation| generation.is_cancelled()) {
            return ended.clone();
        }
        let used_field_ttl = self.uses_field_ttl(state);
        state.routing = report.routing.unwrap_or(state.routing);
        if state.routing == Routing::ByFirstKey {
            let problem = "a proxy distributes the keys over several servers, so INFO and WAIT do \
                           not reach the server of a lock; connect to the servers directly";
            report.info = Some(Err(problem.to_owned()));
        }
        let (info, info_problem) = match report.info.take() {
            Some(Ok(info)) => (info, None),
            Some(Err(problem)) => (ServerInfo::default(), Some(problem)),
            None => (ServerInfo::default(), state.info_problem.clone()),
        };
        // A quorum has its own rule for a restarted member.
        let grace = match self.environment.restart_grace {
            RestartGrace::Auto if self.is_quorum_member() => Duration::ZERO.into(),
            grace => grace,
        };
        // Without a run_id, a reconnection after a failure may have reached any server.
        let is_uncertain = is_new_connection
            && info.run_id.is_none()
            && self.first_contact.is_cancelled()
            && (state.has_refused_write || !state.is_reachable);
        let is_new_server = state.restarts.record_info(&info, grace, now) || is_uncertain;
        if is_new_server {
            std::mem::take(&mut state.generation).cancel();
            state.replication.reset();
            state.has_uploaded_script = false;
            state.settles_at = now + FAILOVER_SETTLE_TIME;
        }
        let has_changed_role = state.info.is_replica != info.is_replica;
        let mut must_recheck = is_new_server;
        // A slow reply must not undo a later one.
        if is_new_server || state.probe_sent_at <= report.sent_at {
            must_recheck |= has_changed_role || (state.info.is_loading && !info.is_loading);
            must_recheck |= self.record_clock(state, &report);
            state.replication.record_info(&info, is_new_connection, now);
            state.has_field_ttl = report.has_field_ttl.unwrap_or(state.has_field_ttl);
            (state.info, state.info_problem) = (info, info_problem);
            (state.probe_sent_at, state.round_trip) = (report.sent_at, report.round_trip);
        }
        must_recheck |= self.uses_field_ttl(state) != used_field_ttl;
        must_recheck &= self.first_contact.is_cancelled();
        state.is_reachable = true;
        state.has_refused_write &= !is_new_connection;
        state.rejection = self.find_rejection(state);
        state.releases.remove_expired(now);
        self.update_direct_path(state);
        let generation = state.generation.clone();
        drop(guard);

        self.first_contact.cancel();
        if must_recheck {
            self.environment.notify_listener(|listener| listener.handle_server_change(&|_| true));
        }
        if is_new_server || has_changed_role {
            self.repeat_releases(usize::MAX);
        } else if self.is_quorum_member() {
            // A member can answer probes and reject writes. The rest follow if this one succeeds.
            self.repeat_releases(1);
        }
        generation
    }

    /// Returns whether the server's clock has stepped forward, which shortens every lease.
    fn record_clock(&self, state: &mut State, report: &ProbeReport) -> bool {
        let Some(server_time_us) = report.server_time_us else { return false };
        self.record_server_time(server_time_us);
        let min_offset_us = self.clock_offset_us.load(Relaxed);
        let previous =
            state.max_clock_offset_us.replace(server_time_us.wrapping_sub(report.sent_at.0));
        previous.is_some_and(|it| min_offset_us.wrapping_sub(it).cast_signed() > MAX_CLOCK_STEP_US)
    }

    /// A probe has failed, or a connection was closed.
    pub fn mark_unreachable(&self) {
        self.update_state(|state| state.is_reachable = false);
    }

    /// Returns true once for each server process: sending the source costs less than the round
    /// trip of `NOSCRIPT`.
    pub fn claim_script_upload(&self) -> bool {
        !std::mem::replace(&mut self.state.lock().has_uploaded_script, true)
    }

    pub fn set_subscribed(&self, is_subscribed: bool) {
        self.state.lock().is_subscribed = is_subscribed;
    }

    pub fn set_known_replicas(&self, replicas: KnownReplicas) {
        self.update_state(|state| state.replication.set_known_replicas(replicas));
    }

    /// The server has replied `CROSSSLOT`.
    pub fn mark_slotted(&self) {
        self.update_state(|state| state.routing = Routing::BySlot);
    }

    pub fn mark_demoted(&self) {
        self.update_state(|state| state.is_demoted = true);
        self.repeat_releases(usize::MAX);
    }

    fn update_state(&self, update: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        update(&mut state);
        self.update_direct_path(&state);
    }

    /// Records the results of `operations`, which were sent at `sent_at` or not at all.
    pub fn record_outcomes(
        &self,
        operations: &[Operation],
        outcomes: &[Outcome],
        sent_at: MonotonicTime,
    ) {
        let (mut state, now) = (self.state.lock(), self.get_time());
        let is_replicated = self.count_required_replicas(&state) > 0;
        let mut needs_probe = state.active_until <= now && state.replication.is_changing();
        state.active_until = now + ACTIVITY_PERIOD;
        for (operation, outcome) in operations.iter().zip(outcomes) {
            let may_lack_release = match outcome {
                Outcome::Failed(error) => {
                    state.has_refused_write |= error.is_read_only;
                    needs_probe |= !error.is_final();
                    self.is_quorum_member() && !error.is_final()
                }
                // `Absent` may be the reply to a repeat, whose original is not replicated either.
                _ => (is_replicated && !self.is_quorum_member()) || state.is_demoted,
            };
            let has_written = match outcome {
                Outcome::Granted(_) => true,
                Outcome::Done => operation.is_renewal() && operation.lock_options.watchdog,
                _ => false,
            };
            if operation.is_release() && may_lack_release {
                state.releases.record_release(operation, now);
            } else if has_written && is_replicated && !self.is_quorum_member() {
                state.releases.remove_confirmed(sent_at);
            }
        }
        let accepts_releases = self.is_quorum_member()
            && operations.iter().any(Operation::is_release)
            && !outcomes.iter().any(|outcome| matches!(outcome, Outcome::Failed(_)));
        let needs_repeat = state.is_demoted || accepts_releases;
        drop(state);
        if needs_probe {
            self.probe_request.notify_one();
        }
        if needs_repeat {
            self.repeat_releases(usize::MAX);
        }
    }

    fn repeat_releases(&self, max_count: usize) {
        let releases = self.state.lock().releases.take_releases(max_count);
        if let Some(listener) = self.environment.listener.upgrade().filter(|_| !releases.is_empty())
        {
            Listener::repeat_releases(listener, releases);
        }
    }

    pub fn get_call_policy(&self) -> CallPolicy {
        let state = self.state.lock();
        let grace = state.restarts.get_grace(self.get_time());
        CallPolicy {
            routing: state.routing,
            waiting: match self.role {
                Role::QuorumMember(_) => Waiting::Unqueued,
                _ if !state.is_subscribed => Waiting::Poll,
                _ if grace.is_none() && self.is_grant_final(&state) => Waiting::Handoff,
                _ => Waiting::Reservation,
            },
            uses_field_ttl: self.uses_field_ttl(&state),
            required_replica_count: self.count_required_replicas(&state),
            needs_recount: self.needs_recount(&state),
            grace,
            rejection: state.rejection.clone().or_else(|| grace.map(|it| self.describe_grace(it))),
        }
    }

    /// Returns `None` while the direct path is unusable.
    pub fn get_direct_timeouts(&self) -> Option<DirectTimeouts> {
        let stall =
            Some(self.direct_stall_timeout_ms.load(Relaxed)).filter(|it| *it > 0).map(ms)?;
        // After `retry` the state machine resends through the background thread anyway.
        let get_confirmation = || stall.max(self.environment.timeouts.retry);
        let confirmation = self.requires_replicas.load(Relaxed).then(get_confirmation);
        Some(DirectTimeouts { stall, confirmation })
    }

    /// `info` is from just after the calls and their `WAIT`.
    pub fn recount_required_replicas(&self, info: &ServerInfo) -> u32 {
        self.state.lock().replication.recount_required(info, self.get_time())
    }

    pub fn describe_replicas(&self) -> String {
        self.state.lock().replication.describe_replicas()
    }

    /// Returns the `Config` error if a protection refuses grants.
    pub fn assess_protections(&self) -> Result<Assessments, BackendError> {
        let state = self.state.lock();
        state.rejection.clone().map_or_else(|| Ok(self.build_assessments(&state)), Err)
    }

    fn build_assessments(&self, state: &State) -> Assessments {
        let (info, environment) = (&state.info, &*self.environment);
        let required_count = self.count_required_replicas(state);
        // A quorum member must not fail over, so its replicas need not be known.
        let has_known_replicas = !matches!(self.role, Role::Standalone);
        [
            protection::assess_eviction(info, state.has_field_ttl, environment),
            protection::assess_replicas(info, required_count, has_known_replicas, environment),
            protection::assess_restart_detection(info, environment),
        ]
    }

    fn find_rejection(&self, state: &State) -> Option<BackendError> {
        if state.info.is_writable_replica {
            let cause = "the server is a replica";
            return Some(BackendError::new(BackendErrorKind::Transient, &self.label, cause));
        }
        let get_problem = |assessment| match assessment {
            Assessment::Refused(problem) => Some(problem),
            Assessment::On(_) | Assessment::Off(_) => None,
        };
        let mut problems: Vec<_> =
            self.build_assessments(state).into_iter().filter_map(get_problem).collect();
        if state.routing == Routing::ByFirstKey && self.count_required_replicas(state) > 0 {
            problems.push("No replica can confirm a lock; set replicas = 0".to_owned());
        }
        if problems.is_empty() {
            return None;
        }
        let cause =
            Vec::from_iter(state.info_problem.clone().into_iter().chain(problems)).join(". ");
        Some(BackendError::new(BackendErrorKind::Misconfigured, &self.label, cause))
    }

    fn describe_grace(&self, grace: Grace) -> BackendError {
        let remaining = grace.ends_at - self.get_time();
        // Only a caller that waits can outlast a long grace period.
        let is_short = remaining <= self.environment.timeouts.reply;
        let kind =
            if is_short { BackendErrorKind::Transient } else { BackendErrorKind::Unreachable };
        let cause = format!(
            "the server has just started, and restart_grace delays acquires for another {} ms",
            to_millis(remaining)
        );
        BackendError::new(kind, &self.label, cause)
    }

    fn count_required_replicas(&self, state: &State) -> u32 {
        match self.environment.replicas {
            Replicas::Exactly(count) => count,
            Replicas::Auto => state.replication.count_required(),
        }
    }

    fn needs_recount(&self, state: &State) -> bool {
        self.environment.replicas == Replicas::Auto
            && state.info_problem.is_none()
            && state.replication.has_uncounted_replica()
    }

    fn uses_field_ttl(&self, state: &State) -> bool {
        protection::uses_field_ttl(&state.info, state.has_field_ttl, &self.environment)
    }

    /// Whether a grant by the script can be used without any further step.
    fn is_grant_final(&self, state: &State) -> bool {
        state.routing == Routing::Single
            && state.rejection.is_none()
            && self.count_required_replicas(state) == 0
            && !self.needs_recount(state)
    }

    fn update_direct_path(&self, state: &State) {
        let is_usable = state.is_reachable
            && (!state.info.is_cluster || matches!(self.role, Role::ClusterPrimary))
            && !state.info.is_replica
            && !state.is_demoted
            && !self.needs_recount(state)
            && state.restarts.get_grace(self.get_time()).is_none()
            && matches!(state.routing, Routing::Single | Routing::BySlot)
            && state.rejection.is_none();
        self.requires_replicas.store(self.count_required_replicas(state) > 0, Relaxed);
        let timeout =
            (ms(50) + state.round_trip * 4).min(self.environment.timeouts.max_direct_stall);
        self.direct_stall_timeout_ms.store(if is_usable { to_millis(timeout) } else { 0 }, Relaxed);
    }
}
