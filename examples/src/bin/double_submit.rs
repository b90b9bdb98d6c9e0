//! An axum service that charges once for each idempotency key, and shuts down gracefully.

use std::process;
use std::time::Duration;

use axum::routing::post;
use axum::{Form, Router};
use redislock_core::axum::LockRequestLayer;
use redislock_core::{LockError, default_client, redis_lock};
use serde::Deserialize;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

#[derive(Deserialize)]
struct Payment {
    cents: u64,
}

/// A duplicate waits for the first request and gets its receipt, also a day later. The same key
/// with another amount gets 422, and a request without the header gets 400.
#[redis_lock("payment", once = "24h", fingerprint = payment.cents, blocked, timeout = "30s")]
#[lock_request(header = "Idempotency-Key")]
async fn submit_payment(Form(payment): Form<Payment>) -> Result<String, LockError> {
    tokio::time::sleep(Duration::from_millis(50)).await; // Stands for the payment gateway.
    let receipt = format!("process {} charged {} cents", process::id(), payment.cents);
    println!("{receipt}");
    Ok(receipt)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let client = default_client()?;
    client.check().await?;
    let app = Router::new().route("/payments", post(submit_payment)).layer(LockRequestLayer::new());

    let mut terminate = signal(SignalKind::terminate())?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/payments", listener.local_addr()?);
    println!("Run this twice: curl -H 'Idempotency-Key: a1' -d cents=1999 {url}");

    // Drain the requests first: after `shutdown`, one that has no lock yet would get 503.
    let wait_for_signal = async move { terminate.recv().await.unwrap_or_default() };
    axum::serve(listener, app).with_graceful_shutdown(wait_for_signal).await?;
    // This waits for the payments whose HTTP client has disconnected.
    client.shutdown(Duration::from_secs(20)).await;
    Ok(())
}
