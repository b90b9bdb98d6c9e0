//! A request whose future is dropped, by a disconnect or by outer middleware.

use std::mem::DropGuard;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use actix_web::dev::Service;
use axum::body::Body;
use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use axum::routing::post;
use redislock_core::{LockClient, LockError, current, redis_lock};
use redislock_tests::*;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tower::ServiceExt;

struct Fixture {
    client: LockClient,
    /// Stands for the process that receives the retry.
    other_client: LockClient,
    started_count: AtomicUsize,
    completed_count: AtomicUsize,
    /// The number of response futures that the HTTP server has dropped.
    dropped_count: AtomicUsize,
    payment_done: Notify,
    _server: Server,
}

#[redis_lock("pay", blocked, timeout = "60s")]
#[lock_request(path = "id")]
async fn pay(fixture: &Fixture) -> Result<(), LockError> {
    fixture.started_count.fetch_add(1, SeqCst);
    fixture.payment_done.notified().await;
    assert!(current().unwrap().is_held());
    record_payment(fixture).await
}

/// Fails unless the request context and the scoped client are still available.
#[redis_lock("ledger")]
#[lock_request(path = "id", required)]
async fn record_payment(fixture: &Fixture) -> Result<(), LockError> {
    fixture.completed_count.fetch_add(1, SeqCst);
    Ok(())
}

impl Fixture {
    fn new() -> Arc<Self> {
        let server = Server::start();
        Arc::new(Self {
            client: server.client(),
            other_client: server.client(),
            started_count: 0.into(),
            completed_count: 0.into(),
            dropped_count: 0.into(),
            payment_done: Notify::new(),
            _server: server,
        })
    }

    /// Middleware outside the layer: it sets the client, and counts the drop of `response`.
    async fn track_response<F: Future>(self: Arc<Self>, response: F) -> F::Output {
        let _drop_counter = DropGuard::new((), |()| _ = self.dropped_count.fetch_add(1, SeqCst));
        self.client.scope(response).await
    }

    fn build_axum_router(self: &Arc<Self>) -> axum::Router {
        let fixture = self.clone();
        axum::Router::new()
            .route("/pay/{id}", post(async move || pay(&fixture).await))
            .layer(redislock_core::axum::LockRequestLayer::new())
    }

    async fn start_axum(self: &Arc<Self>) -> SocketAddr {
        let fixture = self.clone();
        let router =
            self.build_axum_router().layer(from_fn(move |request: Request, next: Next| {
                fixture.clone().track_response(next.run(request))
            }));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(axum::serve(listener, router).into_future());
        address
    }

    fn start_actix_web(self: &Arc<Self>) -> (SocketAddr, actix_web::dev::ServerHandle) {
        use actix_web::{App, HttpServer, web};
        let fixture = self.clone();
        let build_app = move || {
            let fixture = fixture.clone();
            let handler = async |fixture: web::Data<Self>| pay(&fixture).await.map(|()| "paid");
            App::new()
                .app_data(web::Data::from(fixture.clone()))
                .route("/pay/{id}", web::post().to(handler))
                .wrap(redislock_core::actix_web::LockRequestLayer::new())
                .wrap_fn(move |request, next| fixture.clone().track_response(next.call(request)))
        };
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let server =
            HttpServer::new(build_app).workers(1).disable_signals().listen(listener).unwrap().run();
        let handle = server.handle();
        actix_web::rt::spawn(server);
        (address, handle)
    }

    async fn wait_for_body_start(&self) {
        wait_until("the body has started", async || self.started_count.load(SeqCst) == 1).await;
    }

    /// Resets the connection, since actix-web by default ignores a half-close.
    async fn disconnect(&self, connection: TcpStream) {
        connection.set_zero_linger().unwrap();
        drop(connection);
        wait_until("the server drops the request", async || self.dropped_count.load(SeqCst) == 1)
            .await;
    }

    async fn assert_body_completes_under_its_lock(&self) {
        assert_busy(self.other_client.lock("pay_7").wait(ms(100)).await);
        self.payment_done.notify_one();
        let _guard = acquire_with_wait(&self.other_client, "pay_7").await;
        assert_eq!(self.completed_count.load(SeqCst), 1);
    }

    async fn check_disconnect_inside_body(&self, address: SocketAddr) {
        let connection = send_request(address).await;
        self.wait_for_body_start().await;
        self.disconnect(connection).await;
        self.assert_body_completes_under_its_lock().await;
    }

