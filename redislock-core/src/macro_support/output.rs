//! Compile-time checks on the type that a locked body returns. They select an impl by
//! dereferencing, as [`probe`](super::probe) does.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::marker::PhantomData;
use std::ops::Deref;

use tokio::sync::oneshot;
use tokio::task::JoinHandle;

/// Holds if a future is found in `Self` at `Path`, which the compiler infers.
pub trait ContainsFuture<Path> {
    type Future;
}

/// The path of the value itself.
pub struct Root;
/// A path into type parameter `INDEX` of a container.
pub struct Inside<const INDEX: u8, Path>(Path);

impl<T: IntoFuture> ContainsFuture<Root> for T {
    type Future = T;
}

macro_rules! impl_contains_future {
    ($([$($generics:tt)*] $container:ty, $index:literal;)*) => {$(
        impl<Path, T: ContainsFuture<Path>, $($generics)*> ContainsFuture<Inside<$index, Path>>
            for $container
        {
            type Future = T::Future;
        }
    )*};
}

impl_contains_future! {
    [E] Result<T, E>, 0;
    [] Option<T>, 0;
    [] Vec<T>, 0;
    [] VecDeque<T>, 0;
    [] Box<[T]>, 0;
    [const N: usize] [T; N], 0;
    [K, S] HashMap<K, T, S>, 1;
    [K] BTreeMap<K, T>, 1;
    [B] (T, B), 0;
    [A] (A, T), 1;
    [B, C] (T, B, C), 0;
    [A, C] (A, T, C), 1;
    [A, B] (A, B, T), 2;
}

/// Holds for a future that only waits for a result, so that polling it runs none of the body's work.
#[diagnostic::on_unimplemented(
    message = "this function returns the future `{Self}`, which would run after the lock is released",
    label = "the lock is released when the function returns",
    note = "await the future inside an `async fn`, or make the whole body one `async move` block",
    note = "if it is meant to run without the lock, return it in a struct"
)]
pub trait NotDeferredWork {}

pub struct NoFuture;

#[diagnostic::do_not_recommend]
impl NotDeferredWork for NoFuture {}
#[diagnostic::do_not_recommend]
impl<T> NotDeferredWork for JoinHandle<T> {}
#[diagnostic::do_not_recommend]
impl<T> NotDeferredWork for oneshot::Receiver<T> {}

/// Represents the body's output type `T`, and the `Path` of a future in it.
pub struct OutputProbe<T, Path>(Fallback<T, Path>);
pub struct Fallback<T, Path>(PhantomData<fn() -> (T, Path)>);

impl<T, Path> Deref for OutputProbe<T, Path> {
    type Target = Fallback<T, Path>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T, Path> OutputProbe<T, Path> {
    #[expect(clippy::new_without_default, reason = "only generated code calls it")]
    pub fn new() -> Self {
        Self(Fallback(PhantomData))
    }

    pub fn for_future(_: &impl Future<Output = T>) -> Self {
        Self::new()
    }

    /// Generated code returns this value's content, which infers `T` as the return type.
    pub fn get_none(&self) -> Option<T> {
        None
    }
}

impl<Path, T: ContainsFuture<Path>> OutputProbe<T, Path> {
    pub fn find_future(&self) -> PhantomData<T::Future> {
        PhantomData
    }
}

impl<T> Fallback<T, ()> {
    pub fn find_future(&self) -> PhantomData<NoFuture> {
        PhantomData
    }
}

/// Fails to compile if `find_future` found work that would run without the lock.
pub fn reject_future<F: NotDeferredWork>(_: PhantomData<F>) {}

impl<T: Send, Path> OutputProbe<T, Path> {
    /// Returns where the output is kept while the release is confirmed.
    pub fn create_output_slot(&self) -> Option<T> {
        None
    }
}

impl<T, Path> Fallback<T, Path> {
    pub fn create_output_slot(&self) {}
}
