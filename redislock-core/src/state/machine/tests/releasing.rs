//! Releases, their acknowledgements and their repetition.

use super::*;

#[test]
fn an_awaited_release_completes_with_its_reply() {
    for (outcome, expected, loss_count) in
        [(Outcome::Done, AckStatus::Done, 0), (Outcome::Absent, AckStatus::Lost, 1)]
    {
        let mut fixture = Fixture::new();
        let handle = fixture.acquire_lock(EXCLUSIVE);
        handle.mark_used();
        let ack = fixture.release_awaited(&handle);
        assert_eq!(fixture.machine.count_unflushed_releases(), 1);
        assert_eq!(fixture.answer_operation(outcome).action, Action::Release { used: true });
        assert_eq!(fixture.machine.poll_ack(ack), Some(expected));
        assert_eq!(fixture.take_loss_causes().len(), loss_count);
        fixture.assert_idle();
    }
}

#[test]
fn a_retried_release_that_finds_nothing_shows_a_loss_only_if_the_first_did_not_run() {
    for (failure, expected) in [
        (create_failure_in_doubt(), AckStatus::Done),
        (create_failure(BackendErrorKind::Transient), AckStatus::Lost),
    ] {
        let mut fixture = Fixture::new();
        let handle = fixture.acquire_lock(EXCLUSIVE);
        let ack = fixture.release_awaited(&handle);
        fixture.answer_operation(failure);
        fixture.answer_operation(Outcome::Absent);
        assert_eq!(fixture.machine.poll_ack(ack), Some(expected));
        assert_eq!(fixture.take_loss_causes().len(), usize::from(expected == AckStatus::Lost));
        fixture.assert_idle();
    }
}

#[test]
fn a_lease_that_expires_while_its_release_is_refused_shows_no_loss() {
    let mut fixture = Fixture::new();
    let handle = fixture.acquire_lock(LockOptions { lease_ms: 100, ..EXCLUSIVE });
    let ack = fixture.release_awaited(&handle);
    let [release] = fixture.take_operations();
    fixture.advance_to(200);
    fixture.deliver_outcome(&release, create_failure(BackendErrorKind::Transient));
    fixture.answer_operation(Outcome::Absent);
    assert_eq!(fixture.machine.poll_ack(ack), Some(AckStatus::Done));
    assert_eq!(fixture.take_loss_causes(), [""; 0]);
}

#[test]
fn an_unanswered_release_passes_its_ack_flush_and_retry_deadlines() {
    let mut fixture = Fixture::new();
    let handle = fixture.acquire_lock(EXCLUSIVE);
    let ack = fixture.release_awaited(&handle);
    fixture.advance_to(1799);
    assert_eq!(fixture.machine.poll_ack(ack), None);
    fixture.advance_to(1800);
    assert_eq!(fixture.machine.poll_ack(ack), Some(AckStatus::Unknown));
    for (time_ms, expected) in [(4199, (1, 1)), (4200, (0, 1)), (7199, (0, 1)), (7200, (0, 0))] {
        fixture.advance_to(time_ms);
        let machine = &fixture.machine;
        assert_eq!((machine.count_unflushed_releases(), machine.count_acquisitions()), expected);
    }
    assert_eq!(fixture.take_send_times(), [0, 500, 1500, 3500, 5500]);
}

#[test]
fn only_a_transient_failure_keeps_the_caller_waiting() {
    use BackendErrorKind::{Refused, Transient, Unreachable};
    for (kind, is_pending) in [(Transient, true), (Unreachable, false), (Refused, false)] {
        let mut fixture = Fixture::new();
        let handle = fixture.acquire_lock(EXCLUSIVE);
        let ack = fixture.release_awaited(&handle);
        assert_eq!(fixture.answer_repeatedly(3, &create_failure(kind)), [0, 0, 10]);
        assert_eq!(fixture.machine.poll_ack(ack), (!is_pending).then_some(AckStatus::Unknown));
        assert_eq!(fixture.machine.count_unflushed_releases(), usize::from(is_pending));
    }
}

