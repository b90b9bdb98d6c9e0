//! Steps a server's wall clock, through the preloaded library `clock.c`.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use tempfile::TempDir;

/// A line of a server's configuration that enables [`Server::step_clock`](crate::Server::step_clock).
pub const STEPPABLE_CLOCK: &str = "# steppable clock";
pub(crate) const LIBRARY_FILE: &str = "clock.so";
const OFFSET_FILE: &str = "clock_offset";

static LIBRARY: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let directory = TempDir::new().unwrap();
    fs::write(directory.path().join("clock.c"), include_str!("clock.c")).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-o", LIBRARY_FILE, "clock.c"]).current_dir(&directory);
    assert!(compiler.status().expect("cc is installed").success());
    fs::read(directory.path().join(LIBRARY_FILE)).unwrap()
});

pub(crate) fn install_library(server_directory: &Path) {
    fs::write(server_directory.join(LIBRARY_FILE), &*LIBRARY).unwrap();
    fs::write(server_directory.join(OFFSET_FILE), 0_i64.to_ne_bytes()).unwrap();
}

/// Overwrites the offset without truncating its file, which the server has mapped.
pub(crate) fn add_offset(server_directory: &Path, step_ms: i64) {
    let path = server_directory.join(OFFSET_FILE);
    let bytes = fs::read(&path).expect("the server's configuration has STEPPABLE_CLOCK");
    let offset_us = i64::from_ne_bytes(bytes.try_into().unwrap()) + step_ms * 1000;
    let file = File::options().write(true).open(path).unwrap();
    file.write_all_at(&offset_us.to_ne_bytes(), 0).unwrap();
}