    async fn check_disconnect_while_waiting(&self, address: SocketAddr) {
        let guard = self.other_client.lock("pay_7").await.unwrap();
        let connection = send_request(address).await;
        wait_for_waiters(&self.other_client, "pay_7", 1).await;
        self.disconnect(connection).await;
        wait_until_idle(&self.client).await;
        guard.unlock().await.unwrap();
        let _guard = acquire_with_wait(&self.other_client, "pay_7").await;
        assert_eq!(self.started_count.load(SeqCst), 0);
    }

    async fn check_shutdown_after_disconnect(&self, address: SocketAddr) {
        let connection = send_request(address).await;
        self.wait_for_body_start().await;
        self.disconnect(connection).await;
        assert_eq!(self.client.shutdown(ms(50)).await, 1);
        self.payment_done.notify_one();
        assert_eq!(self.client.shutdown(WAIT_TIMEOUT).await, 0);
        assert_eq!(self.completed_count.load(SeqCst), 1);
    }
}

async fn send_request(address: SocketAddr) -> TcpStream {
    let mut connection = TcpStream::connect(address).await.unwrap();
    let request = b"POST /pay/7 HTTP/1.1\r\nhost: localhost\r\ncontent-length: 0\r\n\r\n";
    connection.write_all(request).await.unwrap();
    connection
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn axum_completes_a_locked_body_after_a_disconnect() {
    let fixture = Fixture::new();
    fixture.check_disconnect_inside_body(fixture.start_axum().await).await;
}

#[tokio::test]
async fn axum_cancels_a_waiting_request_after_a_disconnect() {
    let fixture = Fixture::new();
    fixture.check_disconnect_while_waiting(fixture.start_axum().await).await;
}

#[tokio::test]
async fn shutdown_waits_for_a_detached_axum_handler() {
    let fixture = Fixture::new();
    fixture.check_shutdown_after_disconnect(fixture.start_axum().await).await;
}

#[actix_web::test]
async fn actix_web_completes_a_locked_body_after_a_disconnect() {
    let fixture = Fixture::new();
    let (address, server) = fixture.start_actix_web();
    fixture.check_disconnect_inside_body(address).await;
    server.stop(false).await;
}

#[actix_web::test]
async fn actix_web_cancels_a_waiting_request_after_a_disconnect() {
    let fixture = Fixture::new();
    let (address, server) = fixture.start_actix_web();
    fixture.check_disconnect_while_waiting(address).await;
    server.stop(false).await;
}

#[actix_web::test]
async fn shutdown_waits_for_a_detached_actix_web_handler() {
    let fixture = Fixture::new();
    let (address, server) = fixture.start_actix_web();
    fixture.check_shutdown_after_disconnect(address).await;
    server.stop(false).await;
}

#[actix_web::test]
async fn stopping_actix_web_inside_a_locked_body_releases_the_lock() {
    let fixture = Fixture::new();
    let (address, server) = fixture.start_actix_web();
    let _connection = send_request(address).await;
    fixture.wait_for_body_start().await;
    server.stop(false).await;
    let _guard = acquire_with_wait(&fixture.other_client, "pay_7").await;
    assert_eq!(fixture.completed_count.load(SeqCst), 0);
}

/// Sends a request to the router, and drops its future inside the body, as a timeout layer does.
async fn drop_request_inside_body(fixture: &Arc<Fixture>) {
    let request = Request::post("/pay/7").body(Body::empty()).unwrap();
    tokio::select! {
        response = fixture.client.scope(fixture.build_axum_router().oneshot(request)) => {
            panic!("unexpected response: {response:?}")
        }
        () = fixture.wait_for_body_start() => {}
    }
}

#[tokio::test]
async fn an_outer_timeout_does_not_cancel_a_locked_body() {
    let fixture = Fixture::new();
    drop_request_inside_body(&fixture).await;
    fixture.assert_body_completes_under_its_lock().await;
}

#[tokio::test]
async fn a_handler_does_not_outlive_a_lock_that_encloses_the_layer() {
    let fixture = Fixture::new();
    fixture.client.lock("tenant").run(drop_request_inside_body(&fixture)).await.unwrap();
    let _guard = acquire_with_wait(&fixture.other_client, "pay_7").await;
    assert_eq!(fixture.completed_count.load(SeqCst), 0);
}
