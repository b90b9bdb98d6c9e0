//! The workloads.

#[derive(Clone, Copy, PartialEq)]
pub enum Keys {
    /// Each call has its own key, and an empty body.
    Fresh,
    /// All calls share this many keys, and a body takes `Row::body_micros`.
    Hot(u64),
    /// One key that the caller's own client holds, so that each call is rejected.
    Held,
}

/// The kind of lock, and the interface through which redislock is called.
#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    Attribute,
    Background,
    Guard,
    Route,
    /// Each caller is a thread.
    Synchronous,
    /// With hot keys, every tenth call is a writer.
    Shared,
    Permits,
    Fair,
    Each(u64),
    HoldAtLeast,
    HoldAtMost,
    /// Each caller repeats a `once` call whose value is stored.
    Replay,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Topology {
    Standalone,
    /// A primary and one replica.
    Replicated,
    Sentinel,
    Cluster,
    Quorum,
}

pub const PERMITS: u32 = 5;

#[derive(Clone, Copy)]
pub struct Row {
    pub style: Style,
    pub keys: Keys,
    pub client_count: usize,
    /// For each client.
    pub caller_count: usize,
    pub body_micros: u64,
    pub key_padding: usize,
    /// Whether a proxy adds a round trip of 1 ms.
    pub is_remote: bool,
    pub topology: Topology,
    /// Uses tokio's current-thread runtime instead of its default one.
    pub is_single_threaded: bool,
}

fn fresh_keys(caller_count: usize) -> Row {
    Row {
        style: Style::Attribute,
        keys: Keys::Fresh,
        client_count: 1,
        caller_count,
        body_micros: 0,
        key_padding: 0,
        is_remote: false,
        topology: Topology::Standalone,
        is_single_threaded: false,
    }
}

fn hot_key(client_count: usize, caller_count: usize) -> Row {
    Row { keys: Keys::Hot(1), client_count, body_micros: 50, ..fresh_keys(caller_count) }
}

pub fn list_sections() -> Vec<(&'static str, Vec<Row>)> {
    use Style::*;
    use Topology::*;
    let main = vec![
        fresh_keys(1),
        fresh_keys(8),
        fresh_keys(16),
        fresh_keys(512),
        fresh_keys(1).with_delay(),
        fresh_keys(64).with_delay(),
        fresh_keys(1).with_delay().with_style(Background),
        fresh_keys(64).with_delay().with_style(Background),
        hot_key(4, 20).with_delay(),
        hot_key(8, 1).with_delay(),
        hot_key(250, 1),
        hot_key(1000, 1),
        fresh_keys(512).with_topology(Replicated),
        fresh_keys(1).with_delay().with_topology(Quorum),
        fresh_keys(512).with_topology(Quorum),
    ];
    let other_sizes = vec![
        fresh_keys(3),
        fresh_keys(11),
        fresh_keys(2000),
        Row { key_padding: 200, ..fresh_keys(700) },
        fresh_keys(23).with_delay(),
        hot_key(3, 23).with_delay(),
        Row { keys: Keys::Hot(5), ..hot_key(4, 24) },
        hot_key(400, 1),
        Row { is_single_threaded: true, ..fresh_keys(1) },
    ];
    let deployments = [Replicated, Sentinel, Cluster].into_iter().flat_map(|topology| {
        [fresh_keys(1), fresh_keys(900)].map(|row| row.with_topology(topology))
    });
    let deployments = deployments.chain([fresh_keys(200).with_delay().with_topology(Replicated)]);
    let interfaces =
        [(1, Synchronous), (16, Synchronous), (1, Guard), (512, Guard), (1, Route), (512, Route)];
    let mut kinds = Vec::from([Shared, Permits, Fair].map(|it| hot_key(4, 16).with_style(it)));
    kinds
        .extend([Shared, Permits, HoldAtLeast, HoldAtMost].map(|it| fresh_keys(64).with_style(it)));
    kinds.extend([Each(100), Replay].map(|it| fresh_keys(1).with_delay().with_style(it)));
    kinds.push(Row { keys: Keys::Held, ..fresh_keys(1) });
    vec![
        ("Main workloads", main),
        ("Other sizes", other_sizes),
        ("Deployments", deployments.collect()),
        ("Interfaces", interfaces.map(|(count, style)| fresh_keys(count).with_style(style)).into()),
        ("Kinds", kinds),
    ]
}

impl Row {
    fn with_delay(self) -> Self {
        Self { is_remote: true, ..self }
    }

    fn with_style(self, style: Style) -> Self {
        Self { style, ..self }
    }

    fn with_topology(self, topology: Topology) -> Self {
        Self { topology, ..self }
    }

    /// Whether every call waits in Redis for one key, so that none is handed the lock locally.
    pub fn has_one_queue(&self) -> bool {
        self.keys == Keys::Hot(1) && self.caller_count == 1
    }

    pub fn get_title(&self) -> String {
        let count = |n: usize, noun: &str| format!("{n} {noun}{}", if n == 1 { "" } else { "s" });
        let noun = if self.style == Style::Synchronous { "thread" } else { "caller" };
        let (callers, clients) = (count(self.caller_count, noun), self.client_count);
        let load = match self.keys {
            Keys::Fresh if self.style == Style::Replay => callers,
            Keys::Fresh if self.key_padding > 0 => format!("fresh 200-byte keys, {callers}"),
            Keys::Fresh => format!("fresh keys, {callers}"),
            Keys::Hot(keys) => {
                format!("{}, {clients} clients × {callers}", count(keys as usize, "key"))
            }
            Keys::Held => "rejecting a key that this process holds".to_owned(),
        };
        let variant = match (self.topology, self.style) {
            _ if self.is_single_threaded => "current-thread runtime: ",
            (Topology::Replicated, _) => "one replica: ",
            (Topology::Sentinel, _) => "Sentinel: ",
            (Topology::Cluster, _) => "Cluster: ",
            (Topology::Quorum, _) => "quorum: ",
            (_, Style::Attribute) => "",
            (_, Style::Background) => "background release: ",
            (_, Style::Guard) => "guard: ",
            (_, Style::Route) => "axum route: ",
            (_, Style::Synchronous) => "synchronous function: ",
            (_, Style::Shared) if self.keys == Keys::Fresh => "shared: ",
            (_, Style::Shared) => "shared, 10% writers: ",
            (_, Style::Permits) => &format!("{PERMITS} permits: "),
            (_, Style::Fair) => "fair: ",
            (_, Style::Each(keys)) => &format!("{keys} keys a call: "),
            (_, Style::HoldAtLeast) => "hold_at_least: ",
            (_, Style::HoldAtMost) => "hold_at_most: ",
            (_, Style::Replay) => "replayed `once` value: ",
        };
        format!("{variant}{load}{}", if self.is_remote { ", 1 ms" } else { "" })
    }
}
