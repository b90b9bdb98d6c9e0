//! What the axum layer adds to a request.

use std::time::Instant;

use axum::Router;
use axum::extract::Request;
use axum::routing::post;
use redislock_core::axum::LockRequestLayer;
use tower::ServiceExt;

use crate::measure::{compute_median, create_runtime};

async fn micros_per_request(app: &Router, headers: usize, form: &'static str) -> f64 {
    const REQUESTS: u32 = 20_000;
    let mut template = Request::post("/orders/7?id=1");
    for index in 0..headers {
        template = template.header(format!("x-header-{index}"), "a value of a usual length");
    }
    if !form.is_empty() {
        template = template.header("content-type", "application/x-www-form-urlencoded");
    }
    let template = template.body(()).unwrap();
    let started = Instant::now();
    for _ in 0..REQUESTS {
        let request = template.clone().map(|()| axum::body::Body::from(form));
        assert_eq!(app.clone().oneshot(request).await.unwrap().status(), 200);
    }
    started.elapsed().as_secs_f64() * 1e6 / f64::from(REQUESTS)
}

pub fn print_table() {
    let bare = Router::new().route("/orders/{id}", post(async || ()));
    let apps = [bare.clone(), bare.layer(LockRequestLayer::new())].map(|app| app.with_state(()));
    println!("| request | the layer adds, µs |\n|---|--:|");
    let form = "a=1&".repeat(16 * 1024).leak();
    for (title, headers, form) in
        [("5 headers", 5, ""), ("50 headers", 50, ""), ("a 64 KiB form", 5, form)]
    {
        let time = |app| create_runtime().block_on(micros_per_request(app, headers, form));
        println!(
            "| {title} | {:.2} |",
            compute_median((0..5).map(|_| time(&apps[1]) - time(&apps[0])))
        );
    }
}
