//! How many replicas must confirm a grant or a renewal under `replicas = auto`.

use std::time::Duration;

use super::server_info::{AttachedReplica, ServerInfo};
use crate::config::Address;
use crate::time::{MonotonicTime, ms};

/// A healthy replica acknowledges every second. One that sends keepalives for longer than this
/// without acknowledging a write is loading its data set.
const ACK_INTERVAL: Duration = ms(1000);
/// A replica that is loading slowly sends no keepalive either.
const FIRST_ACK_TIMEOUT: Duration = ms(3000);
/// A replica that detaches may have been promoted. It stays required for this long, and until a
/// new connection shows that the address still leads to this server.
const DETACH_HOLD: Duration = ms(2000);
/// How long after a replica detached each probe uses a new connection, as the name may yet move.
const DETACH_WATCH: Duration = Duration::from_secs(120);

/// A replica as Sentinel or the cluster lists it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct KnownReplica {
    /// `ip:port`.
    pub endpoint: String,
    pub is_promotable: bool,
}

#[derive(Clone)]
pub(crate) struct KnownReplicas {
    pub listed: Vec<KnownReplica>,
    /// Whether a failover can promote only a listed replica.
    pub is_complete: bool,
}

impl KnownReplica {
    fn has_address(&self, address: &Address) -> bool {
        matches!(address, Address::Tcp { host, port } if self.endpoint == format!("{host}:{port}"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ReplicaState {
    /// Heard from in the last two seconds.
    Responsive,
    Lagging,
    /// Receiving or loading its data set, so it cannot confirm.
    Syncing,
}

#[derive(Clone)]
struct TrackedReplica {
    address: Address,
    state: ReplicaState,
    /// Since when the primary has had writes and this replica has acknowledged none.
    unacknowledged_since: Option<MonotonicTime>,
}

#[derive(Clone, Default)]
pub(super) struct Replication {
    attached: Vec<TrackedReplica>,
    /// `None` unless Sentinel or the cluster lists the replicas.
    known: Option<KnownReplicas>,
    /// The latest replica that detached, and when.
    detached: Option<(Address, MonotonicTime)>,
    is_detached_required: bool,
}

impl Replication {
    pub fn set_known_replicas(&mut self, replicas: KnownReplicas) {
        self.known = Some(replicas);
    }

    /// Forgets what the previous server at this address reported.
    pub fn reset(&mut self) {
        *self = Self { known: self.known.take(), ..Self::default() };
    }

    /// `is_new_connection` is true if the address was resolved and connected for this `info`.
    pub fn record_info(&mut self, info: &ServerInfo, is_new_connection: bool, now: MonotonicTime) {
        let reported = info.replicas.as_deref().unwrap_or_default();
        let attached: Vec<_> =
            reported.iter().map(|it| self.track_replica(it, info, now)).collect();
        let has_detached = |previous: &&TrackedReplica| {
            let may_be_promoted = match previous.state {
                ReplicaState::Responsive => true,
                ReplicaState::Lagging => self.known.as_ref().is_none_or(|it| !it.is_complete),
                ReplicaState::Syncing => false,
            };
            may_be_promoted && !attached.iter().any(|replica| replica.address == previous.address)
        };
        if let Some(replica) = self.attached.iter().find(has_detached) {
            (self.detached, self.is_detached_required) =
                (Some((replica.address.clone(), now)), true);
        }
        if let Some((address, detached_at)) = &self.detached {
            let has_returned = attached.iter().any(|replica| replica.address == *address);
            // Only a name can move; Sentinel and the cluster report a promotion themselves.
            let is_verified = is_new_connection || self.known.is_some();
            if has_returned || (is_verified && *detached_at + DETACH_HOLD <= now) {
                self.is_detached_required = false;
            }
            if has_returned || (!self.is_detached_required && *detached_at + DETACH_WATCH <= now) {
                self.detached = None;
            }
        }
        self.attached = attached;
    }

    fn track_replica(
        &self,
        replica: &AttachedReplica,
        info: &ServerInfo,
        now: MonotonicTime,
    ) -> TrackedReplica {
        let previous = self.attached.iter().find(|previous| previous.address == replica.address);
        let unacknowledged_since = (replica.offset == 0 && info.replication_offset > 0)
            .then(|| previous.and_then(|it| it.unacknowledged_since).unwrap_or(now));
        let is_loading = unacknowledged_since.is_some_and(|since| {
            previous.is_some_and(|previous| previous.state == ReplicaState::Syncing)
                || now - since
                    >= if replica.lag_seconds == 0 { ACK_INTERVAL } else { FIRST_ACK_TIMEOUT }
        });
        let state = match replica.lag_seconds {
            _ if !replica.is_online || is_loading => ReplicaState::Syncing,
            0 | 1 => ReplicaState::Responsive,
            _ => ReplicaState::Lagging,
        };
        TrackedReplica { address: replica.address.clone(), state, unacknowledged_since }
    }

    /// One confirmation is not enough where a failover may promote any of several replicas. `WAIT`
    /// only counts, so the number also covers those that would reply and cannot be promoted.
    pub fn count_required(&self) -> u32 {
        let Some(known) = &self.known else {
            let can_confirm = self.attached.iter().any(|it| it.state != ReplicaState::Syncing);
            return u32::from(can_confirm || self.is_detached_required);
        };
        let (mut count, mut unattached_count) = (0, 0);
        for replica in &known.listed {
            let attached = self.attached.iter().find(|it| replica.has_address(&it.address));
            let has_detached =
                self.detached.as_ref().is_some_and(|(it, _)| replica.has_address(it));
            match attached.map(|it| it.state) {
                Some(ReplicaState::Responsive) => count += 1,
                Some(ReplicaState::Lagging) if replica.is_promotable => count += 1,
                // It was attached under this address, so no unlisted replica is the same one.
                None if replica.is_promotable && has_detached => count += 1,
                None if replica.is_promotable => unattached_count += 1,
                _ => {}
            }
        }
        let find_listed = |address| known.listed.iter().find(|it| it.has_address(address));
        let is_required = |replica: &&TrackedReplica| match replica.state {
            ReplicaState::Responsive => true,
            ReplicaState::Lagging => !known.is_complete,
            ReplicaState::Syncing => false,
        };
        let required = self.attached.iter().filter(is_required);
        let mut unlisted_count = required.filter(|it| find_listed(&it.address).is_none()).count();
        // The list may be older than the promotion of a replica that has just detached.
        if let Some((address, _)) = self.detached.as_ref().filter(|_| self.is_detached_required) {
            unlisted_count += usize::from(find_listed(address).is_none());
            count += usize::from(find_listed(address).is_some_and(|it| !it.is_promotable));
        }
        count += match known.is_complete {
            // A replica that is listed under another address is among both.
            true => unlisted_count.max(unattached_count),
            false => unlisted_count + unattached_count,
        };
        u32::try_from(count).unwrap_or(u32::MAX)
    }

    /// Whether a replica that [`Self::count_required`] omits could begin to acknowledge at any time.
    /// `WAIT` would count it in the place of a required one, which may have been promoted.
    pub fn has_uncounted_replica(&self) -> bool {
        let is_missing =
            |listed: &KnownReplica| !self.attached.iter().any(|it| listed.has_address(&it.address));
        self.known.as_ref().is_some_and(|known| {
            self.is_detached_required
                || !known.is_complete
                || self.attached.len() < known.listed.len()
                || known.listed.iter().any(|it| !it.is_promotable && is_missing(it))
                || self.attached.iter().any(|it| it.state != ReplicaState::Responsive)
        })
    }

    /// Returns the required number according to `info`, which is not recorded.
    pub fn recount_required(&self, info: &ServerInfo, now: MonotonicTime) -> u32 {
        let mut updated = self.clone();
        updated.record_info(info, false, now);
        updated.count_required()
    }

    /// Whether a replica has recently detached, and so may be the primary that the name moves to.
    pub fn suspects_promotion(&self) -> bool {
        self.detached.is_some()
    }

    /// Whether [`Self::count_required`] is likely to change within seconds.
    pub fn is_changing(&self) -> bool {
        let is_joining = |replica: &TrackedReplica| {
            replica.state == ReplicaState::Syncing || replica.unacknowledged_since.is_some()
        };
        self.is_detached_required || self.attached.iter().any(is_joining)
    }

    /// Names the replicas for the error of a missing confirmation.
    pub fn describe_replicas(&self) -> String {
        let addresses: Vec<_> = self.attached.iter().map(|it| it.address.to_string()).collect();
        match &self.detached {
            Some((address, _)) if self.is_detached_required => {
                format!("the replica {address} has just detached and may have been promoted")
            }
            _ if addresses.is_empty() => "no replica is attached".to_owned(),
            _ => format!(
                "attached: {}; the primary drops an unresponsive replica after repl-timeout",
                addresses.join(", ")
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RESPONSIVE: &str = "state=online,offset=9,lag=0";
    const LAGGING: &str = "state=online,offset=9,lag=5";
    const SYNCING: &str = "state=send_bulk,offset=0,lag=0";

    /// `replicas` are pairs of a host and the rest of its line in `INFO`.
    fn build_info(replicas: &[(&str, &str)]) -> ServerInfo {
        let lines = replicas.iter().enumerate();
        let lines =
            lines.map(|(index, (host, rest))| format!("slave{index}:ip={host},port=1,{rest}\n"));
        ServerInfo::parse(&format!(
            "role:master\nmaster_repl_offset:9\n{}",
            String::from_iter(lines)
        ))
    }

    fn count_required(known: &[(&str, bool)], attached: &[(&str, &str)]) -> u32 {
        let build_known = |&(host, is_promotable): &(&str, bool)| KnownReplica {
            endpoint: format!("{host}:1"),
            is_promotable,
        };
        let mut replication = Replication::default();
        let listed = known.iter().map(build_known).collect();
        replication.set_known_replicas(KnownReplicas { listed, is_complete: true });
        replication.record_info(&build_info(attached), true, MonotonicTime::PAST);
        replication.count_required()
    }

    #[test]
    fn an_unpromotable_replica_does_not_replace_a_promotable_one() {
        assert_eq!(count_required(&[("a", true), ("b", false)], &[("b", RESPONSIVE)]), 2);
        assert_eq!(count_required(&[("a", true), ("b", false)], &[("b", LAGGING)]), 1);
    }

    #[test]
    fn an_unlisted_replica_does_not_replace_a_lagging_one() {
        assert_eq!(count_required(&[("a", true)], &[("a", LAGGING), ("b", RESPONSIVE)]), 2);
    }

    #[test]
    fn a_syncing_replica_exempts_only_itself() {
        assert_eq!(count_required(&[("a", true), ("b", false)], &[("b", SYNCING)]), 1);
        assert_eq!(count_required(&[("a", true)], &[("a", SYNCING)]), 0);
    }

    #[test]
    fn a_replica_with_two_addresses_counts_once() {
        assert_eq!(count_required(&[("external", true)], &[("internal", RESPONSIVE)]), 1);
    }

    #[test]
    fn a_replica_that_attaches_during_a_wait_does_not_replace_one_that_detaches() {
        let listed = [("a:1", true), ("b:1", false)].map(|(endpoint, is_promotable)| {
            KnownReplica { endpoint: endpoint.into(), is_promotable }
        });
        let (mut replication, now) = (Replication::default(), MonotonicTime::PAST);
        replication.set_known_replicas(KnownReplicas { listed: listed.into(), is_complete: true });
        replication.record_info(&build_info(&[("a", RESPONSIVE)]), true, now);
        assert_eq!((replication.count_required(), replication.has_uncounted_replica()), (1, true));
        assert_eq!(replication.recount_required(&build_info(&[("b", RESPONSIVE)]), now), 2);
        let mut with_unlisted = replication.clone();
        with_unlisted.record_info(&build_info(&[("a", RESPONSIVE), ("c", RESPONSIVE)]), true, now);
        assert!(with_unlisted.has_uncounted_replica());
        let info = build_info(&[("b", RESPONSIVE), ("c", RESPONSIVE)]);
        assert_eq!(with_unlisted.recount_required(&info, now), 3);
        replication.record_info(&build_info(&[("a", RESPONSIVE), ("b", RESPONSIVE)]), true, now);
        assert_eq!((replication.count_required(), replication.has_uncounted_replica()), (2, false));
    }

    #[test]
    fn an_unannounced_replica_does_not_replace_an_unattached_one() {
        let listed = vec![KnownReplica { endpoint: "a:1".into(), is_promotable: true }];
        let mut replication = Replication::default();
        replication.set_known_replicas(KnownReplicas { listed, is_complete: false });
        replication.record_info(&build_info(&[("b", RESPONSIVE)]), true, MonotonicTime::PAST);
        assert_eq!(replication.count_required(), 2);
    }

    #[test]
    fn a_detached_replica_is_required_until_a_later_new_connection_reaches_the_same_server() {
        let (mut replication, start) = (Replication::default(), MonotonicTime::PAST);
        replication.record_info(&build_info(&[("a", LAGGING)]), true, start);
        for (is_new_connection, elapsed, expected) in
            [(false, ms(0), 1), (true, ms(1), 1), (false, DETACH_HOLD, 1), (true, DETACH_HOLD, 0)]
        {
            replication.record_info(&build_info(&[]), is_new_connection, start + elapsed);
            assert_eq!(replication.count_required(), expected, "{elapsed:?}");
            assert!(replication.suspects_promotion());
        }
    }
}
