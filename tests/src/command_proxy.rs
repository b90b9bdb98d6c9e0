//! A proxy that sees whole commands, for imitating hosted services and sharding proxies.

use std::io::{self, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use redis::{Parser, Value};

/// Sends the current command to the server with the given index, and returns its reply.
pub type Forward<'a> = &'a mut dyn FnMut(usize) -> Value;

pub struct CommandProxy {
    pub port: u16,
    is_closed: Arc<AtomicBool>,
}

impl CommandProxy {
    /// `handle_command` gets the arguments of each command, with the name in upper case, and
    /// returns the reply. A connection that subscribes is relayed to the first of `ports`.
    pub fn start(
        ports: &[u16],
        handle_command: impl Fn(&[String], Forward<'_>) -> Value + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { port: listener.local_addr().unwrap().port(), is_closed: Arc::default() };
        let (shared, is_closed) =
            (Arc::new((ports.to_vec(), handle_command)), proxy.is_closed.clone());
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !is_closed.load(SeqCst)) {
                let shared = shared.clone();
                thread::spawn(move || serve_client(&client, &shared.0, &shared.1));
            }
        });
        proxy
    }

    /// Sends each command to the shard of its first key, as Envoy does, and the rest to the first.
    pub fn start_sharding(ports: &[u16]) -> Self {
        let shard_count = ports.len();
        Self::start(ports, move |command, forward| {
            let key = command.get(if command[0].starts_with("EVAL") { 3 } else { 1 });
            let hash = key.map_or(0, |key| key.bytes().map(usize::from).sum());
            forward(hash % shard_count)
        })
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Builds an error reply, such as `ERR unknown command`.
    pub fn build_error(text: &str) -> Value {
        redis::parse_redis_value(format!("-{text}\r\n").as_bytes()).unwrap()
    }
}

impl Drop for CommandProxy {
    fn drop(&mut self) {
        self.is_closed.store(true, SeqCst);
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

fn serve_client(
    mut client: &TcpStream,
    ports: &[u16],
    handle_command: impl Fn(&[String], Forward<'_>) -> Value,
) -> io::Result<()> {
    client.set_nodelay(true)?;
    let connect = |port: &u16| TcpStream::connect(("127.0.0.1", *port));
    let (servers, mut parser) =
        (ports.iter().map(connect).collect::<io::Result<Vec<_>>>()?, Parser::new());
    while let Ok(command) = parser.parse_value(client) {
        let request = encode_value(&command);
        let mut arguments: Vec<String> =
            redis::from_redis_value(command).map_err(io::Error::other)?;
        arguments[0].make_ascii_uppercase();
        if arguments[0] == "SUBSCRIBE" {
            (&servers[0]).write_all(&request)?;
            thread::scope(|scope| {
                scope.spawn(|| relay_bytes(client, &servers[0]));
                relay_bytes(&servers[0], client);
            });
            break;
        }
        let reply = handle_command(&arguments, &mut |index| {
            let _ = (&servers[index]).write_all(&request);
            Parser::new().parse_value(&servers[index]).unwrap_or_else(|_| {
                let _ = client.shutdown(Shutdown::Both);
                Value::Nil
            })
        });
        client.write_all(&encode_value(&reply))?;
    }
    Ok(())
}

fn relay_bytes(mut source: &TcpStream, mut destination: &TcpStream) {
    let _ = io::copy(&mut source, &mut destination);
    let _ = destination.shutdown(Shutdown::Both);
}

fn encode_value(value: &Value) -> Vec<u8> {
    match value {
        Value::Nil => b"$-1\r\n".into(),
        Value::Okay => b"+OK\r\n".into(),
        Value::Int(number) => format!(":{number}\r\n").into(),
        Value::SimpleString(text) => format!("+{text}\r\n").into(),
        Value::ServerError(error) => {
            format!("-{} {}\r\n", error.code(), error.details().unwrap_or_default()).into()
        }
        Value::BulkString(bytes) => {
            [format!("${}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat()
        }
        Value::Array(items) => {
            let header = format!("*{}\r\n", items.len()).into_bytes();
            header.into_iter().chain(items.iter().flat_map(encode_value)).collect()
        }
        other => panic!("not a RESP2 value: {other:?}"),
    }
}
