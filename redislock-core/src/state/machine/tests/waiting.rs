//! Wait queues, their reconciliation, shutdown and timers.

use super::*;

const PERMITS: LockOptions = LockOptions { mode: Mode::Permits(2), ..EXCLUSIVE };

#[test]
fn the_kind_of_lock_decides_how_many_queue_entries_three_waiters_need() {
    let fair = LockOptions { fair: true, ..EXCLUSIVE };
    let shared = LockOptions { mode: Mode::Shared, ..EXCLUSIVE };
    for (options, deadline_ms, expected) in
        [(EXCLUSIVE, 9, 1), (fair, 9, 3), (shared, 9, 3), (PERMITS, 9, 2), (PERMITS, 0, 3)]
    {
        let mut fixture = Fixture::new();
        for _ in 0..3 {
            fixture.add_waiter(options, deadline_ms);
        }
        assert_eq!(fixture.take_send_times().len(), expected);
        assert_eq!(fixture.machine.count_active_locks(), expected);
    }
}

#[test]
fn an_acquire_counts_its_waiters_and_reserves_tokens_for_several() {
    let mut fixture = Fixture::new();
    fixture.add_waiter(EXCLUSIVE, LONG_WAIT_MS);
    fixture.add_waiter(EXCLUSIVE, LONG_WAIT_MS);
    fixture.advance_to(500);
    let [_, resent] = fixture.take_operations();
    let expected =
        Action::Acquire { queue: true, reserve_tokens: true, waiter_count: 2, proposed_token: 0 };
    assert_eq!(resent.action, expected);
}

#[test]
fn a_local_holder_makes_callers_busy_without_a_round_trip_unless_they_have_once() {
    let mut fixture = Fixture::new();
    fixture.acquire_lock(EXCLUSIVE);
    let result = fixture.try_add_waiter(&create_options(EXCLUSIVE, 0));
    assert!(matches!(result, Err(AcquireError::Busy)));
    let waiter = fixture.add_waiter(EXCLUSIVE, 50);
    // The waiter, the queue, its index entry, the acquisition and the handle.
    assert_eq!(fixture.machine.count_entries(), 5);
    fixture.advance_to(50);
    assert!(matches!(fixture.take_error(waiter), AcquireError::Busy));
    let [] = fixture.take_operations();
    fixture.try_add_waiter(&create_once_options("a")).unwrap();
    assert_eq!(fixture.take_send_times(), [50]);
}

#[test]
fn an_overflow_waiter_inherits_a_permit_or_makes_its_own_last_attempt() {
    let mut fixture = Fixture::new();
    let handles = [(); 2].map(|()| fixture.acquire_lock(PERMITS));
    let [first, second] = [(); 2].map(|()| fixture.add_waiter(PERMITS, 50));
    // Two each of waiters, slots, acquisitions and handles, and an indexed overflow queue.
    assert_eq!(fixture.machine.count_entries(), 10);
    fixture.release_unawaited(&handles[0]);
    assert_eq!(fixture.take_handle(first).token, TOKEN + 1);
    fixture.advance_to(50);
    assert!(fixture.poll_waiter(second).is_pending());
    assert!(fixture.answer_operation(BUSY).is_acquire());
    assert!(matches!(fixture.take_error(second), AcquireError::Busy));
}

#[test]
fn a_new_first_waiter_keeps_the_id_for_another_label_but_not_for_other_options() {
    let mut fixture = Fixture::new();
    let first = fixture.add_waiter(EXCLUSIVE, LONG_WAIT_MS);
    let details = Some(Arc::new(Details { label: Some("second".into()), once: None }));
    let options = AcquireOptions { details, ..create_options(EXCLUSIVE, LONG_WAIT_MS) };
    let second = fixture.try_add_waiter(&options).unwrap();
    fixture.add_waiter(LockOptions { lease_ms: 600, ..EXCLUSIVE }, LONG_WAIT_MS);
    let id = fixture.answer_operation(BUSY).id;
    fixture.machine.cancel_waiter(fixture.now, first);
    let relabelled = fixture.answer_operation(BUSY);
    assert_eq!((relabelled.id, relabelled.get_label()), (id, "second"));
    fixture.machine.cancel_waiter(fixture.now, second);
    let [release, acquire] = fixture.take_operations();
    assert!(release.id == id && acquire.id != id && acquire.lock_options.lease_ms == 600);
}

#[test]
fn a_cancelled_offer_goes_to_the_next_waiter() {
    let mut fixture = Fixture::new();
    let [first, second] = [(); 2].map(|()| fixture.add_waiter(EXCLUSIVE, LONG_WAIT_MS));
    fixture.answer_operation(GRANTED);
    fixture.machine.cancel_waiter(fixture.now, first);
    assert_eq!(fixture.take_handle(second).token, TOKEN);
}

