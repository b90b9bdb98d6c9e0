//! The HTTP examples.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::process::Command;

use nix::sys::signal::Signal;
use redislock_tests::{Server, WAIT_TIMEOUT, signal, wait_until_blocking};

use crate::process::Process;

struct Service {
    process: Process,
    address: String,
}

/// A request whose handler has started and waits for the body.
struct AcceptedRequest {
    stream: TcpStream,
    body: String,
}

impl Service {
    fn start(command: &mut Command) -> Self {
        let mut process = Process::spawn(command);
        let address = process.read_line().split('/').nth(2).unwrap().to_owned();
        Self { process, address }
    }

    fn send_head(&self, path: &str, headers: &str) -> io::Result<TcpStream> {
        let mut stream = TcpStream::connect(&self.address)?;
        stream.set_read_timeout(Some(WAIT_TIMEOUT))?;
        let head =
            format!("POST {path} HTTP/1.1\r\nHost: test\r\nConnection: close\r\n{headers}\r\n");
        stream.write_all(head.as_bytes())?;
        Ok(stream)
    }

    fn post_event(&self, event_id: &str) -> u16 {
        read_response(self.send_head(&format!("/events/{event_id}"), "").unwrap()).0
    }

    /// Returns once `100 Continue` shows that the service has accepted the request.
    fn begin_payment(&self, idempotency_key: &str, cents: u64) -> AcceptedRequest {
        const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";
        let body = format!("cents={cents}");
        let headers = format!(
            "Idempotency-Key: {idempotency_key}\r\nExpect: 100-continue\r\nContent-Length: {}\r\n\
             Content-Type: application/x-www-form-urlencoded\r\n",
            body.len()
        );
        let mut stream = self.send_head("/payments", &headers).unwrap();
        let mut reply = [0; CONTINUE.len()];
        stream.read_exact(&mut reply).unwrap();
        assert_eq!(reply, CONTINUE);
        AcceptedRequest { stream, body }
    }

    fn submit_payment(&self, idempotency_key: &str, cents: u64) -> (u16, String) {
        read_response(self.begin_payment(idempotency_key, cents).send_body())
    }

    /// Returns once the service has closed its listener.
    fn begin_shutdown(&self) {
        signal(&self.process.child, Signal::SIGTERM);
        wait_until_blocking("the listener is closed", || {
            TcpStream::connect(&self.address).is_err()
        });
    }
}

impl AcceptedRequest {
    fn send_body(mut self) -> TcpStream {
        self.stream.write_all(self.body.as_bytes()).unwrap();
        self.stream
    }
}

/// Returns the status code and the body.
fn read_response(stream: TcpStream) -> (u16, String) {
    let response = io::read_to_string(stream).unwrap();
    let (head, body) = response.split_once("\r\n\r\n").expect("the service responds");
    (head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned())
}

#[test]
fn two_processes_charge_a_double_submit_once() {
    let server = Server::start();
    let services = [(); 2].map(|()| Service::start(build_command!("double_submit", server.url())));
    let requests = services.each_ref().map(|service| service.begin_payment("a1", 1999));
    let [first, second] = requests.map(AcceptedRequest::send_body).map(read_response);
    assert_eq!((first.0, &second), (200, &first));
    assert_eq!(services[1].submit_payment("a1", 1999), first);
    assert_eq!(services[0].submit_payment("a1", 5).0, 422);
    assert_eq!(services[0].submit_payment("", 1999).0, 400);
    services.iter().for_each(Service::begin_shutdown);
    let charges: Vec<_> =
        services.into_iter().flat_map(|it| it.process.wait_for_output()).collect();
    assert_eq!(charges, [first.1]);
}

#[test]
fn a_hundred_restarts_under_load_answer_every_accepted_request_and_leave_no_lock() {
    const RESTART_COUNT: u64 = 100;
    const KEYS_PER_RESTART: u64 = 6;
    let server = Server::start();
    let start_service = || Service::start(build_command!("double_submit", server.url()));
    let (mut service, mut stopped, mut receipts) = (start_service(), Vec::new(), HashMap::new());
    for restart in 0..RESTART_COUNT {
        let successor = start_service();
        // Each payment goes to the old process twice and to its successor once. At the signal, a
        // request of the old process holds the lock, waits for it, or has yet to request it.
        let (mut sent, mut unsent) = (Vec::new(), Vec::new());
        for cents in restart * KEYS_PER_RESTART..(restart + 1) * KEYS_PER_RESTART {
            let mut targets = [&service, &service, &successor];
            targets.rotate_left(cents as usize % 3);
            for target in targets {
                let request = target.begin_payment(&format!("key-{cents}"), cents);
                match cents % 2 {
                    0 => sent.push((cents, request.send_body())),
                    _ => unsent.push((cents, request)),
                }
            }
        }
        service.begin_shutdown();
        sent.extend(unsent.into_iter().map(|(cents, request)| (cents, request.send_body())));
        for (cents, stream) in sent {
            let (status, receipt) = read_response(stream);
            assert_eq!(status, 200, "restart {restart}: {receipt}");
            assert_eq!(*receipts.entry(cents).or_insert_with(|| receipt.clone()), receipt);
        }
        stopped.push(std::mem::replace(&mut service, successor));
        // The timeout of this wait is far below the lease of a leaked lock.
        wait_until_blocking("no lock is left", || server.list_lock_keys().is_empty());
    }
    service.begin_shutdown();
    stopped.push(service);
    let mut charges: Vec<_> =
        stopped.into_iter().flat_map(|it| it.process.wait_for_output()).collect();
    assert_eq!(server.list_lock_keys(), [""; 0]);
    let mut receipts: Vec<_> = receipts.into_values().collect();
    charges.sort_unstable();
    receipts.sort_unstable();
    assert_eq!(charges, receipts);
}

#[test]
fn a_failed_webhook_delivery_is_retried_and_a_successful_one_is_not_repeated() {
    let server = Server::start();
    let services = [(); 2].map(|()| Service::start(build_command!("webhook", server.url())));
    // A value of the wrong type makes the handler's write fail.
    server.run("SET demo-events text");
    assert_eq!(services[0].post_event("e1"), 500);
    server.run("DEL demo-events");
    assert_eq!([1, 0, 1].map(|index| services[index].post_event("e1")), [200; 3]);
    assert_eq!(services[0].post_event("e2"), 200);
    assert_eq!(server.query::<Vec<String>>("LRANGE demo-events 0 -1"), ["e1", "e2"]);
}
