//! What the attribute adds to a build and to a future, beside `#[tracing::instrument]`.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use redislock_core::{LockError, redis_lock};

use crate::measure::compute_median;

const FUNCTION_COUNT: usize = 200;

/// The attribute of each function and of each argument, for each column.
const ATTRIBUTES: [(&str, &str); 3] = [
    ("", ""),
    ("#[redislock_core::redis_lock(\"n\", blocked)]", "#[lock_param]"),
    ("#[tracing::instrument]", ""),
];

fn generate_program((attribute, marker): (&str, &str)) -> String {
    let generate_function = |index| {
        format!(
            "{attribute} async fn f{index}({marker} id: u64, {marker} name: &str) -> Result<usize, Error> \
             {{ Ok(format!(\"{{id}} {{name}} {index}\").len()) }}\n"
        )
    };
    let functions: String = (0..FUNCTION_COUNT).map(generate_function).collect();
    let calls: String =
        (0..FUNCTION_COUNT).map(|index| format!("poll(f{index}(1, \"a\"));")).collect();
    format!(
        "use tracing as _; type Error = redislock_core::LockError;\n{functions}fn main() {{ {calls} }}
         fn poll(call: impl Future) {{
             let _ = std::pin::pin!(call).poll(&mut std::task::Context::from_waker(std::task::Waker::noop()));
         }}"
    )
}

fn measure_build_seconds(project: &Path, arguments: &[&str], attributes: (&str, &str)) -> f64 {
    fs::write(project.join("src/main.rs"), generate_program(attributes)).unwrap();
    let (mut cargo, started_at) = (Command::new(env!("CARGO")), Instant::now());
    cargo.args(arguments).arg("--quiet").current_dir(project).env("CARGO_INCREMENTAL", "0");
    assert!(cargo.status().unwrap().success());
    started_at.elapsed().as_secs_f64()
}

pub fn print_table() {
    let manifest_directory = env!("CARGO_MANIFEST_DIR");
    let project = Path::new(manifest_directory).join("target/build-cost");
    fs::create_dir_all(project.join("src")).unwrap();
    let manifest = format!(
        "[package]\nname = \"sample\"\nedition = \"2024\"\n[workspace]\n[dependencies]\n\
         redislock-core.path = \"{manifest_directory}/../redislock-core\"\ntracing = \"0.1\""
    );
    fs::write(project.join("Cargo.toml"), manifest).unwrap();
    println!("| | no attribute | `#[redis_lock]` | `#[tracing::instrument]` |\n|---|--:|--:|--:|");
    for arguments in [&["check"][..], &["build"], &["build", "--release"]] {
        // Builds the dependencies.
        measure_build_seconds(&project, arguments, ATTRIBUTES[0]);
        let [bare, locked, instrumented] = ATTRIBUTES.map(|attributes| {
            compute_median((0..3).map(|_| measure_build_seconds(&project, arguments, attributes)))
        });
        println!(
            "| `cargo {}` of {FUNCTION_COUNT} functions, s | {bare:.2} | {locked:.2} | {instrumented:.2} |",
            arguments.join(" ")
        );
    }
    print_future_sizes::<16>();
    print_future_sizes::<16384>();
}

fn print_future_sizes<const STATE: usize>() {
    async fn bare<const STATE: usize>(id: u8) -> Result<u8, LockError> {
        let state = [id; STATE];
        tokio::task::yield_now().await;
        Ok(std::hint::black_box(&state)[0])
    }
    #[redis_lock]
    async fn locked<const STATE: usize>(#[lock_param] id: u8) -> Result<u8, LockError> {
        bare::<STATE>(id).await
    }
    #[tracing::instrument]
    async fn instrumented<const STATE: usize>(id: u8) -> Result<u8, LockError> {
        bare::<STATE>(id).await
    }
    println!(
        "| a future with {STATE} bytes of locals, bytes | {} | {} | {} |",
        size_of_val(&bare::<STATE>(0)),
        size_of_val(&locked::<STATE>(0)),
        size_of_val(&instrumented::<STATE>(0)),
    );
}
