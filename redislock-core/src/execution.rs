//! One async call from its acquire to its release.
//!
//! Every locked function instantiates [`RunBody`] for its own body, so that type only delegates.
//! The phases are in [`Execution`], which is not generic and takes one allocation.

use std::future::poll_fn;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;

use crate::acquire::{NoGuard, Target, acquire_guard};
use crate::driver::Origin;
use crate::error::LockError;
use crate::guard::LockGuard;
use crate::once::OnceOutput;
use crate::options::CallOptions;
use crate::run::AsyncScope;

/// The lock of an async call. Dropping it leaves the queue, or releases the lock in the background.
pub struct Execution(Pin<Box<dyn Lifecycle>>);

impl Execution {
    pub(crate) fn new(target: Target, options: CallOptions) -> Self {
        Self::from_acquire(acquire_guard(target, options, Origin::Task))
    }

    pub(crate) fn from_acquire(
        acquire: impl Future<Output = Result<LockGuard, NoGuard>> + Send + 'static,
    ) -> Self {
        let create_release = |mut scope: AsyncScope| async move { scope.release_lock().await };
        Self(Box::pin(Phases { phase: Phase::Acquiring { acquire }, create_release }))
    }

    /// Acquires the lock ahead of [`run`](Self::run), or finds the stored value of a `once` call.
    pub async fn start_once(mut self) -> Result<Self, NoGuard> {
        poll_fn(|cx| self.0.as_mut().poll_start(cx)).await?;
        Ok(self)
    }

    /// Acquires the lock ahead of [`run`](Self::run), for a call without `once`.
    pub async fn start(self) -> Result<Self, LockError> {
        self.start_once().await.map_err(NoGuard::into_error)
    }

    /// Runs `body` under the lock, and cancels it if the lock is lost.
    pub fn run<F, S>(self, body: F, slot: S) -> RunBody<F, S> {
        self.run_boxed(Box::pin(body), slot)
    }

    pub(crate) fn run_boxed<F, S>(self, body: Pin<Box<F>>, slot: S) -> RunBody<F, S> {
        RunBody { body_type: PhantomData, body: Some(body), slot, execution: self }
    }

    /// [`run`](Self::run) for the public API. A panic drops the async block's state while it unwinds,
    /// so the lock is released even if the caller keeps the future.
    #[expect(clippy::redundant_async_block, reason = "the block drops its state on a panic")]
    pub(crate) fn run_owned<F: Future>(
        self,
        body: F,
    ) -> impl Future<Output = Result<F::Output, LockError>> {
        let running = self.run(body, None);
        async move { running.await }
    }

    /// Polls `body` once the lock is acquired.
    fn poll_body(
        &mut self,
        cx: &mut Context<'_>,
        body: &mut dyn FnMut(&mut Context<'_>) -> Poll<()>,
    ) -> Poll<Result<(), LockError>> {
        ready!(self.0.as_mut().poll_start(cx)).map_err(NoGuard::into_error)?;
        self.0.as_mut().get_scope().poll_body(cx, body)
    }

    /// The part of [`RunBody::poll`] that bodies with the same output type share.
    #[inline(never)]
    fn poll_call<T>(
        &mut self,
        cx: &mut Context<'_>,
        body: &mut dyn BodyCell<T>,
        slot: &mut impl OutputSlot<T>,
    ) -> Poll<Result<T, LockError>> {
        if let Some(mut future) = body.get_future() {
            let mut output = None;
            let mut poll_future =
                |cx: &mut Context<'_>| future.as_mut().poll(cx).map(|value| output = Some(value));
            let result = ready!(self.poll_body(cx, &mut poll_future));
            body.drop_future();
            if let Err(error) = result {
                self.0.as_mut().release_in_background();
                return Poll::Ready(Err(error));
            }
            let output = output.expect("a body that is not cancelled has an output");
            if let Some(output) = slot.put_output(output, self.0.as_mut().get_scope()) {
                self.0.as_mut().release_in_background();
                return Poll::Ready(Ok(output));
            }
        }
        ready!(self.0.as_mut().poll_release(cx));
        Poll::Ready(Ok(slot.take_output().expect("the future is not polled after completion")))
    }
}

/// The future of [`Execution::run`]. Its fields drop in this order, so the body's locals are dropped
/// before the release.
#[must_use = "the lock is not acquired until this is awaited"]
pub struct RunBody<F, S> {
    /// The `Send` check finds `F` here in fewer steps than behind `body`, so more locked functions
    /// can nest within the compiler's recursion limit.
    body_type: PhantomData<F>,
    body: Option<Pin<Box<F>>>,
    slot: S,
    execution: Execution,
}

impl<F, S> Unpin for RunBody<F, S> {}

impl<F: Future, S: OutputSlot<F::Output>> Future for RunBody<F, S> {
    type Output = Result<F::Output, LockError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { body, slot, execution, .. } = self.get_mut();
        execution.poll_call(cx, body, slot)
    }
}

/// A body with its type erased. Storing it so would erase whether it is `Send`.
trait BodyCell<T> {
    fn get_future(&mut self) -> Option<Pin<&mut dyn Future<Output = T>>>;
    fn drop_future(&mut self);
}

