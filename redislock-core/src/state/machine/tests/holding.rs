//! Offers, local handoffs, renewals, raised tokens and loss.

use super::*;

#[test]
fn a_renewal_extends_the_deadline_from_its_send_time() {
    let mut fixture = Fixture::new();
    let handle = fixture.acquire_lock(EXCLUSIVE);
    assert_eq!(handle.get_deadline(), to_time(2938));
    fixture.advance_to(1200);
    assert_eq!(fixture.answer_operation(Outcome::Done).sent_at, to_time(1000));
    assert_eq!(handle.get_deadline(), to_time(3938));
    assert_eq!(fixture.answer_repeatedly(2, &Outcome::Done), [2000, 3000]);
}

#[test]
fn unanswered_renewals_are_resent_until_the_lease_expires() {
    let mut fixture = Fixture::new();
    let handle = fixture.acquire_lock(EXCLUSIVE);
    fixture.advance_to(2937);
    assert!(handle.is_held(fixture.now) && fixture.take_loss_causes().is_empty());
    fixture.advance_to(2938);
    assert_eq!(fixture.take_loss_causes(), ["the lease expired"]);
    fixture.advance_to(9000);
    assert_eq!(fixture.take_send_times(), [1000, 1500, 2000, 2500]);
    assert!(matches!(fixture.release_unawaited(&handle), ReleaseStatus::Lost));
    assert!(fixture.answer_operation(Outcome::Absent).is_release());
    fixture.assert_idle();
}

#[test]
fn a_renewal_timeout_is_limited_by_the_lease_and_by_its_remainder() {
    for (lease_ms, end_ms, expected) in
        [(600, 350, [200, 300]), (9000, 4500, [3000, 4454]), (90_000, 12_000, [10_000, 12_000])]
    {
        let mut fixture = Fixture::new();
        fixture.acquire_lock(LockOptions { lease_ms, ..EXCLUSIVE });
        fixture.advance_to(end_ms);
        assert_eq!(fixture.take_send_times(), expected);
    }
}

#[test]
fn failed_renewals_back_off_by_at_most_a_twelfth_of_the_lease() {
    let mut fixture = Fixture::new();
    fixture.acquire_lock(LockOptions { lease_ms: 600, ..EXCLUSIVE });
    let times = fixture.answer_repeatedly(7, &create_failure_in_doubt());
    assert_eq!(times, [200, 200, 210, 230, 270, 320, 370]);
    assert_eq!(fixture.machine.drain_notices().count(), 7);
}

#[test]
fn a_late_renewal_does_not_revive_an_expired_handle() {
    let mut fixture = Fixture::new();
    let handle = fixture.acquire_lock(EXCLUSIVE);
    fixture.advance_to(1000);
    fixture.now = to_time(2938);
    fixture.answer_operation(Outcome::Done);
    assert!(!handle.is_held(fixture.now));
    assert_eq!(fixture.take_loss_causes(), ["the lease expired"]);
}

#[test]
fn an_expired_lease_is_not_renewed_when_an_event_precedes_its_timer() {
    let mut fixture = Fixture::new();
    fixture.acquire_lock(EXCLUSIVE);
    fixture.now = to_time(5000);
    fixture.add_waiter(EXCLUSIVE, LONG_WAIT_MS);
    let [operation] = fixture.take_operations();
    assert!(operation.is_acquire(), "a backend could restore the lock from {operation:?}");
    assert_eq!(fixture.take_loss_causes(), ["the lease expired"]);
}

#[test]
fn an_absent_lock_and_an_eviction_end_the_handle() {
    let mut fixture = Fixture::new();
    let handle = fixture.acquire_lock(EXCLUSIVE);
    fixture.answer_repeatedly(1, &Outcome::Absent);
    let other = fixture.acquire_lock(EXCLUSIVE);
    fixture.machine.handle_push(fixture.now, Push::Evicted { id: other.get_redis_id() });
    assert_eq!(fixture.take_loss_causes(), ["Redis no longer has the lock", "forced unlock"]);
    assert!(!handle.is_held(fixture.now) && !other.is_held(fixture.now));
    let [] = fixture.take_operations();
}

#[test]
fn a_reconnect_renews_a_lock_without_a_watchdog_but_does_not_extend_it() {
    let mut fixture = Fixture::new();
    let handle = fixture.acquire_lock(LockOptions { watchdog: false, ..EXCLUSIVE });
    fixture.advance_to(1500);
    fixture.machine.handle_reconnect(fixture.now);
    assert_eq!(fixture.answer_repeatedly(1, &Outcome::Done), [1500]);
    assert_eq!(handle.get_deadline(), to_time(2938));
}

#[test]
fn a_reply_from_before_a_reconnect_does_not_postpone_the_recheck() {
    let mut fixture = Fixture::new();
    fixture.acquire_lock(EXCLUSIVE);
    fixture.advance_to(1000);
    fixture.machine.handle_reconnect(fixture.now);
    fixture.answer_operation(Outcome::Done);
    assert_eq!(fixture.answer_repeatedly(2, &Outcome::Done), [1050, 2050]);
}

#[test]
fn a_reply_from_before_a_reconnect_does_not_end_the_retries_of_the_recheck() {
    let mut fixture = Fixture::new();
    fixture.acquire_lock(EXCLUSIVE);
    fixture.advance_to(1000);
    let [old_renewal] = fixture.take_operations();
    fixture.machine.handle_reconnect(fixture.now);
    assert_eq!(fixture.answer_repeatedly(2, &create_failure_in_doubt()), [1050, 1050]);
    fixture.deliver_outcome(&old_renewal, Outcome::Done);
    assert_eq!(fixture.answer_repeatedly(1, &Outcome::Done), [1060]);
}

