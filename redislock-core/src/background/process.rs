//! State that a child process must not inherit through `fork`, which copies no threads.

use std::sync::OnceLock;

/// The process in which a value was created.
#[derive(Clone)]
pub(crate) struct Process(forkguard::Guard);

impl Process {
    pub fn current() -> Self {
        Self(forkguard::new())
    }

    /// Whether the caller runs in a forked descendant of this process.
    pub fn is_forked(&self) -> bool {
        self.0.clone().detected_fork()
    }
}

/// A `OnceLock` that is empty again after a `fork`. It has no mutex that a child could inherit in
/// the locked state, and never drops an inherited value.
pub(crate) struct ProcessLocal<T>(OnceLock<Box<Entry<T>>>);

struct Entry<T> {
    process: Process,
    value: T,
    descendant: ProcessLocal<T>,
}

impl<T> ProcessLocal<T> {
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    pub fn get(&self) -> Option<&T> {
        let entry = self.0.get()?;
        if entry.process.is_forked() { entry.descendant.get() } else { Some(&entry.value) }
    }

    /// The value of this process, or else that of the nearest ancestor that set one.
    pub fn get_latest(&self) -> Option<&T> {
        let entry = self.0.get()?;
        entry.descendant.get_latest().or(Some(&entry.value))
    }

    /// Returns the value of this process. `create` must be quick and must not fail.
    pub fn get_or_init(&self, create: impl FnOnce() -> T) -> &T {
        match self.0.get() {
            Some(entry) if entry.process.is_forked() => entry.descendant.get_or_init(create),
            _ => {
                let create_entry = || Entry {
                    process: Process::current(),
                    value: create(),
                    descendant: Self::new(),
                };
                &self.0.get_or_init(|| Box::new(create_entry())).value
            }
        }
    }

    /// An error is not stored, so a later call tries again.
    pub fn get_or_try_init<E>(&self, create: impl FnOnce() -> Result<T, E>) -> Result<&T, E> {
        match self.get() {
            Some(value) => Ok(value),
            None => create().map(|value| self.get_or_init(|| value)),
        }
    }
}
