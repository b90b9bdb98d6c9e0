//! Sharing keys with other libraries, and what operators see of labels, waiters and records.

mod inspection;
mod interop;
mod redisson_model;
