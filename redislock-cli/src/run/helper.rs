//! Re-executes this program as a helper process. `argv[0]` selects the helper.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

// Neither name contains "redislock", so killing that by name leaves the supervisor running.
pub const SUPERVISOR_NAME: &str = "lock-supervisor";
pub const LAUNCHER_NAME: &str = "lock-launcher";

/// Returns a command that starts the helper `name` in a new process group.
pub fn create_command(name: &str) -> io::Result<Command> {
    let mut command = Command::new(cfg_select! {
        // Valid even after an upgrade has replaced the executable.
        target_os = "linux" => "/proc/self/exe",
        _ => std::env::current_exe()?,
    });
    command.arg0(name).process_group(0);
    Ok(command)
}
