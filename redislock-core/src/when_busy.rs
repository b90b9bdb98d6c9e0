//! How a request reports a busy lock.

use crate::error::LockError;

/// How a request reports a busy lock.
pub trait WhenBusy: sealed::Sealed + Send + 'static {
    /// What a success returns for a `T`.
    type Output<T>;

    #[doc(hidden)]
    fn convert_result<T>(result: Result<T, LockError>) -> Result<Self::Output<T>, LockError>;
}

/// A busy lock is [`LockError::Busy`].
#[derive(Debug)]
pub enum OrBusy {}

/// A busy lock is `Ok(None)`.
#[derive(Debug)]
pub enum OrNone {}

mod sealed {
    pub trait Sealed {}
}

impl sealed::Sealed for OrBusy {}
impl sealed::Sealed for OrNone {}

impl WhenBusy for OrBusy {
    type Output<T> = T;

    fn convert_result<T>(result: Result<T, LockError>) -> Result<T, LockError> {
        result
    }
}

impl WhenBusy for OrNone {
    type Output<T> = Option<T>;

    fn convert_result<T>(result: Result<T, LockError>) -> Result<Option<T>, LockError> {
        match result {
            Err(LockError::Busy { .. }) => Ok(None),
            result => result.map(Some),
        }
    }
}

/// A `Busy` from the body is the body's error, and must not read as this lock being busy.
pub(crate) fn flatten_result<B: WhenBusy, T, E: From<LockError>>(
    result: Result<Result<T, E>, LockError>,
) -> Result<B::Output<T>, E> {
    let lock_result = match result {
        Ok(body_result) => Ok(body_result?),
        Err(error) => Err(error),
    };
    Ok(B::convert_result(lock_result)?)
}
