//! Acquires, their retries, pushes and rejections.

use super::*;
use crate::protocol::OnceRecord;

#[test]
fn a_call_without_a_wait_sends_one_acquire_and_no_release() {
    let mut fixture = Fixture::new();
    let waiter = fixture.add_waiter(EXCLUSIVE, 0);
    let acquire = fixture.answer_operation(BUSY);
    let expected =
        Action::Acquire { queue: false, reserve_tokens: false, waiter_count: 1, proposed_token: 0 };
    assert_eq!(acquire.action, expected);
    assert_eq!(fixture.machine.drain_woken_tasks().count(), 1);
    assert!(matches!(fixture.take_error(waiter), AcquireError::Busy));
    fixture.assert_idle();
}

#[test]
fn a_waiter_polls_at_the_servers_interval_and_once_more_at_its_deadline() {
    let mut fixture = Fixture::new();
    let waiter = fixture.add_waiter(EXCLUSIVE, 2500);
    assert_eq!(fixture.answer_repeatedly(3, &BUSY), [0, 1001, 2002]);
    fixture.advance_to(2500);
    assert!(fixture.poll_waiter(waiter).is_pending());
    let last = fixture.answer_operation(BUSY);
    assert!(matches!(last.action, Action::Acquire { queue: false, .. }));
    assert!(matches!(fixture.take_error(waiter), AcquireError::Busy));
    fixture.assert_idle();
}

#[test]
fn an_unanswered_acquire_is_resent_at_doubling_intervals() {
    let mut fixture = Fixture::new();
    fixture.add_waiter(EXCLUSIVE, LONG_WAIT_MS);
    fixture.advance_to(6000);
    assert_eq!(fixture.take_send_times(), [0, 500, 1500, 3500, 5500]);
}

#[test]
fn a_waiter_without_a_reply_times_out_after_the_reply_timeout() {
    let mut fixture = Fixture::new();
    let waiter = fixture.add_waiter(EXCLUSIVE, 100);
    fixture.advance_to(1899);
    assert_eq!(fixture.take_send_times(), [0, 500, 1500]);
    assert!(fixture.poll_waiter(waiter).is_pending());
    fixture.advance_to(1900);
    assert!(matches!(fixture.take_error(waiter), AcquireError::Timeout));
}

#[test]
fn a_waiter_whose_deadline_has_long_passed_still_gets_its_attempt() {
    let mut fixture = Fixture::new();
    fixture.advance_to(5000);
    let waiter = fixture.add_waiter(EXCLUSIVE, 0);
    fixture.advance_to(5001);
    fixture.answer_operation(GRANTED);
    assert_eq!(fixture.take_handle(waiter).token, TOKEN);
}

#[test]
fn transient_failures_back_off_and_the_last_is_reported() {
    let mut fixture = Fixture::new();
    let waiter = fixture.add_waiter(EXCLUSIVE, 20);
    let times = fixture.answer_repeatedly(9, &create_failure(BackendErrorKind::Transient));
    assert_eq!(times, [0, 0, 10, 30, 70, 150, 310, 510, 710]);
    fixture.advance_to(1820);
    assert!(matches!(fixture.take_error(waiter), AcquireError::Failed(_)));
}

#[test]
fn an_unreachable_server_rejects_overdue_waiters_and_a_refusal_rejects_all() {
    let mut fixture = Fixture::new();
    let waiters = [0, LONG_WAIT_MS].map(|deadline_ms| fixture.add_waiter(EXCLUSIVE, deadline_ms));
    fixture.answer_operation(create_failure(BackendErrorKind::Unreachable));
    assert!(matches!(fixture.take_error(waiters[0]), AcquireError::Failed(_)));
    assert!(fixture.poll_waiter(waiters[1]).is_pending());
    fixture.answer_operation(create_failure(BackendErrorKind::Refused));
    assert!(matches!(fixture.take_error(waiters[1]), AcquireError::Failed(_)));
    fixture.assert_idle();
}

