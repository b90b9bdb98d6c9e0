//! A TCP proxy on loopback that delays traffic, stalls it and closes connections.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use crate::wait_until;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flow {
    ToServer,
    ToClient,
}

pub struct Proxy {
    pub port: u16,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    rules: Mutex<Rules>,
    changed: Condvar,
}

#[derive(Default)]
struct Rules {
    target: u16,
    one_way_delay: Duration,
    stalled: bool,
    replication_stalled: bool,
    closed: bool,
    accepted: usize,
    connections: HashMap<usize, Connection>,
    traps: Vec<TrapRule>,
}

struct Connection {
    sockets: [TcpStream; 2],
    is_replication: bool,
    is_stalled: bool,
    loses_reply: bool,
}

struct TrapRule {
    flow: Flow,
    pattern: &'static str,
    loses_reply: bool,
    triggered: bool,
    released: bool,
    delivered: bool,
}

/// Intercepts the next chunk that contains a pattern.
pub struct Trap {
    shared: Arc<Shared>,
    index: usize,
}

impl Proxy {
    /// The patterns that identify an acquire, a release and a push in the RESP stream.
    pub const ACQUIRE: &str = "\r\nt\r\n";
    pub const RELEASE: &str = "\r\nf\r\n";
    pub const PUSH: &str = "\r\nmessage\r\n";