#[test]
fn a_release_is_repeated_until_an_acquire_in_doubt_has_expired() {
    let mut fixture = Fixture::new();
    let waiter = fixture.add_waiter(EXCLUSIVE, 0);
    let [acquire] = fixture.take_operations();
    fixture.machine.cancel_waiter(fixture.now, waiter);
    fixture.deliver_outcome(&acquire, create_failure_in_doubt());
    let times = fixture.answer_repeatedly(10, &Outcome::Absent);
    assert_eq!(times, [0, 250, 500, 750, 1000, 1250, 1500, 1750, 2000, 2200]);
    fixture.assert_idle();
}

#[test]
fn a_grant_that_follows_the_release_is_released_again() {
    let mut fixture = Fixture::new();
    let waiter = fixture.add_waiter(EXCLUSIVE, 0);
    let [acquire] = fixture.take_operations();
    fixture.machine.cancel_waiter(fixture.now, waiter);
    fixture.answer_operation(Outcome::Absent);
    fixture.deliver_outcome(&acquire, GRANTED);
    assert_eq!(fixture.answer_operation(Outcome::Done).action, Action::Release { used: false });
    fixture.assert_idle();
}

#[test]
fn a_stale_busy_reply_does_not_cancel_the_release_of_a_later_attempt() {
    let mut fixture = Fixture::new();
    let overdue = fixture.add_waiter(EXCLUSIVE, 0);
    let [first] = fixture.take_operations();
    // The process was paused, so the first acquire has expired when the second is sent.
    fixture.now = to_time(2500);
    let waiter = fixture.add_waiter(EXCLUSIVE, LONG_WAIT_MS);
    fixture.answer_operation(BUSY);
    assert!(matches!(fixture.take_error(overdue), AcquireError::Busy));
    fixture.machine.cancel_waiter(fixture.now, waiter);
    fixture.deliver_outcome(&first, BUSY);
    fixture.machine.drain_operations();
    assert_eq!(fixture.answer_repeatedly(1, &Outcome::Done), [3500]);
    fixture.assert_idle();
}

#[test]
fn the_next_acquire_is_preceded_by_the_keys_unawaited_release() {
    let mut fixture = Fixture::new();
    let handle = fixture.acquire_lock(EXCLUSIVE);
    let ack = fixture.release_awaited(&handle);
    fixture.machine.cancel_ack(ack);
    let [first] = fixture.take_operations();
    fixture.add_waiter(EXCLUSIVE, 0);
    let [repeated, acquire] = fixture.take_operations();
    assert!(repeated.is_release() && repeated.id == first.id && acquire.is_acquire());
}

#[test]
fn a_confirmed_release_is_repeated_under_its_old_id() {
    let mut fixture = Fixture::new();
    let handle = fixture.acquire_lock(EXCLUSIVE);
    handle.mark_used();
    fixture.release_unawaited(&handle);
    let release = fixture.answer_operation(Outcome::Done);
    fixture.machine.repeat_release(fixture.now, &release);
    fixture.machine.repeat_release(fixture.now, &release);
    let [first, second] = fixture.take_operations();
    assert_eq!((first.id, first.action), (release.id, release.action));
    assert_eq!((first.attempt, second.attempt), (release.attempt + 1, release.attempt + 2));
    fixture.deliver_outcome(&first, Outcome::Done);
    assert_eq!(fixture.machine.count_entries(), 2);
    fixture.deliver_outcome(&second, Outcome::Absent);
    fixture.assert_idle();
}

#[test]
fn a_once_result_goes_with_the_release_and_is_retried_for_its_period() {
    let mut fixture = Fixture::new();
    let waiter = fixture.try_add_waiter(&create_once_options("a")).unwrap();
    fixture.answer_operation(GRANTED);
    let handle = fixture.take_handle(waiter);
    handle.set_once_result(OnceResult::Value("7".into()));
    fixture.release_unawaited(&handle);
    let [release] = fixture.take_operations();
    assert_eq!(release.get_once().unwrap().result, OnceResult::Value("7".into()));
    fixture.advance_to(64_199);
    assert_eq!(fixture.machine.count_acquisitions(), 1);
    fixture.advance_to(64_200);
    assert_eq!(fixture.machine.count_acquisitions(), 0);
}
