//! The contract that every deployment must satisfy.

use std::future::pending;

use futures_util::future::{join_all, try_join_all};
use redislock_core::{
    HolderKind, Key, LockClient, LockError, LockRequest, OnUnfinished, current, redis_lock,
};
use redislock_tests::*;

use crate::model;

/// Two clients that simulate two processes.
struct ClientPair {
    first: LockClient,
    second: LockClient,
    /// A quorum keeps no queue, and so has neither `fair`, `permits` nor `once`.
    supports_queue: bool,
}

async fn assert_contract(url: &str) {
    macro_rules! run_cases {
        ($($case:ident),*) => {$(
            println!(stringify!($case));
            let client = || create_client_with(url, |it| it.prefix = concat!(stringify!($case), ":").into());
            let pair = ClientPair { first: client(), second: client(), supports_queue: !url.contains("quorum") };
            assert_eq!(pair.first.check().await.unwrap().warnings, [""; 0]);
            pair.$case().await;
            wait_until_idle(&pair.first).await;
            wait_until_idle(&pair.second).await;
            wait_until("no key is left", async || pair.first.list("*").await.unwrap().is_empty()).await;
        )*};
    }
    run_cases!(
        holders_exclude_each_other,
        distinct_key_parts_do_not_collide,
        every_kind_is_renewed,
        every_kind_is_handed_off,
        every_kind_is_lost,
        every_kind_nests_and_blocks,
        lock_all_acquires_all_keys_or_none,
        shared_holders_exclude_a_writer,
        permits_limit_the_holder_count,
        fair_waiters_acquire_in_order,
        hold_at_least_retains_the_lock,
        hold_at_most_cancels_the_body,
        once_replays_a_value,
        once_refuses_after_an_unfinished_body,
        every_runs_once_per_period,
        singleton_fails_over,
        retained_guard_keeps_the_lock,
        inspect_reports_the_holder,
        random_operations_match_the_model
    );
}

#[tokio::test]
async fn in_memory() {
    assert_contract("memory://contract").await;
}

#[tokio::test]
async fn on_a_standalone_server() {
    assert_contract(&Stack::start(Deployment::Standalone).url()).await;
}

#[tokio::test]
async fn on_sentinel() {
    assert_contract(&Stack::start(Deployment::Sentinel).url()).await;
}

#[tokio::test]
async fn on_a_cluster() {
    assert_contract(&Stack::start(Deployment::Cluster).url()).await;
}

#[tokio::test]
async fn on_a_quorum() {
    assert_contract(&Stack::start(Deployment::Quorum).url()).await;
}