#[test]
fn a_failure_is_ignored_while_a_later_attempt_is_in_flight() {
    let mut fixture = Fixture::new();
    let waiter = fixture.add_waiter(EXCLUSIVE, 0);
    fixture.advance_to(500);
    let [first, second] = fixture.take_operations();
    fixture.deliver_outcome(&first, create_failure(BackendErrorKind::Refused));
    let [] = fixture.take_operations();
    fixture.deliver_outcome(&second, GRANTED);
    assert_eq!(fixture.take_handle(waiter).get_deadline(), to_time(3438));
}

#[test]
fn a_slow_grant_is_retried_and_its_error_names_the_limit() {
    for (hold_at_most_ms, expected) in [
        (0, "live_time=600ms"),
        (600, "live_time=600ms"),
        (900, "live_time=600ms"),
        (300, "hold_at_most=300ms"),
    ] {
        let mut fixture = Fixture::new();
        let options = LockOptions { lease_ms: 600, hold_at_most_ms, ..EXCLUSIVE };
        let waiter = fixture.add_waiter(options, 0);
        fixture.advance_to(400);
        fixture.answer_operation(GRANTED);
        assert_eq!(fixture.take_send_times(), [400]);
        fixture.advance_to(1800);
        let AcquireError::Failed(error) = fixture.take_error(waiter) else { panic!("no cause") };
        assert!(error.reason.contains(expected) && error.reason.contains("400ms"), "{error:?}");
    }
}

#[test]
fn a_pushed_grant_counts_only_for_a_recent_latest_attempt() {
    for (lease_ms, time_ms, attempt, is_accepted) in
        [(3000, 600, 1, true), (3000, 601, 1, false), (3000, 0, 0, false), (90_000, 1000, 1, true)]
    {
        let mut fixture = Fixture::new();
        let waiter = fixture.add_waiter(LockOptions { lease_ms, ..EXCLUSIVE }, LONG_WAIT_MS);
        let id = fixture.answer_operation(BUSY).id;
        fixture.advance_to(time_ms);
        fixture.machine.handle_push(fixture.now, Push::Granted { id, attempt, token: TOKEN });
        assert_eq!(fixture.poll_waiter(waiter).is_ready(), is_accepted);
        let acquire_count =
            fixture.machine.drain_operations().filter(Operation::is_acquire).count();
        assert_eq!(acquire_count, usize::from(!is_accepted));
    }
}

#[test]
fn a_reservation_and_a_reconnect_each_repeat_the_acquire() {
    let mut fixture = Fixture::new();
    fixture.add_waiter(EXCLUSIVE, LONG_WAIT_MS);
    let id = fixture.answer_operation(BUSY).id;
    fixture.advance_to(7);
    fixture.machine.handle_push(fixture.now, Push::Reserved { id });
    assert_eq!(fixture.answer_operation(BUSY).sent_at, to_time(7));
    fixture.machine.handle_reconnect(fixture.now);
    fixture.advance_to(100);
    fixture.machine.handle_reconnect(fixture.now);
    fixture.advance_to(500);
    assert_eq!(fixture.take_send_times(), [57]);
}

#[test]
fn a_grant_that_may_predate_a_server_change_is_acquired_again() {
    for is_pushed in [false, true] {
        let mut fixture = Fixture::new();
        let waiter = fixture.add_waiter(EXCLUSIVE, LONG_WAIT_MS);
        let [acquire] = fixture.take_operations();
        fixture.advance_to(7);
        fixture.machine.handle_server_change(fixture.now, |_| true);
        if is_pushed {
            let push = Push::Granted { id: acquire.id, attempt: acquire.attempt, token: 1 };
            fixture.machine.handle_push(fixture.now, push);
        } else {
            fixture.deliver_outcome(
                &acquire,
                Outcome::Granted(Grant { token: 1, reserve_tokens: false }),
            );
        }
        let repeat = fixture.answer_operation(GRANTED);
        assert_eq!(
            (repeat.is_acquire(), repeat.id, repeat.sent_at),
            (true, acquire.id, to_time(7))
        );
        assert_eq!(fixture.take_handle(waiter).token, TOKEN);
    }
}

