//! Executes a batch of operations on one server, and has its replicas confirm them.

use std::borrow::Cow;
use std::ops::Range;

use redis::{Pipeline, ServerErrorKind, Value};

use super::call::{decode_reply, encode_call, encode_wait};
use super::multiplexed::{Connection, parse_reply};
use super::pool::ConnectionPool;
use super::probe::Routing;
use super::restart::Grace;
use super::server_info::ServerInfo;
use super::status::{CallPolicy, ServerStatus};
use crate::protocol::{Action, BackendError, BackendErrorKind, Operation, Outcome, script};

/// A call that did not run is sent again after `NOSCRIPT`, `CROSSSLOT` or `NOPERM`.
const MAX_ROUND_COUNT: usize = 4;

/// Returns one outcome for each of `operations`. `is_asking` marks operations that a cluster
/// redirected here while their slot migrates.
pub(super) async fn execute_operations(
    pool: &ConnectionPool,
    operations: &[Operation],
    is_asking: bool,
) -> Vec<Outcome> {
    let status = &*pool.status;
    let blocks = status.get_call_policy().required_replica_count > 0
        && operations.iter().any(Operation::needs_confirmation);
    let connection = pool.get_for_operations(operations, blocks).await;
    let sent_at = status.get_time();
    let outcomes = match connection {
        Ok(connection) => Batch::new(status, operations, is_asking).execute(&connection).await,
        // Whatever happened to the connection attempt, no operation was written.
        Err(error) => {
            vec![Outcome::Failed(BackendError { in_doubt: false, ..error }); operations.len()]
        }
    };
    status.record_outcomes(operations, &outcomes, sent_at);
    outcomes
}

struct Batch<'a> {
    status: &'a ServerStatus,
    policy: CallPolicy,
    operations: Cow<'a, [Operation]>,
    outcomes: Vec<Outcome>,
    is_asking: bool,
}

impl<'a> Batch<'a> {
    fn new(status: &'a ServerStatus, operations: &'a [Operation], is_asking: bool) -> Self {
        let policy = status.get_call_policy();
        let operations = match policy.grace.filter(|_| !status.is_quorum_member()) {
            Some(grace) => operations.iter().map(|it| convert_to_restore(it, grace)).collect(),
            None => Cow::Borrowed(operations),
        };
        // Every element is overwritten by a reply or an error.
        let outcomes = vec![Outcome::Absent; operations.len()];
        Self { status, policy, operations, outcomes, is_asking }
    }

    async fn execute(mut self, connection: &Connection) -> Vec<Outcome> {
        let mut calls = self.plan_calls();
        let mut includes_source = !calls.is_empty() && self.status.claim_script_upload();
        for _ in 0..MAX_ROUND_COUNT {
            if calls.is_empty() {
                break;
            }
            (calls, includes_source) = self.run_round(connection, calls, includes_source).await;
        }
        self.outcomes
    }

    /// Returns the index range of each script call, and fails the operations that must not be sent.
    fn plan_calls(&mut self) -> Vec<Range<usize>> {
        let (status, now) = (self.status, self.status.get_time());
        let shares_calls = self.policy.routing == Routing::Single;
        let (mut calls, mut indexes) = (Vec::<Range<usize>>::new(), 0..);
        for call in script::split_into_calls(&self.operations) {
            let mut starts_call = true;
            for (operation, index) in call.iter().zip(&mut indexes) {
                let is_expired = operation.sent_at + status.environment.timeouts.command <= now;
                let error = match &self.policy.rejection {
                    Some(rejection) if operation.is_acquire() => Some(rejection.clone()),
                    _ => (is_expired && operation.has_deadline()).then(|| {
                        let cause = "command_timeout elapsed before the operation could be sent";
                        BackendError::new(BackendErrorKind::Transient, &status.label, cause)
                    }),
                };
                let follows_gap = std::mem::replace(&mut starts_call, error.is_some());
                match (error, calls.last_mut()) {
                    (Some(error), _) => self.outcomes[index] = Outcome::Failed(error),
                    (None, Some(last)) if shares_calls && !follows_gap => last.end += 1,
                    (None, _) => calls.push(index..index + 1),
                }
            }
        }
        calls
    }

