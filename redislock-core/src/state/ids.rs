//! The keys of the state machine's tables. A key is never reused for another entry.

slotmap::new_key_type! {
    pub(crate) struct WaiterId;
    pub(crate) struct QueueId;
    pub(crate) struct AcquisitionId;
    pub(crate) struct AckId;
    /// Identifies a caller's waker. The driver allocates it, and the state machine returns it when
    /// that caller can make progress.
    pub(crate) struct TaskId;
}
