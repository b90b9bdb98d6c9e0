//! A webhook endpoint that records each event once, although its sender delivers at least once.

use std::env;
use std::time::Duration;

use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::Result;
use axum::routing::post;
use redis::aio::MultiplexedConnection;
use redis::{AsyncTypedCommands, Client};
use redislock_core::axum::LockRequestLayer;
use redislock_core::{default_client, redis_lock};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

/// Only `Ok` is stored, so the retry of a failed delivery runs. A duplicate of a running delivery
/// gets 409 and not 200, since that delivery may still fail.
#[redis_lock("event", once = "72h")]
async fn receive_event(
    State(mut database): State<MultiplexedConnection>,
    #[lock_param] Path(event_id): Path<String>,
) -> Result<()> {
    database.rpush("demo-events", event_id).await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let redis = Client::open(env::var("REDIS_LOCK_URL")?)?;
    let app = Router::new()
        .route("/events/{event_id}", post(receive_event))
        .layer(LockRequestLayer::new()) // A delivery continues if its sender disconnects.
        .with_state(redis.get_multiplexed_async_connection().await?);

    let mut terminate = signal(SignalKind::terminate())?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    println!("Run this twice: curl -i -X POST http://{}/events/e1", listener.local_addr()?);
    let wait_for_signal = async move { terminate.recv().await.unwrap_or_default() };
    axum::serve(listener, app).with_graceful_shutdown(wait_for_signal).await?;
    default_client()?.shutdown(Duration::from_secs(20)).await;
    Ok(())
}