    /// Sends `calls` as one pipeline. Returns those that did not run and can be sent again, and
    /// whether the server lacks the script.
    async fn run_round(
        &mut self,
        connection: &Connection,
        calls: Vec<Range<usize>>,
        includes_source: bool,
    ) -> (Vec<Range<usize>>, bool) {
        let (pipeline, confirms) = self.build_pipeline(&calls, includes_source);
        let mut replies = match connection.send_pipeline(pipeline).await {
            Ok(replies) => replies,
            Err(error) => {
                calls
                    .into_iter()
                    .flatten()
                    .for_each(|it| self.outcomes[it] = Outcome::Failed(error.clone()));
                return (Vec::new(), false);
            }
        };
        let unconfirmed = confirms.then(|| self.check_confirmation(&mut replies).err()).flatten();
        let stride = 1 + usize::from(self.is_asking);
        let (mut repeats, mut lacks_script) = (Vec::new(), false);
        for (call, reply) in calls.into_iter().zip(replies.iter().skip(stride - 1).step_by(stride))
        {
            let operations = &self.operations[call.clone()];
            let error = match decode_reply(self.status, operations, reply) {
                Ok(outcomes) => {
                    for ((index, operation), outcome) in call.zip(operations).zip(outcomes) {
                        self.outcomes[index] = match &unconfirmed {
                            Some(error) if is_confirmable(operation, &outcome) => {
                                Outcome::Failed(error.clone())
                            }
                            _ => outcome,
                        };
                    }
                    continue;
                }
                Err(error) => error,
            };
            let single_key_calls = call.clone().map(|index| index..index + 1);
            match if let Value::ServerError(error) = reply { error.kind() } else { None } {
                Some(ServerErrorKind::NoScript) => {
                    lacks_script = true;
                    repeats.push(call.clone());
                }
                Some(ServerErrorKind::CrossSlot) => {
                    self.status.mark_slotted();
                    self.policy = self.status.get_call_policy();
                    repeats.extend(single_key_calls);
                }
                // The user may lack permission for only one of the keys.
                Some(ServerErrorKind::NoPerm) if call.len() > 1 && !error.in_doubt => {
                    repeats.extend(single_key_calls);
                }
                _ => {}
            }
            self.outcomes[call].fill(Outcome::Failed(error));
        }
        (repeats, lacks_script)
    }

    /// Also returns whether an operation needs confirmation. The calls are then followed by `WAIT` if
    /// a replica is required, and by `INFO` for a recount.
    fn build_pipeline(&self, calls: &[Range<usize>], includes_source: bool) -> (Pipeline, bool) {
        let mut pipeline = Pipeline::with_capacity(calls.len() + 1);
        for (position, call) in calls.iter().enumerate() {
            if self.is_asking {
                pipeline.cmd("ASKING");
            }
            // Behind a sharding proxy each call may reach another server.
            let uploads =
                includes_source && (position == 0 || self.policy.routing == Routing::ByFirstKey);
            let operations = &self.operations[call.clone()];
            pipeline.add_command(encode_call(self.status, &self.policy, operations, uploads));
        }
        let mut sent = calls.iter().flat_map(|call| &self.operations[call.clone()]);
        let confirms = sent.any(Operation::needs_confirmation);
        if confirms && self.policy.required_replica_count > 0 {
            pipeline.add_command(encode_wait(self.status, &self.policy));
        }
        if confirms && self.policy.needs_recount {
            pipeline.cmd("INFO").arg("replication");
        }
        (pipeline, confirms)
    }

    /// Takes the replies to `WAIT` and `INFO`. The error is in doubt, since the primary has the write.
    fn check_confirmation(&self, replies: &mut Vec<Value>) -> Result<(), BackendError> {
        let (label, mut required_count) = (&self.status.label, self.policy.required_replica_count);
        let info = replies.pop_if(|_| self.policy.needs_recount);
        let reply = replies.pop_if(|_| required_count > 0).unwrap_or(Value::Int(0));
        if let Some(info) = info {
            let text: String =
                parse_reply(label, info).map_err(|it| BackendError { in_doubt: true, ..it })?;
            let recount = self.status.recount_required_replicas(&ServerInfo::parse(&text));
            required_count = required_count.max(recount);
        }
        let error = match parse_reply::<u32>(label, reply) {
            Ok(count) if count >= required_count => return Ok(()),
            Ok(count) => {
                let replicas = self.status.describe_replicas();
                let cause =
                    format!("{count} of {required_count} replicas confirmed the lock ({replicas})");
                BackendError::unanswered(label, cause)
            }
            // A replica rejects WAIT too, but then no write has succeeded.
            Err(error) if error.is_final() => {
                BackendError { kind: BackendErrorKind::Misconfigured, ..error }.with_remedy(
                    "replicas cannot confirm a lock without WAIT; allow it (+wait), or accept the \
                     risk with replicas = 0",
                )
            }
            Err(error) => error,
        };
        Err(BackendError { in_doubt: true, ..error })
    }
}

/// Converts the renewal of a lock that the previous server process confirmed into a restore.
fn convert_to_restore(operation: &Operation, grace: Grace) -> Operation {
    let action = match operation.action {
        Action::Renew { grant: Some(mut grant), token, .. }
            if grant.confirmed_at < grace.started_by =>
        {
            grant.token = grant.token.max(token);
            Action::Restore(grant)
        }
        action => action,
    };
    Operation { action, ..operation.clone() }
}

/// Whether `outcome` counts only once replicas have confirmed it.
fn is_confirmable(operation: &Operation, outcome: &Outcome) -> bool {
    operation.needs_confirmation()
        && match outcome {
            Outcome::Granted(_) | Outcome::Done => true,
            // The reply to the repeat of an unconfirmed release.
            Outcome::Absent => operation.is_release(),
            _ => false,
        }
}
