//! Random operations on one key, against a model: holders, and a queue that is served in order.

use std::collections::VecDeque;

use redislock_core::{LockClient, LockError, LockGuard};
use redislock_tests::*;
use tokio::task::JoinHandle;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    Shared,
    Permits(usize),
}

#[derive(Default)]
struct Model {
    holders: Vec<(Mode, LockGuard)>,
    queue: VecDeque<(Mode, JoinHandle<Result<LockGuard, LockError>>)>,
    last_exclusive_token: u64,
}

impl Model {
    fn can_admit(&self, requested_mode: Mode) -> bool {
        let mut all = self.holders.iter().map(|(mode, _)| *mode).chain([requested_mode]);
        all.clone().all(|mode| mode == Mode::Shared)
            || all
                .all(|mode| matches!(mode, Mode::Permits(permits) if self.holders.len() < permits))
    }

    fn add_holder(&mut self, mode: Mode, guard: LockGuard) {
        assert!(guard.token() > self.last_exclusive_token);
        if mode == Mode::Permits(1) {
            self.last_exclusive_token = guard.token();
        }
        self.holders.push((mode, guard));
    }

    async fn admit_waiters(&mut self) {
        while let Some(&(mode, _)) = self.queue.front().filter(|(mode, _)| self.can_admit(*mode)) {
            let (_, waiter) = self.queue.pop_front().unwrap();
            self.add_holder(
                mode,
                tokio::time::timeout(SHORT_TIMEOUT, waiter).await.unwrap().unwrap().unwrap(),
            );
        }
    }
}

pub async fn compare_with_model(clients: [&LockClient; 2], seed: u64, supports_queue: bool) {
    let (mut random, mut model, key) =
        (fastrand::Rng::with_seed(seed), Model::default(), seed.to_string());
    for step in 0..150 {
        let client = clients[random.usize(..2)];
        let permits = if supports_queue { random.u32(1..=3) } else { 1 };
        let (mode, request) = match random.u8(..3) {
            0 => (Mode::Shared, client.lock(&key).shared()),
            _ => (Mode::Permits(permits as usize), client.lock(&key).permits(permits)),
        };
        match random.u8(..7) {
            0 | 1 => {
                let expected = model.queue.is_empty() && model.can_admit(mode);
                let granted = request.or_none().await.unwrap();
                assert_eq!(granted.is_some(), expected, "seed {seed}, step {step}, {mode:?}");
                granted.into_iter().for_each(|guard| model.add_holder(mode, guard));
            }
            2 | 3 if supports_queue => {
                model
                    .queue
                    .push_back((mode, tokio::spawn(request.fair().wait(WAIT_TIMEOUT).acquire())));
            }
            4 if !model.queue.is_empty() => {
                model.queue.remove(random.usize(..model.queue.len())).unwrap().1.abort();
            }
            _ if !model.holders.is_empty() => {
                model.holders.remove(random.usize(..model.holders.len())).1.unlock().await.unwrap();
            }
            _ => {}
        }
        model.admit_waiters().await;
        wait_until(&format!("Redis matches the model at seed {seed}, step {step}"), async || {
            let stored =
                client.inspect(&key).await.unwrap().map(|it| (it.holders.len(), it.waiters));
            stored.unwrap_or_default() == (model.holders.len(), model.queue.len())
        })
        .await;
        assert!(
            model.queue.iter().all(|(_, waiter)| !waiter.is_finished()),
            "seed {seed}, step {step}"
        );
    }
    model.queue.iter().for_each(|(_, waiter)| waiter.abort());
}