#[test]
fn a_grant_is_handed_to_64_local_waiters_without_a_round_trip() {
    let mut fixture = Fixture::new();
    let waiters = [(); 66].map(|()| fixture.add_waiter(EXCLUSIVE, LONG_WAIT_MS));
    fixture.answer_operation(GRANTED);
    for (waiter, token) in waiters.into_iter().zip(TOKEN..=TOKEN + 64) {
        let [] = fixture.take_operations();
        let handle = fixture.take_handle(waiter);
        assert_eq!(handle.token, token);
        fixture.release_unawaited(&handle);
    }
    let [release, acquire] = fixture.take_operations();
    assert!(release.is_release() && acquire.is_acquire());
}

#[test]
fn a_local_handoff_needs_a_recent_open_ended_grant_and_an_unraised_token() {
    let limited = LockOptions { hold_at_least_ms: 5, ..EXCLUSIVE };
    for (options, has_interop, is_raised, time_ms, is_handed_off) in [
        (EXCLUSIVE, false, false, 9, true),
        (EXCLUSIVE, false, false, 10, false),
        (EXCLUSIVE, false, true, 0, false),
        (EXCLUSIVE, true, false, 0, false),
        (limited, false, false, 0, false),
    ] {
        let mut fixture = Fixture::new();
        fixture.machine.has_interop = has_interop;
        let handle = fixture.acquire_lock(options);
        let waiter = fixture.add_waiter(options, LONG_WAIT_MS);
        if is_raised {
            handle.mark_token_raised();
        }
        fixture.advance_to(time_ms);
        fixture.release_unawaited(&handle);
        assert_eq!(fixture.poll_waiter(waiter).is_ready(), is_handed_off);
    }
}

#[test]
fn an_offer_expires_sooner_if_others_wait_and_later_after_each_miss() {
    let mut fixture = Fixture::new();
    let options = LockOptions { lease_ms: 90_000, ..EXCLUSIVE };
    let [slow, other] = [(); 2].map(|()| fixture.add_waiter(options, LONG_WAIT_MS));
    fixture.answer_operation(GRANTED);
    fixture.advance_to(100);
    let [release, acquire] = fixture.take_operations();
    assert_eq!(release.sent_at, to_time(100));
    fixture.deliver_outcome(&release, Outcome::Done);
    assert!(fixture.poll_waiter(slow).is_pending());
    fixture.machine.cancel_waiter(fixture.now, other);
    fixture.deliver_outcome(&acquire, GRANTED);
    fixture.advance_to(2100);
    assert_eq!(fixture.take_send_times(), [2100]);
}

#[test]
fn an_offer_is_revoked_when_a_third_of_the_lease_remains() {
    for (time_ms, is_accepted) in [(390, true), (391, false)] {
        let mut fixture = Fixture::new();
        let options = LockOptions { lease_ms: 600, watchdog: false, ..EXCLUSIVE };
        let waiter = fixture.add_waiter(options, 0);
        fixture.answer_operation(GRANTED);
        fixture.advance_to(time_ms);
        assert_eq!(fixture.poll_waiter(waiter).is_ready(), is_accepted);
        assert_eq!(fixture.take_send_times().len(), if is_accepted { 0 } else { 2 });
    }
}

#[test]
fn a_raised_token_is_confirmed_only_by_the_renewal_that_carries_it() {
    let mut fixture = Fixture::new();
    let handle = fixture.acquire_lock(EXCLUSIVE);
    fixture.advance_to(1000);
    let ack = fixture.machine.raise_token(fixture.now, &handle, 500, TaskId::default());
    let [periodic, raising] = fixture.take_operations();
    let Action::Renew { token: 500, grant: Some(grant) } = raising.action else { panic!() };
    assert_eq!(grant.token, 500);
    fixture.deliver_outcome(&periodic, Outcome::Done);
    assert_eq!(fixture.machine.poll_ack(ack), None);
    fixture.deliver_outcome(&raising, Outcome::Done);
    assert_eq!(fixture.machine.poll_ack(ack), Some(AckStatus::Done));
}

#[test]
fn a_raised_token_is_unknown_without_a_reply_and_lost_with_the_lock() {
    let mut fixture = Fixture::new();
    let handle = fixture.acquire_lock(EXCLUSIVE);
    for (end_ms, expected) in
        [(1800, AckStatus::Unknown), (2938, AckStatus::Lost), (2938, AckStatus::Lost)]
    {
        let ack = fixture.machine.raise_token(fixture.now, &handle, 500, TaskId::default());
        fixture.advance_to(end_ms);
        assert_eq!(fixture.machine.poll_ack(ack), Some(expected));
    }
}

#[test]
fn an_expiry_that_another_thread_observed_first_is_a_loss() {
    let mut fixture = Fixture::new();
    let handle = fixture.acquire_lock(EXCLUSIVE);
    fixture.advance_to(1000);
    assert!(!handle.is_held(to_time(2938)));
    fixture.answer_operation(Outcome::Done);
    assert_eq!(fixture.take_loss_causes(), ["the lease expired"]);
}

#[test]
fn a_recheck_follows_the_acquire_by_at_least_50_ms() {
    let mut fixture = Fixture::new();
    fixture.acquire_lock(EXCLUSIVE);
    fixture.machine.handle_reconnect(fixture.now);
    assert_eq!(fixture.answer_repeatedly(1, &Outcome::Done), [50]);
}