#[test]
fn an_overdue_waiter_that_misses_every_offer_is_rejected() {
    let mut fixture = Fixture::new();
    let waiter = fixture.add_waiter(LockOptions { lease_ms: 100, watchdog: false, ..EXCLUSIVE }, 0);
    for missed_count in 1..=8 {
        let acquire = fixture.machine.drain_operations().find(Operation::is_acquire).unwrap();
        fixture.deliver_outcome(&acquire, GRANTED);
        fixture.advance_to(missed_count * 80);
        if missed_count < 8 {
            assert!(fixture.poll_waiter(waiter).is_pending());
        }
    }
    let AcquireError::Failed(error) = fixture.take_error(waiter) else { panic!("no cause") };
    assert!(error.reason.contains("8 times"), "{error:?}");
}

#[test]
fn a_body_that_lost_its_lock_excludes_local_callers_until_it_ends() {
    let mut fixture = Fixture::new();
    let lost = fixture.acquire_lock(EXCLUSIVE);
    lost.mark_body_started();
    fixture.machine.handle_push(fixture.now, Push::Evicted { id: lost.get_redis_id() });
    let [overdue, waiter] = [0, LONG_WAIT_MS].map(|it| fixture.add_waiter(EXCLUSIVE, it));
    fixture.answer_operation(GRANTED);
    assert!(matches!(fixture.take_error(overdue), AcquireError::Busy));
    assert!(fixture.answer_operation(Outcome::Done).is_release());
    fixture.release_unawaited(&lost);
    fixture.answer_operation(Outcome::Absent);
    assert_eq!(fixture.answer_repeatedly(1, &GRANTED), [50]);
    fixture.take_handle(waiter);
}

#[test]
fn simultaneous_offers_leave_a_permit_to_a_body_that_lost_its_lock() {
    let mut fixture = Fixture::new();
    let lost = fixture.acquire_lock(PERMITS);
    lost.mark_body_started();
    fixture.machine.handle_push(fixture.now, Push::Evicted { id: lost.get_redis_id() });
    let [first, second] = [(); 2].map(|()| fixture.add_waiter(PERMITS, LONG_WAIT_MS));
    for acquire in fixture.take_operations::<2>() {
        fixture.deliver_outcome(&acquire, GRANTED);
    }
    fixture.take_handle(first).mark_body_started();
    assert!(fixture.poll_waiter(second).is_pending());
}

#[test]
fn a_shutdown_rejects_all_but_nested_callers() {
    let mut fixture = Fixture::new();
    let options = create_options(EXCLUSIVE, LONG_WAIT_MS);
    let nested_options = AcquireOptions { is_nested: true, ..options.clone() };
    let [waiter, nested] =
        [&options, &nested_options].map(|it| fixture.try_add_waiter(it).unwrap());
    fixture.machine.begin_shutdown(fixture.now);
    assert!(matches!(fixture.take_error(waiter), AcquireError::ShuttingDown));
    assert!(matches!(fixture.try_add_waiter(&options), Err(AcquireError::ShuttingDown)));
    assert!(fixture.try_add_waiter(&nested_options).is_ok());
    fixture.answer_operation(GRANTED);
    fixture.take_handle(nested);
}

#[test]
fn a_waiter_that_missed_its_offer_does_not_queue_again_during_a_shutdown() {
    let mut fixture = Fixture::new();
    let waiter = fixture.add_waiter(EXCLUSIVE, LONG_WAIT_MS);
    fixture.answer_operation(GRANTED);
    fixture.advance_to(1000);
    fixture.machine.begin_shutdown(fixture.now);
    assert!(matches!(fixture.take_error(waiter), AcquireError::ShuttingDown));
}

#[test]
fn a_timer_wakes_its_task_at_its_deadline() {
    let mut fixture = Fixture::new();
    let task = fixture.tasks.insert(());
    let ack = fixture.machine.add_timer(to_time(30), task);
    assert_eq!(fixture.machine.get_next_timeout(), to_time(30));
    assert_eq!(fixture.machine.count_entries(), 1);
    fixture.advance_to(30);
    assert_eq!(fixture.machine.drain_woken_tasks().collect::<Vec<_>>(), [task]);
    assert!(fixture.machine.poll_ack(ack).is_some());
    fixture.assert_idle();
}

#[test]
fn one_event_fires_at_most_512_deadlines() {
    let mut fixture = Fixture::new();
    fixture.acquire_lock(EXCLUSIVE);
    for _ in 0..600 {
        fixture.add_waiter(EXCLUSIVE, 5);
    }
    fixture.machine.drain_woken_tasks().for_each(drop);
    for expected in [512, 88] {
        fixture.machine.handle_timeout(to_time(5));
        assert_eq!(fixture.machine.drain_woken_tasks().count(), expected);
    }
}