    pub fn to(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { port: listener.local_addr().unwrap().port(), shared: Arc::default() };
        proxy.set_target(target);
        let shared = proxy.shared.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !shared.lock_rules().closed)
            {
                let _ = shared.accept_connection(client);
            }
        });
        proxy
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn set_target(&self, target: u16) {
        self.shared.update_rules(|rules| rules.target = target);
    }

    pub fn set_round_trip(&self, added: Duration) {
        self.shared.update_rules(|rules| rules.one_way_delay = added / 2);
    }

    /// Delivers nothing until [`Self::heal`], on new connections too.
    pub fn stall_traffic(&self) {
        self.shared.update_rules(|rules| rules.stalled = true);
    }

    /// Delivers nothing to or from replicas until [`Self::heal`].
    pub fn stall_replication(&self) {
        self.shared.update_rules(|rules| rules.replication_stalled = true);
    }

    /// Delivers nothing on the existing connections until [`Self::heal`]; new ones work.
    pub fn stall_connections(&self) {
        self.shared.update_rules(|rules| {
            rules.connections.values_mut().for_each(|it| it.is_stalled = true)
        });
    }

    pub fn heal(&self) {
        self.shared.update_rules(|rules| {
            (rules.stalled, rules.replication_stalled) = (false, false);
            rules.one_way_delay = Duration::ZERO;
            rules.connections.values_mut().for_each(|it| it.is_stalled = false);
        });
    }

    /// Closes every connection, and discards its buffered data.
    pub fn close_connections(&self) {
        self.shared.update_rules(|rules| rules.connections.clear());
    }

    /// Returns the total number of accepted connections.
    pub fn get_accepted_count(&self) -> usize {
        self.shared.lock_rules().accepted
    }

    /// Stalls the next chunk that contains `pattern`, and its connection, until [`Trap::release`].
    pub fn hold(&self, flow: Flow, pattern: &'static str) -> Trap {
        self.add_trap(flow, pattern, false)
    }

    /// Delivers the request, and closes the connection instead of forwarding the reply.
    pub fn lose_reply_to(&self, pattern: &'static str) -> Trap {
        self.add_trap(Flow::ToServer, pattern, true)
    }

    fn add_trap(&self, flow: Flow, pattern: &'static str, loses_reply: bool) -> Trap {
        let traps = &mut self.shared.lock_rules().traps;
        traps.push(TrapRule {
            flow,
            pattern,
            loses_reply,
            triggered: false,
            released: loses_reply,
            delivered: false,
        });
        Trap { shared: self.shared.clone(), index: traps.len() - 1 }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.update_rules(|rules| rules.closed = true);
        self.close_connections();
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

impl Trap {
    pub async fn wait_until_triggered(&self) {
        wait_until("the trap is triggered", async || {
            self.shared.lock_rules().traps[self.index].triggered
        })
        .await;
    }

    /// Returns once the data has been forwarded.
    pub async fn release(&self) {
        self.shared.update_rules(|rules| rules.traps[self.index].released = true);
        wait_until("the data is forwarded", async || {
            self.shared.lock_rules().traps[self.index].delivered
        })
        .await;
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.sockets.iter().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }
}

impl Shared {
    fn lock_rules(&self) -> MutexGuard<'_, Rules> {
        self.rules.lock().unwrap()
    }

    fn update_rules(&self, update: impl FnOnce(&mut Rules)) {
        update(&mut self.lock_rules());
        self.changed.notify_all();
    }

    fn accept_connection(self: &Arc<Self>, client: TcpStream) -> std::io::Result<()> {
        let mut rules = self.lock_rules();
        rules.accepted += 1;
        let (id, server) = (rules.accepted, TcpStream::connect(("127.0.0.1", rules.target))?);
        for (flow, from, to) in
            [(Flow::ToServer, &client, &server), (Flow::ToClient, &server, &client)]
        {
            to.set_nodelay(true)?;
            let (mut from, to, shared) = (from.try_clone()?, to.try_clone()?, self.clone());
            let (sender, chunks) = mpsc::channel();
            thread::spawn(move || {
                let mut buffer = vec![0; 64 * 1024];
                while let Ok(length @ 1..) = from.read(&mut buffer) {
                    let _ = sender.send((Instant::now(), buffer[..length].to_vec()));
                }
            });
            thread::spawn(move || shared.forward_chunks(id, flow, &chunks, to));
        }
        let connection = Connection {
            sockets: [client, server],
            is_replication: false,
            is_stalled: false,
            loses_reply: false,
        };
        rules.connections.insert(id, connection);
        Ok(())
    }

    fn forward_chunks(
        &self,
        id: usize,
        flow: Flow,
        chunks: &mpsc::Receiver<(Instant, Vec<u8>)>,
        mut to: TcpStream,
    ) {
        for (arrived, chunk) in chunks {
            let Some((delay, trap)) = self.wait_until_forwardable(id, flow, &chunk) else { break };
            thread::sleep(delay.saturating_sub(arrived.elapsed()));
            let written = to.write_all(&chunk);
            trap.inspect(|trap| self.lock_rules().traps[*trap].delivered = true);
            if written.is_err() {
                break;
            }
        }
        self.update_rules(|rules| drop(rules.connections.remove(&id)));
    }

    /// Waits until `chunk` may be forwarded, and returns its delay and the index of the trap that
    /// it triggered. Returns `None` if the connection must close.
    fn wait_until_forwardable(
        &self,
        id: usize,
        flow: Flow,
        chunk: &[u8],
    ) -> Option<(Duration, Option<usize>)> {
        let contains =
            |pattern: &str| chunk.windows(pattern.len()).any(|window| window == pattern.as_bytes());
        let mut guard = self.lock_rules();
        let rules = &mut *guard;
        let connection = rules
            .connections
            .get_mut(&id)
            .filter(|it| !it.loses_reply || flow == Flow::ToServer)?;
        connection.is_replication |= chunk.len() < 128 && contains("PSYNC");
        let trap = rules
            .traps
            .iter()
            .position(|trap| !trap.triggered && trap.flow == flow && contains(trap.pattern));
        if let Some(trap) = trap {
            rules.traps[trap].triggered = true;
            connection.loses_reply = rules.traps[trap].loses_reply;
        }
        let must_wait = |rules: &mut Rules| {
            rules.connections.get(&id).is_some_and(|it| {
                let trapped = trap.is_some_and(|trap| !rules.traps[trap].released);
                trapped
                    || rules.stalled
                    || it.is_stalled
                    || (it.is_replication && rules.replication_stalled)
            })
        };
        let rules = self.changed.wait_while(guard, must_wait).unwrap();
        rules.connections.contains_key(&id).then_some((rules.one_way_delay, trap))
    }
}
