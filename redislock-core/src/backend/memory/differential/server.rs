//! The real script on a real server, with a clock that the test controls.

use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Instant;
use std::{env, thread};

use redis::{Arg, Connection, FromRedisValue, Value};
use tempfile::TempDir;

use crate::backend::StoreClient;
use crate::protocol::script::{self, Context};
use crate::protocol::{ClientIdentity, Operation, Outcome, Push, Waiting};
use crate::time::{MonotonicTime, ms};

/// The Unix time in microseconds at `MonotonicTime(0)`.
pub(super) const EPOCH_US: u64 = 1_800_000_000_000_000;

/// Stopped when dropped.
pub(super) struct ScriptServer {
    process: Child,
    connection: Connection,
    script_hash: Option<String>,
    pub grace_until: MonotonicTime,
    _directory: TempDir,
}

impl ScriptServer {
    pub fn start() -> Self {
        let directory = TempDir::new().unwrap();
        let socket = directory.path().join("redis.sock");
        let configured = env::var("REDISLOCK_SERVER").ok().filter(|name| !name.is_empty());
        let spawn = |program: &str| {
            let mut command = Command::new(program);
            command.args(["--port", "0", "--save", "", "--unixsocket"]).arg(&socket);
            command.current_dir(directory.path()).stdout(Stdio::null()).spawn()
        };
        let process = match configured {
            Some(program) => spawn(&program),
            None => spawn("redis-server").or_else(|_| spawn("valkey-server")),
        };
        let process = process.expect("a server is installed; scripts/test installs one");
        let client = redis::Client::open(format!("unix://{}", socket.display())).unwrap();
        let started = Instant::now();
        let connection = loop {
            match client.get_connection() {
                Ok(connection) => break connection,
                Err(error) => assert!(started.elapsed() < ms(30_000), "{error}"),
            }
            thread::sleep(ms(5));
        };
        let grace_until = MonotonicTime::PAST;
        Self { process, connection, script_hash: None, grace_until, _directory: directory }
    }

    pub fn query<T: FromRedisValue>(&mut self, words: &[&str]) -> T {
        redis::cmd(words[0]).arg(&words[1..]).query(&mut self.connection).unwrap()
    }

    /// Sends `operations` as one call.
    pub fn execute(
        &mut self,
        now: MonotonicTime,
        client: &StoreClient,
        field_ttl: bool,
        operations: &[Operation],
    ) -> Vec<Outcome> {
        let internal_keys = ["counter", "mark"].map(String::from);
        let context = Context {
            identity: &ClientIdentity { prefix: String::new(), name: client.name.to_string() },
            internal_keys: &internal_keys
                [..if client.waiting == Waiting::Unqueued { 2 } else { 1 }],
            waiting: client.waiting,
            deadline: EPOCH_US + (operations[0].sent_at + client.command_timeout).0,
            grace_until: EPOCH_US + self.grace_until.0,
            field_ttl,
            interop: None,
            includes_source: true,
        };
        let command = script::encode(operations, &context);
        let arguments = command.args_iter().map(|argument| match argument {
            Arg::Simple(bytes) => bytes,
            _ => unreachable!(),
        });
        let arguments: Vec<_> = arguments.collect();
        if self.script_hash.is_none() {
            let source = str::from_utf8(arguments[1]).unwrap();
            let source = include_str!("virtual_time.lua").to_owned() + source;
            self.script_hash = Some(self.query(&["SCRIPT", "LOAD", &source]));
        }
        let mut pipeline = redis::pipe();
        pipeline.set("~now", EPOCH_US + now.0).ignore();
        pipeline.cmd("EVALSHA").arg(&self.script_hash).arg(&arguments[2..]);
        let (reply,): (Value,) = pipeline.query(&mut self.connection).unwrap();
        script::decode(operations, &reply, "server").unwrap().outcomes
    }

    pub fn take_pushes(&mut self) -> Vec<(Arc<str>, Push)> {
        let mut pipeline = redis::pipe();
        pipeline.lrange("~pushes", 0, -1).del("~pushes").ignore();
        let (messages,): (Vec<String>,) = pipeline.query(&mut self.connection).unwrap();
        let parse = |message: &String| {
            let (channel, text) = message.split_once(' ').unwrap();
            (channel.into(), Push::parse(text).unwrap())
        };
        messages.iter().map(parse).collect()
    }

    /// Returns the number of commands that the script has run since the last call.
    pub fn take_command_count(&mut self) -> u64 {
        self.query(&["GETSET", "~command_count", "0"])
    }

    /// Asserts that `key` has either a key TTL or a TTL on every field.
    pub fn assert_expires(&mut self, key: &str) {
        let mut pipeline = redis::pipe();
        pipeline.hexists("~ttl", key).hlen(key).zcard(format!("~ttl:{key}"));
        let (has_key_ttl, field_count, field_ttl_count): (bool, u64, u64) =
            pipeline.query(&mut self.connection).unwrap();
        assert_eq!(field_ttl_count, if has_key_ttl { 0 } else { field_count });
    }
}

impl Drop for ScriptServer {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
