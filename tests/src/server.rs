//! One server process.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{LazyLock, Mutex};
use std::{env, fs};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use redis::{FromRedisValue, InfoDict, RedisResult};
use redislock_core::LockClient;
use tempfile::TempDir;

use crate::{WAIT_TIMEOUT, client, clock, wait_until_blocking};

static PROGRAM: LazyLock<String> = LazyLock::new(|| {
    let configured = env::var("REDISLOCK_SERVER").ok().filter(|name| !name.is_empty());
    let installed = |name: &&str| Command::new(name).arg("--version").output().is_ok();
    configured
        .or_else(|| ["redis-server", "valkey-server"].into_iter().find(installed).map(String::from))
        .expect("neither redis-server nor valkey-server is installed; scripts/test installs one")
});

/// A port below the ephemeral range, so that no outgoing connection takes it during a restart.
/// A cluster's bus uses the one 10,000 higher.
pub(crate) fn find_free_port() -> u16 {
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| AtomicU32::new(fastrand::u32(..10_000)));
    let is_free = |port: u16| TcpListener::bind(("127.0.0.1", port)).is_ok();
    loop {
        let port = 10_000 + u16::try_from(NEXT.fetch_add(1, Ordering::Relaxed) % 10_000).unwrap();
        if is_free(port) && is_free(port + 10_000) {
            return port;
        }
    }
}

pub fn signal(child: &Child, signal: Signal) {
    kill(Pid::from_raw(child.id().cast_signed()), signal).expect("the child exists");
}

/// Stopped when dropped. The harness connects to its Unix socket, which bypasses any proxy or TLS.
pub struct Server {
    pub port: u16,
    directory: TempDir,
    program: String,
    is_sentinel: bool,
    process: Mutex<Option<Child>>,
}

impl Server {
    pub fn start() -> Self {
        Self::with("")
    }

    /// `config` is the text of a configuration file, in which `{port}` is replaced by the port.
    pub fn with(config: &str) -> Self {
        Self::start_program(&PROGRAM, config)
    }

    /// Starts `REDISLOCK_FIELD_TTL_SERVER`, which `scripts/test` sets, or else the default program.
    pub fn start_with_field_ttl(config: &str) -> Self {
        let program = env::var("REDISLOCK_FIELD_TTL_SERVER").unwrap_or_else(|_| PROGRAM.clone());
        let server = Self::start_program(&program, config);
        let [command]: [redis::Value; 1] = server.query("COMMAND INFO HPTTL");
        assert_ne!(
            command,
            redis::Value::Nil,
            "REDISLOCK_FIELD_TTL_SERVER names Redis 7.4 or Valkey 9; scripts/test sets it"
        );
        server
    }

    fn start_program(program: &str, config: &str) -> Self {
        for _ in 0..5 {
            let (port, directory) = (find_free_port(), TempDir::new().unwrap());
            let is_sentinel = config.contains("sentinel monitor");
            let server = Self {
                port,
                directory,
                program: program.into(),
                is_sentinel,
                process: Mutex::new(None),
            };
            let storage = if is_sentinel { "" } else { "save \"\"\nrepl-diskless-sync-delay 0" };
            let (socket, config) = (server.socket(), config.replace("{port}", &port.to_string()));
            let text = format!(
                "port {port}\nbind 127.0.0.1\nunixsocket {socket:?}\n{storage}\n{config}\n"
            );
            fs::write(server.file("server.conf"), text).unwrap();
            if config.contains(clock::STEPPABLE_CLOCK) {
                clock::install_library(server.directory.path());
            }
            if server.spawn_process() {
                return server;
            }
            eprintln!("{}", server.log());
        }
        panic!("{program} does not start");
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn client(&self) -> LockClient {
        client(&self.url())
    }

    pub fn socket(&self) -> PathBuf {
        self.file("admin.sock")
    }

    pub fn file(&self, name: impl AsRef<Path>) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.file("log")).unwrap_or_default()
    }

    pub fn try_call<T: FromRedisValue>(&self, arguments: &[&str]) -> RedisResult<T> {
        let address = format!("unix://{}", self.socket().display());
        let mut connection =
            redis::Client::open(address)?.get_connection_with_timeout(WAIT_TIMEOUT)?;
        connection.set_read_timeout(Some(WAIT_TIMEOUT))?;
        redis::cmd(arguments[0]).arg(&arguments[1..]).query(&mut connection)
    }

    /// Runs a command whose arguments contain no spaces.
    pub fn query<T: FromRedisValue>(&self, command: &str) -> T {
        let arguments: Vec<_> = command.split(' ').collect();
        self.try_call(&arguments).unwrap_or_else(|error| panic!("{command}: {error}"))
    }

    pub fn run(&self, command: &str) {
        self.query::<redis::Value>(command);
    }

    /// Returns a field of `INFO`, or an empty string if the server omits it.
    pub fn info(&self, field: &str) -> String {
        let info = self.try_call::<InfoDict>(&["INFO", "everything"]);
        info.ok().and_then(|info| info.get(field)).unwrap_or_default()
    }

    /// Returns the sorted lock keys, without the library's internal keys.
    pub fn list_lock_keys(&self) -> Vec<String> {
        let mut keys: Vec<String> = self.query("KEYS *");
        keys.retain(|key| !key.contains("~redislock~"));
        keys.sort();
        keys
    }

    pub fn is_running(&self) -> bool {
        self.process.lock().unwrap().is_some()
    }

    pub fn kill(&self) {
        if let Some(mut process) = self.process.lock().unwrap().take() {
            let _ = process.kill();
            let _ = process.wait();
        }
    }

    /// Restarts the server on the same port, with its existing data files.
    pub fn restart(&self) {
        self.kill();
        assert!(self.spawn_process(), "the server did not restart:\n{}", self.log());
    }

    pub fn freeze(&self) {
        self.process.lock().unwrap().as_ref().inspect(|process| signal(process, Signal::SIGSTOP));
    }

    pub fn resume(&self) {
        self.process.lock().unwrap().as_ref().inspect(|process| signal(process, Signal::SIGCONT));
    }

    /// Adds `step_ms` to its wall clock, also after a restart.
    pub fn step_clock(&self, step_ms: i64) {
        clock::add_offset(self.directory.path(), step_ms);
    }

    fn spawn_process(&self) -> bool {
        let log = fs::File::options().append(true).create(true).open(self.file("log")).unwrap();
        let mut command = Command::new(&self.program);
        command.arg(self.file("server.conf")).args(self.is_sentinel.then_some("--sentinel"));
        command.current_dir(self.directory.path()).stdin(Stdio::null());
        let library = self.file(clock::LIBRARY_FILE);
        command.envs(library.exists().then_some(("LD_PRELOAD", &library)));
        let mut process =
            command.stderr(log.try_clone().unwrap()).stdout(log).spawn().expect("the server runs");
        let mut exited = false;
        wait_until_blocking("the server replies", || {
            exited = process.try_wait().unwrap().is_some();
            let pong = self.try_call::<String>(&["PING"]);
            exited || pong.err().is_none_or(|error| error.code() == Some("NOAUTH"))
        });
        *self.process.lock().unwrap() = Some(process);
        !exited
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}
