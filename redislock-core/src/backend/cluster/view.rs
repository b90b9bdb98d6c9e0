//! One node's view of the cluster. `CLUSTER NODES` reports the roles and the health, and
//! `CLUSTER SLOTS` the endpoints that clients must use.

use std::ops::RangeInclusive;

use foldhash::HashMap;
use redis::Value;

use crate::config::Address;
use crate::connection::KnownReplica;

/// A cluster bus link is down briefly whenever it reconnects.
const LINK_TIMEOUT_MS: u64 = 1000;

#[derive(Default)]
pub(super) struct View {
    /// Ordered by id, so that the order does not depend on the reporting node.
    pub nodes: Vec<Node>,
}

pub(super) struct Node {
    pub id: String,
    /// The IP address and port until [`View::apply_endpoints`] replaces them.
    pub address: Address,
    /// `None` for a primary.
    pub primary_id: Option<String>,
    pub has_failed: bool,
    pub slots: Vec<RangeInclusive<usize>>,
    /// The address field as it was sent, which includes any host name.
    announcement: String,
    /// On the reporting node's clock; zero while no ping is unanswered.
    ping_sent_at: u64,
    pong_received_at: u64,
    is_connected: bool,
}

/// The endpoints in a reply to `CLUSTER SLOTS`.
#[derive(Default)]
pub(super) struct Endpoints {
    by_id: HashMap<String, Address>,
    /// The host of every node, if the cluster does not know its endpoints.
    common_host: Option<String>,
}

impl View {
    /// `text` is the reply of `source` to `CLUSTER NODES`.
    pub fn parse(text: &str, source: &Address) -> Self {
        let mut nodes: Vec<_> = text.lines().filter_map(|line| parse_node(line, source)).collect();
        nodes.sort_by(|first, second| first.id.cmp(&second.id));
        Self { nodes }
    }

    pub fn find_node(&self, id: &str) -> Option<&Node> {
        self.nodes.iter().find(|node| node.id == id)
    }

    /// Returns the primaries that serve slots.
    pub fn list_primaries(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| !node.slots.is_empty())
    }

    pub fn list_replicas(&self, primary: &Node) -> Vec<KnownReplica> {
        // A partitioned node finds every replica unreachable, while one is being promoted.
        let responsive = self.list_primaries().filter(|it| it.is_connected && it.ping_sent_at == 0);
        let is_in_majority = responsive.count() * 2 > self.list_primaries().count();
        let now = self.nodes.iter().map(|node| node.pong_received_at).max().unwrap_or_default();
        let is_down = |node: &Node| {
            !node.is_connected
                && (1..now.saturating_sub(LINK_TIMEOUT_MS)).contains(&node.ping_sent_at)
        };
        let describe_replica = |node: &Node| KnownReplica {
            endpoint: node.announcement.split('@').next().unwrap_or_default().to_owned(),
            is_promotable: !(node.has_failed || (is_in_majority && is_down(node))),
        };
        let replicas = self.nodes.iter().filter(|it| it.primary_id.as_ref() == Some(&primary.id));
        replicas.map(describe_replica).collect()
    }

    /// Whether the endpoints that applied to `previous` still apply.
    pub fn has_same_nodes(&self, previous: &Self) -> bool {
        self.nodes.iter().all(|node| {
            previous.find_node(&node.id).is_some_and(|it| {
                it.announcement == node.announcement && it.slots.is_empty() == node.slots.is_empty()
            })
        })
    }

    pub fn apply_endpoints(&mut self, endpoints: &Endpoints) {
        for node in &mut self.nodes {
            match (endpoints.by_id.get(&node.id), &endpoints.common_host, &mut node.address) {
                (Some(endpoint), _, address) => address.clone_from(endpoint),
                // CLUSTER SLOTS omits new replicas and primaries without slots.
                (None, Some(common_host), Address::Tcp { host, .. }) => {
                    host.clone_from(common_host)
                }
                _ => {}
            }
        }
    }

    /// Returns the slots that have moved to another shard since `previous`. A failover moves none.
    pub fn find_migrated_slots(&self, previous: &Self) -> Vec<usize> {
        let mut migrated = Vec::new();
        for node in self.list_primaries() {
            let was_primary = |it: &&Node| it.primary_id.is_none() && !it.has_failed;
            let Some(before) = previous.find_node(&node.id).filter(was_primary) else { continue };
            if before.slots != node.slots {
                let is_new = |slot: &usize| !before.slots.iter().any(|range| range.contains(slot));
                migrated.extend(node.slots.iter().cloned().flatten().filter(is_new));
            }
        }
        migrated
    }
}