impl<F: Future> BodyCell<F::Output> for Option<Pin<Box<F>>> {
    fn get_future(&mut self) -> Option<Pin<&mut dyn Future<Output = F::Output>>> {
        let Some(future) = self else { return None };
        Some(future.as_mut())
    }

    fn drop_future(&mut self) {
        *self = None;
    }
}

/// Keeps a body's output while the release is confirmed.
pub trait OutputSlot<T> {
    /// Returns `output` if it cannot be kept.
    fn put_output(&mut self, output: T, scope: &AsyncScope) -> Option<T>;
    fn take_output(&mut self) -> Option<T>;
}

impl<T> OutputSlot<T> for Option<T> {
    fn put_output(&mut self, output: T, _: &AsyncScope) -> Option<T> {
        self.replace(output)
    }

    fn take_output(&mut self) -> Option<T> {
        self.take()
    }
}

/// For an output that is not `Send`, such as one with a `Box<dyn Error>`. Keeping it across the
/// release would cost the caller's future its `Send`, so the release goes to the background.
impl<T> OutputSlot<T> for () {
    fn put_output(&mut self, output: T, _: &AsyncScope) -> Option<T> {
        Some(output)
    }

    fn take_output(&mut self) -> Option<T> {
        None
    }
}

/// A slot that also records the output of a `once` call, for the release to store.
pub struct RecordingSlot<T, S> {
    record: fn(&AsyncScope, &T),
    slot: S,
}

impl<T, S> RecordingSlot<T, S> {
    /// Takes the body, so that an output which cannot be stored is reported only here.
    pub fn new(_body: &impl Future<Output = T>, slot: S) -> Self
    where
        T: OnceOutput,
    {
        Self { record: AsyncScope::record_result, slot }
    }
}

impl<T, S: OutputSlot<T>> OutputSlot<T> for RecordingSlot<T, S> {
    fn put_output(&mut self, output: T, scope: &AsyncScope) -> Option<T> {
        (self.record)(scope, &output);
        self.slot.put_output(output, scope)
    }

    fn take_output(&mut self) -> Option<T> {
        self.slot.take_output()
    }
}

/// [`Phases`] with the types of its futures erased.
trait Lifecycle: Send {
    /// Acquires the lock and starts the scope, unless that is done.
    fn poll_start(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), NoGuard>>;
    /// Must be called only between a successful start and the release.
    fn get_scope(self: Pin<&mut Self>) -> &mut AsyncScope;
    fn poll_release(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()>;
    fn release_in_background(self: Pin<&mut Self>);
}

pin_project! {
    struct Phases<A, R> {
        #[pin]
        phase: Phase<A, R>,
        create_release: fn(AsyncScope) -> R,
    }
}

pin_project! {
    #[project = PhaseProjection]
    #[project_replace = OwnedPhase]
    enum Phase<A, R> {
        Acquiring { #[pin] acquire: A },
        Running { scope: AsyncScope },
        Releasing { #[pin] release: R },
        Done,
    }
}

impl<A, R> Lifecycle for Phases<A, R>
where
    A: Future<Output = Result<LockGuard, NoGuard>> + Send,
    R: Future<Output = ()> + Send,
{
    fn poll_start(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), NoGuard>> {
        let mut phase = self.project().phase;
        if let PhaseProjection::Acquiring { acquire } = phase.as_mut().project() {
            let scope = AsyncScope::start(ready!(acquire.poll(cx))?)?;
            phase.set(Phase::Running { scope });
        }
        Poll::Ready(Ok(()))
    }

    fn get_scope(self: Pin<&mut Self>) -> &mut AsyncScope {
        match self.project().phase.project() {
            PhaseProjection::Running { scope } => scope,
            _ => unreachable!("the scope is used only while the body runs"),
        }
    }

    fn poll_release(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.project();
        let mut phase = this.phase;
        if matches!(*phase, Phase::Running { .. })
            && let OwnedPhase::Running { scope } = phase.as_mut().project_replace(Phase::Done)
        {
            phase.set(Phase::Releasing { release: (this.create_release)(scope) });
        }
        match phase.project() {
            PhaseProjection::Releasing { release } => release.poll(cx),
            _ => Poll::Ready(()),
        }
    }

    fn release_in_background(self: Pin<&mut Self>) {
        if let OwnedPhase::Running { mut scope } = self.project().phase.project_replace(Phase::Done)
        {
            scope.release_in_background();
        }
    }
}

impl LockGuard {
    /// Runs `body` under this lock and then releases it, like [`LockRequest::run`]: the body can
    /// use [`current`](crate::current) and nest calls, and is cancelled if the lock is lost.
    ///
    /// # Errors
    /// [`LockError::Unavailable`] if the lock was lost before the body started, and
    /// [`LockError::Lost`] if the body was cancelled.
    ///
    /// # Cancel safety
    /// Dropping the future drops the body, and then releases the lock in the background.
    ///
    /// [`LockRequest::run`]: crate::LockRequest::run
    pub fn run<F: IntoFuture>(self, body: F) -> impl Future<Output = Result<F::Output, LockError>> {
        Execution::from_acquire(std::future::ready(Ok(self))).run_owned(body.into_future())
    }
}