type LockKind = (&'static str, fn(&LockClient, &str) -> LockRequest);

impl ClientPair {
    fn select_client(&self, index: usize) -> &LockClient {
        [&self.first, &self.second][index % 2]
    }

    fn list_kinds(&self) -> impl Iterator<Item = LockKind> {
        let list_kinds: [LockKind; 8] = [
            ("exclusive", |client, key| client.lock(key)),
            ("each", |client, key| client.lock_all([key, "another"])),
            ("shared", |client, key| client.lock(key).shared()),
            ("at_least", |client, key| client.lock(key).hold_at_least(ms(10))),
            ("at_most", |client, key| client.lock(key).hold_at_most(WAIT_TIMEOUT)),
            ("label", |client, key| client.lock(key).label("request 7")),
            ("fair", |client, key| client.lock(key).fair()),
            ("permits", |client, key| client.lock(key).permits(3)),
        ];
        list_kinds.into_iter().take(if self.supports_queue { 8 } else { 6 })
    }

    async fn holders_exclude_each_other(&self) {
        #[redis_lock("k", global, blocked, timeout = WAIT_TIMEOUT, client = client)]
        async fn run_tracked_body(
            client: &LockClient,
            tracker: &ConcurrencyTracker,
        ) -> Result<(usize, u64), LockError> {
            tracker.track_sleep(ms(1)).await;
            Ok((tracker.get_entry_count(), current().unwrap().token()))
        }

        let tracker = ConcurrencyTracker::default();
        let mut results =
            try_join_all((0..100).map(|n| run_tracked_body(self.select_client(n), &tracker)))
                .await
                .unwrap();
        results.sort_unstable();
        assert_eq!(tracker.get_peak_count(), 1);
        assert!(results.is_sorted_by(|a, b| a.1 < b.1), "{results:?}");
        let _guard = acquire_with_wait(&self.first, "k").await;
        assert_busy(self.second.lock("k").await);
        assert!(self.second.try_lock("k").wait(ms(50)).await.unwrap().is_none());
    }

    async fn distinct_key_parts_do_not_collide(&self) {
        let texts = [
            "_", "%", "%5F", "{}", "{a}", "}x{", "a{", "*", " ", "a b", "\n", "\r\n", "\0", "订单",
            "ا",
        ];
        let keys = texts.iter().flat_map(|a| texts.map(|b| Key::new("t").part(a).part(b)));
        let guards =
            try_join_all(keys.clone().map(|key| self.first.lock(key).acquire())).await.unwrap();
        join_all(keys.map(|key| self.second.lock(key).acquire()))
            .await
            .into_iter()
            .for_each(assert_busy);
        assert_eq!(self.second.list("t_*").await.unwrap().len(), guards.len());
    }

    async fn every_kind_is_renewed(&self) {
        let assert_renewed = async |(name, request): LockKind| {
            let guard = request(&self.first, name).live_time(ms(3000)).await.unwrap();
            let competitor = self.second.try_lock(name).wait(ms(4500)).await.unwrap();
            assert_eq!((guard.is_held(), competitor.is_some()), (true, false), "{name}");
            guard.unlock().await.expect(name);
        };
        join_all(self.list_kinds().map(assert_renewed)).await;
    }

    async fn every_kind_is_handed_off(&self) {
        for (name, request) in self.list_kinds() {
            let holder = self.second.lock(name).await.unwrap();
            let waiting = || request(&self.first, name).wait(WAIT_TIMEOUT);
            assert!(tokio::time::timeout(ms(30), waiting()).await.is_err());
            let waiter = tokio::spawn(waiting().acquire());
            let token = holder.token();
            holder.unlock().await.unwrap();
            let (guard, elapsed) = measure_duration(waiter).await;
            assert!(
                guard.unwrap().unwrap().token() > token && elapsed < ms(2000),
                "{name}: {elapsed:?}"
            );
        }
    }

    async fn every_kind_is_lost(&self) {
        for (name, request) in self.list_kinds() {
            let body = async {
                assert!(self.second.force_unlock(name).await.unwrap());
                pending::<()>().await;
            };
            let (result, elapsed) = measure_duration(request(&self.first, name).run(body)).await;
            assert_error(result, 500, name);
            assert!(elapsed < SHORT_TIMEOUT, "{name}: {elapsed:?}");
        }
    }

    async fn every_kind_nests_and_blocks(&self) {
        let token = || current().unwrap().token();
        for (name, request) in self.list_kinds() {
            let request = || request(&self.first, name).wait(SHORT_TIMEOUT);
            let nested =
                async { Ok::<_, LockError>((token(), request().run(async { token() }).await?)) };
            let (outer, inner) = request().try_run(nested).await.unwrap();
            assert_eq!(outer, inner, "{name}");
            let refused = request().run_blocking(|| self.second.lock(name).acquire_blocking());
            assert_busy(refused.unwrap());
        }
    }

    async fn lock_all_acquires_all_keys_or_none(&self) {
        let holder = self.second.lock("b").await.unwrap();
        for wait in [ms(0), ms(100)] {
            assert_busy(self.first.lock_all(["c", "b", "a"]).wait(wait).await);
            self.second.lock_all(["a", "c"]).await.unwrap().unlock().await.unwrap();
        }
        let earlier_token = holder.token();
        holder.unlock().await.unwrap();
        let guard = self.first.lock_all(["c", "b", "a", "b"]).wait(SHORT_TIMEOUT).await.unwrap();
        let token = guard.token();
        assert!(earlier_token < token && guard.keys().count() == 3);
        guard.unlock().await.unwrap();
        for key in ["a", "b", "c"] {
            assert!(acquire_with_wait(&self.second, key).await.token() > token);
        }
        let tracker = ConcurrencyTracker::default();
        let keys = |n| if n % 4 < 2 { ["x", "y"] } else { ["y", "x"] };
        let lock_in_either_order = |n| {
            self.select_client(n)
                .lock_all(keys(n))
                .wait(WAIT_TIMEOUT)
                .run(tracker.track_sleep(ms(1)))
        };
        try_join_all((0..40).map(lock_in_either_order)).await.unwrap();
        assert_eq!(tracker.get_peak_count(), 1);
    }

    async fn shared_holders_exclude_a_writer(&self) {
        let long = self.first.lock("k").shared().await.unwrap();
        let short =
            self.second.lock("k").shared().watchdog(false).live_time(ms(300)).await.unwrap();
        short.lost().await;
        assert_busy(self.second.lock("k").wait(ms(200)).await);
        let writer = tokio::spawn(self.second.lock("k").wait(SHORT_TIMEOUT).acquire());
        wait_until("a waiting writer blocks new readers", async || {
            self.first.try_lock("k").shared().await.unwrap().is_none()
        })
        .await;
        long.unlock().await.unwrap();
        let _writing = writer.await.unwrap().unwrap();
        assert_busy(self.first.lock("k").shared().await);
    }

    async fn permits_limit_the_holder_count(&self) {
        let permit = |n, permits| self.select_client(n).lock("k").permits(permits);
        if !self.supports_queue {
            return assert_error(permit(0, 3).await, 500, "quorum");
        }
        let mut guards = try_join_all((0..3).map(|n| permit(n, 3).acquire())).await.unwrap();
        assert_busy(permit(0, 9).await);
        guards.pop().unwrap().unlock().await.unwrap();
        assert_busy(permit(0, 2).await);
        permit(0, 9).await.unwrap().unlock().await.unwrap();
    }

    async fn fair_waiters_acquire_in_order(&self) {
        if !self.supports_queue {
            return assert_error(self.first.lock("k").fair().await, 500, "quorum");
        }
        let holder = self.first.lock("k").await.unwrap();
        let mut waiters = Vec::new();
        for n in 0..8 {
            let request = self.select_client(n / 3).lock("k").fair().wait(WAIT_TIMEOUT);
            waiters.push(tokio::spawn(request.run(async { current().unwrap().token() })));
            wait_for_waiters(&self.first, "k", n + 1).await;
        }
        waiters.remove(2).abort();
        drop(holder);
        let tokens = try_join_all(waiters).await.unwrap().into_iter().map(Result::unwrap);
        assert!(tokens.is_sorted());
    }

    async fn hold_at_least_retains_the_lock(&self) {
        let job = |n| self.select_client(n).lock("k").live_time(ms(900)).hold_at_least(ms(3000));
        let reacquire = async {
            assert_busy(job(0).try_run(self.second.lock("k")).await);
            assert_busy(job(0).await);
            assert_busy(job(1).wait(ms(1000)).await);
            assert_eq!(
                self.second.inspect("k").await.unwrap().unwrap().holders[0].kind,
                HolderKind::Kept
            );
            acquire_with_wait(&self.first, "k").await
        };
        assert!(measure_duration(reacquire).await.1 >= ms(2995));
    }

    async fn hold_at_most_cancels_the_body(&self) {
        let tracker = ConcurrencyTracker::default();
        let hung = self
            .first
            .lock("k")
            .live_time(ms(900))
            .hold_at_most(ms(2000))
            .run(tracker.track_sleep(WAIT_TIMEOUT));
        let next = async {
            wait_until("the first body runs", async || tracker.get_active_count() == 1).await;
            self.second
                .lock("k")
                .wait(SHORT_TIMEOUT)
                .run(tracker.track_sleep(ms(1)))
                .await
                .unwrap();
        };
        let ((hung, elapsed), ()) = tokio::join!(measure_duration(hung), next);
        assert_error(hung, 500, "lost");
        assert!(
            tracker.get_peak_count() == 1 && (ms(1900)..ms(2400)).contains(&elapsed),
            "{elapsed:?}"
        );
    }

    async fn once_replays_a_value(&self) {
        let tracker = ConcurrencyTracker::default();
        let pay = |index: usize, cents: u32| {
            let request = self.select_client(index).lock("k").wait(WAIT_TIMEOUT).once(WAIT_TIMEOUT);
            let tracker = &tracker;
            request.fingerprint(&cents).try_run(async move {
                tracker.track_sleep(ms(20)).await;
                Ok::<_, LockError>(index)
            })
        };
        if !self.supports_queue {
            assert_error(pay(0, 1999).await, 500, "quorum");
            return assert_eq!(tracker.get_entry_count(), 0);
        }
        let mut values = try_join_all((0..40).map(|index| pay(index, 1999))).await.unwrap();
        values.dedup();
        assert_eq!((values.len(), tracker.get_entry_count()), (1, 1));
        assert_error(pay(40, 5).await, 422, "fingerprint");
        assert_eq!(self.second.forget("k").await, Ok(true));
        assert_eq!(pay(41, 5).await, Ok(41));
    }

    async fn once_refuses_after_an_unfinished_body(&self) {
        if !self.supports_queue {
            return;
        }
        let request =
            |index| self.select_client(index).lock("k").wait(SHORT_TIMEOUT).once(WAIT_TIMEOUT);
        let evicted = request(0).try_run(async {
            self.second.force_unlock("k").await?;
            pending::<Result<u32, LockError>>().await
        });
        assert_error(evicted.await, 500, "lost");
        assert_error(request(1).try_run(async { Ok(1) }).await, 500, "did not return");
        let rerun = request(1).on_unfinished(OnUnfinished::Rerun).try_run(async { Ok(2) });
        assert_eq!(rerun.await, Ok::<_, LockError>(2));
    }

    async fn every_runs_once_per_period(&self) {
        const PERIOD_MS: u64 = 500;
        let run_job = |index| {
            let request =
                self.select_client(index).lock("k").every(ms(PERIOD_MS)).wait(WAIT_TIMEOUT);
            request.run(async {})
        };
        // Four runs need four periods, of which the middle two are whole.
        let (runs, duration) = measure_duration(try_join_all((0..4).map(run_job))).await;
        runs.unwrap();
        assert!((ms(2 * PERIOD_MS)..SHORT_TIMEOUT).contains(&duration), "{duration:?}");
    }

    async fn singleton_fails_over(&self) {
        let tracker = ConcurrencyTracker::default();
        let run_singleton = |index| {
            let singleton = self.select_client(index).singleton("k").label(index);
            let tracker = &tracker;
            singleton.run(move || async move {
                let lock = self.second.inspect("k").await?.unwrap();
                assert!(lock.holders.iter().any(|it| it.label == Some(index.to_string())));
                tracker.track_sleep(ms(50)).await;
                Ok::<_, LockError>(index)
            })
        };
        assert_eq!(try_join_all((0..2).map(run_singleton)).await, Ok(vec![0, 1]));
        assert_eq!((tracker.get_entry_count(), tracker.get_peak_count()), (2, 1));
    }

    async fn retained_guard_keeps_the_lock(&self) {
        for (name, request) in self.list_kinds() {
            let retaining = request(&self.first, name).run(async { current().unwrap().retain() });
            let guard = retaining.await.unwrap();
            assert_busy(self.second.lock(name).await);
            guard.unlock().await.expect(name);
            acquire_with_wait(&self.second, name).await.unlock().await.unwrap();
        }
    }

    async fn inspect_reports_the_holder(&self) {
        assert_eq!(self.second.inspect("k").await, Ok(None));
        assert_eq!(self.second.force_unlock("k").await, Ok(false));
        let guard = self.first.lock("k").await.unwrap();
        let _waiter =
            tokio::task::JoinSet::from_iter([self.second.lock("k").wait(WAIT_TIMEOUT).acquire()]);
        wait_for_waiters(&self.second, "k", 1).await;
        let lock = self.second.inspect("k").await.unwrap().unwrap();
        let [holder] = &lock.holders[..] else { panic!("{lock:?}") };
        assert_eq!(
            (&*lock.key, holder.pid, holder.token),
            (guard.key(), std::process::id(), guard.token())
        );
        assert!(
            !holder.host.is_empty() && holder.age < SHORT_TIMEOUT && holder.remaining > ms(80_000)
        );
    }

    async fn random_operations_match_the_model(&self) {
        for seed in 0..4 {
            model::compare_with_model([&self.first, &self.second], seed, self.supports_queue).await;
        }
    }
}