impl Endpoints {
    /// `reply` is that of `source` to `CLUSTER SLOTS`.
    pub fn parse(reply: &Value, source: &Address) -> Self {
        let parse_text = |value| redis::from_redis_value_ref::<String>(value).unwrap_or_default();
        let mut endpoints = Self::default();
        let ranges = reply.as_sequence().unwrap_or_default().iter().filter_map(Value::as_sequence);
        for node in ranges.flatten().filter_map(Value::as_sequence) {
            let [host, port, id, ..] = node else { continue };
            let host = parse_text(host);
            if let (Address::Tcp { host: source_host, .. }, "") = (source, &*host) {
                endpoints.common_host = Some(source_host.clone());
            }
            let address = parse_address(&format!("{host}:{}", parse_text(port)), source);
            endpoints.by_id.extend(address.map(|address| (parse_text(id), address)));
        }
        endpoints
    }
}

fn parse_node(line: &str, source: &Address) -> Option<Node> {
    let fields: Vec<_> = line.split(' ').collect();
    let [id, announcement, flags, primary_id, ping_sent_at, pong_received_at, _, link, slots @ ..] =
        &fields[..]
    else {
        return None;
    };
    let has_flag = |flag| flags.split(',').any(|it| it == flag);
    if has_flag("noaddr") || has_flag("handshake") {
        return None;
    }
    let parse_range = |text: &&str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(usize::from(first.parse::<u16>().ok()?)..=usize::from(last.parse::<u16>().ok()?))
    };
    Some(Node {
        id: (*id).to_owned(),
        address: parse_address(announcement.split_once('@')?.0, source)?,
        primary_id: has_flag("slave").then(|| (*primary_id).to_owned()),
        has_failed: has_flag("fail"),
        slots: slots.iter().filter_map(parse_range).collect(),
        announcement: (*announcement).to_owned(),
        ping_sent_at: ping_sent_at.parse().ok()?,
        pong_received_at: pong_received_at.parse().ok()?,
        is_connected: *link == "connected",
    })
}

/// Parses `host:port`. An empty host stands for that of `source`, and `?` returns `None`: the node
/// lacks the host name that the cluster prefers.
pub(super) fn parse_address(text: &str, source: &Address) -> Option<Address> {
    let (host, port) = text.rsplit_once(':')?;
    let host = match (host, source) {
        ("?", _) => return None,
        ("", Address::Tcp { host: source_host, .. }) => source_host,
        _ => host,
    };
    Some(Address::Tcp { host: host.to_owned(), port: port.parse().ok()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_view(text: &str) -> View {
        View::parse(text, &Address::Tcp { host: "seed".into(), port: 7000 })
    }

    /// `peer_state` has the ping time, pong time, epoch and link state of the other primaries.
    fn is_promotable(peer_state: &str) -> bool {
        let view = parse_view(&format!(
            "a :7000@17000 myself,master - 0 0 1 connected 0-99 [7->-b]\n\
             b h:7001@17001 master - {peer_state} 100-199\n\
             c h:7002@17002 master - {peer_state} 200\n\
             d h:7003@17003 slave a 5 0 1 disconnected\n"
        ));
        assert_eq!(view.nodes[0].address.to_string(), "seed:7000");
        assert_eq!(view.nodes[0].slots, Vec::from_iter(Some(0..=99)));
        view.list_replicas(&view.nodes[0])[0].is_promotable
    }

    #[test]
    fn only_a_node_in_the_majority_can_report_a_replica_as_down() {
        assert!(!is_promotable("0 9000 2 connected"));
        assert!(is_promotable("5 9000 2 disconnected"));
        assert!(is_promotable("5 9000 2 connected"));
    }

    #[test]
    fn a_replica_whose_link_has_just_closed_is_promotable() {
        assert!(is_promotable("0 900 2 connected"));
    }

    #[test]
    fn a_failover_is_not_a_migration() {
        let build_view =
            |[first, second, third]: [(&str, &str); 3]| {
                let lines = ["a", "b", "c"].into_iter().zip([first, second, third]);
                parse_view(&String::from_iter(lines.map(|(id, (role, slots))| {
                    format!("{id} h:1@2 {role} 0 0 1 connected {slots}\n")
                })))
            };
        let before = build_view([("master -", "0-9"), ("master -", "10-19"), ("slave a", "")]);
        let after = build_view([("slave c", ""), ("master -", "9-19"), ("master -", "0-8")]);
        assert_eq!(after.find_migrated_slots(&before), [9]);
    }
}
