//! The stored format: values of earlier versions and other libraries, and long queues.

mod forced_unlock;
mod limits;
mod rl1;
mod tokens;
