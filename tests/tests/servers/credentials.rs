//! A credentials provider that misbehaves costs no renewal.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{fmt, thread};

use redislock_core::{Credentials, CredentialsProvider, LockClient};
use redislock_tests::*;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Error,
    Panic,
    Hang,
    Block,
    BlockInDisplay,
    BlockInTask,
}

/// Blocks for 5 s when it is displayed or dropped.
#[derive(Debug)]
struct Blocker;

impl fmt::Display for Blocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        thread::sleep(ms(5000));
        f.write_str("slow error")
    }
}

impl std::error::Error for Blocker {}

impl Drop for Blocker {
    fn drop(&mut self) {
        thread::sleep(ms(5000));
    }
}

/// Returns a client whose provider has `fault` after `good_call_count` calls, and the call count.
fn create_faulty_client(
    server: &Server,
    fault: Fault,
    good_call_count: usize,
) -> (LockClient, Arc<AtomicUsize>) {
    let call_count = Arc::new(AtomicUsize::new(0));
    let counter = call_count.clone();
    let provider = CredentialsProvider::new(move || {
        let is_faulty = counter.fetch_add(1, SeqCst) >= good_call_count;
        async move {
            match fault {
                _ if !is_faulty => {}
                Fault::Error => return Err("the token service is down".into()),
                Fault::Panic => panic!("injected provider panic"),
                Fault::Hang => std::future::pending().await,
                Fault::Block => thread::sleep(ms(5000)),
                Fault::BlockInDisplay => return Err(Blocker.into()),
                Fault::BlockInTask => drop(tokio::spawn(async { thread::sleep(ms(5000)) })),
            }
            Ok(Credentials::new("app", "pw"))
        }
    });
    (create_client_with(&server.url(), |config| config.credentials = Some(provider)), call_count)
}

#[tokio::test]
async fn a_faulty_provider_costs_no_renewal_even_when_every_connection_closes() {
    use Fault::{Block, BlockInDisplay, BlockInTask, Error, Hang, Panic};

    let server = Server::with("user app on >pw ~* &* +@all");
    let mut holders = Vec::new();
    for fault in [Error, Panic, Hang, Block, BlockInDisplay, BlockInTask] {
        let (client, call_count) = create_faulty_client(&server, fault, 1);
        let request = client.lock(format!("{fault:?}")).live_time(ms(3000));
        holders.push((fault, request.wait(SHORT_TIMEOUT).await.unwrap(), call_count));
    }
    for _ in 0..4 {
        tokio::time::sleep(ms(1000)).await;
        server.run("CLIENT KILL USER app");
    }
    for (fault, guard, call_count) in holders {
        assert!(call_count.load(SeqCst) > 1, "{fault:?}");
        assert_eq!(guard.unlock().await, Ok(()), "{fault:?}");
    }
}

#[tokio::test]
async fn the_error_names_the_provider_and_its_calls_are_rate_limited() {
    let server = Server::start();
    for (fault, max_call_count) in [(Fault::Error, 6), (Fault::Panic, 6), (Fault::Hang, 1)] {
        let (client, call_count) = create_faulty_client(&server, fault, 0);
        assert_error(client.lock("k").wait(ms(1500)).await, 503, "the credentials provider");
        assert!(call_count.load(SeqCst) <= max_call_count, "{fault:?}: {call_count:?}");
    }
}

#[tokio::test]
async fn a_provider_whose_destructor_blocks_costs_another_client_no_renewal() {
    let server = Server::with("user app on >pw ~* &* +@all");
    let guard = server.client().lock("held").live_time(ms(3000)).await.unwrap();
    let blocker = Blocker;
    let provider = CredentialsProvider::new(move || {
        let _captured = &blocker;
        async { Ok(Credentials::new("app", "pw")) }
    });
    let client = create_client_with(&server.url(), |config| config.credentials = Some(provider));
    client.check().await.unwrap();
    thread::spawn(move || drop(client));
    assert_busy(server.client().lock("held").wait(ms(4000)).await);
    guard.unlock().await.unwrap();
}