#[test]
fn a_change_of_another_keys_server_discards_no_grant() {
    let mut fixture = Fixture::new();
    let waiter = fixture.add_waiter(EXCLUSIVE, LONG_WAIT_MS);
    let [acquire] = fixture.take_operations();
    fixture.advance_to(7);
    fixture.machine.handle_server_change(fixture.now, |key| key != &*acquire.key);
    fixture.deliver_outcome(&acquire, GRANTED);
    assert_eq!(fixture.take_handle(waiter).token, TOKEN);
}

#[test]
fn a_discarded_once_grant_is_released_after_a_busy_repeat() {
    let mut fixture = Fixture::new();
    let options = AcquireOptions { deadline: to_time(0), ..create_once_options("") };
    let waiter = fixture.try_add_waiter(&options).unwrap();
    let [acquire] = fixture.take_operations();
    fixture.advance_to(7);
    fixture.machine.handle_server_change(fixture.now, |_| true);
    fixture.deliver_outcome(&acquire, GRANTED);
    fixture.answer_operation(BUSY);
    assert!(matches!(fixture.take_error(waiter), AcquireError::Busy));
    let [release] = fixture.take_operations();
    assert!(release.is_release());
}

#[test]
fn an_eviction_before_the_reply_replaces_the_id() {
    let mut fixture = Fixture::new();
    let waiter = fixture.add_waiter(EXCLUSIVE, LONG_WAIT_MS);
    let [first] = fixture.take_operations();
    fixture.machine.handle_push(fixture.now, Push::Evicted { id: first.id });
    let [release, second] = fixture.take_operations();
    assert!(release.is_release() && release.id == first.id && second.id != first.id);
    fixture.deliver_outcome(&first, GRANTED);
    assert!(fixture.poll_waiter(waiter).is_pending());
}

#[test]
fn split_votes_get_four_attempts_with_growing_delays() {
    let mut fixture = Fixture::new();
    let mut rng = fastrand::Rng::with_seed(1);
    let waiter = fixture.add_waiter(EXCLUSIVE, 0);
    for base_delay_ms in [2, 4, 8] {
        fixture.now = fixture.now + ms(3);
        fixture.answer_operation(Outcome::Outvoted { split: true });
        assert!(fixture.answer_operation(Outcome::Done).is_release());
        let expected = fixture.now + ms(base_delay_ms + 6).mul_f32(rng.f32());
        assert_eq!(fixture.machine.get_next_timeout(), expected);
        fixture.now = expected;
        fixture.machine.handle_timeout(expected);
    }
    fixture.answer_operation(Outcome::Outvoted { split: true });
    assert!(matches!(fixture.take_error(waiter), AcquireError::Busy));
}

#[test]
fn a_majority_for_another_holder_is_busy_at_once() {
    let mut fixture = Fixture::new();
    let waiter = fixture.add_waiter(EXCLUSIVE, 0);
    fixture.answer_operation(Outcome::Outvoted { split: false });
    assert!(matches!(fixture.take_error(waiter), AcquireError::Busy));
}

#[test]
fn a_record_answers_the_earlier_waiters_that_have_its_fingerprint() {
    let mut fixture = Fixture::new();
    let [first, other, second] =
        ["a", "b", "a"].map(|it| fixture.try_add_waiter(&create_once_options(it)).unwrap());
    fixture.advance_to(1);
    let later = fixture.try_add_waiter(&create_once_options("a")).unwrap();
    fixture.answer_operation(Outcome::Recorded(OnceRecord::Unfinished));
    for waiter in [first, second] {
        assert!(matches!(fixture.take_error(waiter), AcquireError::Recorded(_)));
    }
    assert!(fixture.poll_waiter(other).is_pending() && fixture.poll_waiter(later).is_pending());
    let [acquire] = fixture.take_operations();
    assert_eq!(acquire.get_once().unwrap().fingerprint, "b");
}
