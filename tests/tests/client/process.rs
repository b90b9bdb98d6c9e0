//! Forks, exits, file descriptor limits and incomplete runtimes.

use std::error::Error;
use std::fs::File;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{iter, panic, process, thread};

use fork::Fork;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;
use redislock_core::{Config, LockClient, LockError, default_client, redis_lock};
use redislock_tests::*;
use tokio::runtime::Builder;

#[test]
fn a_forked_child_cannot_use_an_inherited_client_or_guard_and_can_use_a_new_client() {
    isolate_in_child(|| {
        let server = Server::start();
        let inherited = server.client();
        redislock_core::set_default(inherited.clone()).unwrap();
        let guard = inherited.lock("held").acquire_blocking().unwrap();
        wait_until_blocking("it has connected", || server.info("pubsub_channels") == "1");
        let Fork::Parent(child) = fork::fork().unwrap() else {
            // A child that hangs is ended by SIGALRM.
            nix::unistd::alarm::set(30);
            let scenario = panic::AssertUnwindSafe(|| {
                assert_error(inherited.lock("k").acquire_blocking(), 500, "fork");
                assert!(!guard.is_held());
                drop((guard, inherited));
                for client in [server.client(), default_client().unwrap()] {
                    assert_busy(client.lock("held").acquire_blocking());
                    client.lock("k").run_blocking(|| ()).unwrap();
                }
            });
            process::exit(panic::catch_unwind(scenario).is_err().into());
        };
        assert_eq!(
            waitpid(Pid::from_raw(child), None),
            Ok(WaitStatus::Exited(Pid::from_raw(child), 0))
        );
        assert_eq!(guard.unlock_blocking(), Ok(()));
    });
}

#[test]
fn pending_releases_of_the_default_client_are_sent_before_exit() {
    #[redis_lock("not_send", global)]
    async fn return_boxed_error() -> Result<(), Box<dyn Error>> {
        Err("declined".into())
    }
    #[redis_lock("background", global, release = "background")]
    async fn release_in_background() -> Result<(), LockError> {
        Ok(())
    }
    #[redis_lock("cancelled", global)]
    async fn never_finish(tracker: &ConcurrencyTracker) -> Result<(), LockError> {
        tracker.track_sleep(WAIT_TIMEOUT).await;
        Ok(())
    }

    if get_child_argument().is_some() {
        let (runtime, tracker) =
            (Builder::new_current_thread().enable_all().build(), Default::default());
        runtime.as_ref().unwrap().block_on(async {
            tokio::select! {
                _ = never_finish(&tracker) => unreachable!(),
                () = wait_until("the body runs", async || tracker.get_active_count() == 1) => {}
            }
            let (error, result) = tokio::join!(return_boxed_error(), release_in_background());
            assert_eq!((error.unwrap_err().to_string(), result), ("declined".to_owned(), Ok(())));
        });
        process::exit(7);
    }
    let server = Server::start();
    for _ in 0..10 {
        assert_eq!(run_test_in_child(&server.url()).status.code(), Some(7));
        assert_eq!(server.list_lock_keys(), [""; 0]);
    }
}

#[test]
fn an_acquire_that_lands_after_its_release_is_released_before_exit() {
    if let Some(url) = get_child_argument() {
        let client = client(&url);
        client.lock("k").wait(SHORT_TIMEOUT).run_blocking(|| ()).unwrap();
        client.shutdown_blocking(ms(0));
        process::exit(7);
    }
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    let trap = proxy.hold(Flow::ToServer, Proxy::ACQUIRE);
    let deliver_late = || {
        Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            // The resent acquire has been granted and released.
            let is_released = async || {
                !server.info("cmdstat_del").is_empty() && server.list_lock_keys().is_empty()
            };
            trap.wait_until_triggered().await;
            server.run("CONFIG RESETSTAT");
            wait_until("the lock is released", is_released).await;
            trap.release().await;
        });
    };
    thread::scope(|scope| {
        scope.spawn(deliver_late);
        assert_eq!(run_test_in_child(&proxy.url()).status.code(), Some(7));
    });
    wait_until_blocking("all is delivered", || server.info("connected_clients") == "1");
    assert_eq!(server.list_lock_keys(), [""; 0]);
}

#[test]
fn a_client_can_be_created_after_file_descriptors_were_exhausted() {
    isolate_in_child(|| {
        setrlimit(Resource::RLIMIT_NOFILE, 64, getrlimit(Resource::RLIMIT_NOFILE).unwrap().1)
            .unwrap();
        let mut config = Config::default();
        config.url = "memory://".into();
        let files: Vec<_> = iter::from_fn(|| File::open("/dev/null").ok()).collect();
        assert_error(LockClient::new(config.clone()), 503, "open files");
        drop(files);
        assert_eq!(LockClient::new(config).unwrap().lock("k").run_blocking(|| 7), Ok(7));
    });
}

#[test]
fn a_runtime_without_an_io_driver_reports_no_panic() {
    static PANIC_COUNT: AtomicUsize = AtomicUsize::new(0);
    isolate_in_child(|| {
        let (server, print_panic) = (Server::start(), panic::take_hook());
        panic::set_hook(Box::new(move |info| {
            PANIC_COUNT.fetch_add(1, SeqCst);
            print_panic(info);
        }));
        let client = server.client();
        Builder::new_current_thread().build().unwrap().block_on(async {
            for _ in 0..200 {
                client.lock("k").run(async {}).await.unwrap();
            }
        });
        assert_eq!(PANIC_COUNT.load(SeqCst), 0);
        assert!(panic::catch_unwind(|| panic!("the application's hook still runs")).is_err());
        assert_eq!(PANIC_COUNT.load(SeqCst), 1);
    });
}

#[test]
fn a_client_on_a_tokio_clock_causes_no_panic_at_exit() {
    if get_child_argument().is_some() {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let _client = runtime.block_on(async { redislock_core::testing::client() });
        process::exit(7);
    }
    let output = run_test_in_child("exit");
    assert_eq!((output.status.code(), &*String::from_utf8_lossy(&output.stderr)), (Some(7), ""));
}
