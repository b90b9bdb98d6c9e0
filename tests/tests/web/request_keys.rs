//! Requests that encode one value in different ways give the same key, or `InvalidKey`.

use actix_web::middleware::NormalizePath;
use actix_web::test::{self, TestRequest};
use actix_web::{App, web};
use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::routing::post;
use redislock_core::{LockError, current, redis_lock, testing};
use tower::ServiceExt;

/// Returns the key's `id` part, or the status and text of the error.
async fn get_segment_part() -> String {
    // The constant part keeps an empty `id` from being refused.
    #[redis_lock("o")]
    #[lock_request(path = "id")]
    async fn get_key(#[lock_param] _shop: &str) -> Result<String, LockError> {
        Ok(current().unwrap().key().to_owned())
    }
    format_part(get_key("s").await)
}

async fn get_parameter_part() -> String {
    #[redis_lock("o")]
    #[lock_request("id")]
    async fn get_key(#[lock_param] _shop: &str) -> Result<String, LockError> {
        Ok(current().unwrap().key().to_owned())
    }
    format_part(get_key("s").await)
}

fn format_part(key: Result<String, LockError>) -> String {
    match key {
        Ok(key) => format!("[{}]", &key["REDIS_LOCK_o_".len()..key.len() - "_s".len()]),
        Err(error) => format!("{} {error}", error.http_status()),
    }
}

#[track_caller]
fn assert_all_contain(results: &[(&str, String, &str)]) {
    let mismatches: Vec<_> =
        results.iter().filter(|(_, actual, expected)| !actual.contains(expected)).collect();
    assert!(mismatches.is_empty(), "(input, actual, expected): {mismatches:#?}");
}

#[actix_web::test]
async fn actix_web_segments_match_the_handler_or_are_refused() {
    let layer = redislock_core::actix_web::LockRequestLayer::new();
    let route = || web::post().to(get_segment_part);
    let app = App::new()
        .route("/orders/{id}", route())
        .route("/static", route())
        .service(web::scope("/shops/{id}").route("/close", route()))
        .service(web::scope("/users/{id}").route("/orders/{id}", route()))
        .service(web::resource(["/first/{id}", "/second/{id}"]).route(route()))
        .route("/shadowed/{slug}", web::get().to(get_segment_part))
        .route("/shadowed/{id}", route())
        .route("/wrapped/{id}/{other}", web::get().to(get_segment_part))
        .service(web::resource("/wrapped/{other}/{id}").wrap(layer).route(route()))
        .service(web::resource("/wrapped").wrap(layer).route(route()))
        .wrap(NormalizePath::trim())
        .wrap(layer);
    let (app, client) = (test::init_service(app).await, testing::client());
    let mut results = Vec::new();
    for (uri, expected) in [
        ("/orders/7", "[7]"),
        ("/%6Frders/7", "[7]"),
        ("/orders/%37", "[7]"),
        ("/orders/%2537", "[%2537]"),
        ("/shops/7/cl%6Fse", "[7]"),
        ("/orders//7/", "Resource::wrap"),
        ("/second/7", "Resource::wrap"),
        ("/shadowed/7", "Resource::wrap"),
        ("/users/1/orders/7", "Resource::wrap"),
        ("/static", "Resource::wrap"),
        ("/wrapped/1/7", "[7]"),
        ("/wr%61pped//1/7/", "[7]"),
        ("/wrapped", "[]"),
    ] {
        let request = TestRequest::post().uri(uri).to_request();
        let body = client.scope(test::call_and_read_body(&app, request)).await;
        results.push((uri, String::from_utf8(body.into()).unwrap(), expected));
    }
    assert_all_contain(&results);
}

#[actix_web::test]
async fn actix_web_form_parameters_match_the_handler_or_are_refused() {
    let layer = redislock_core::actix_web::LockRequestLayer::new();
    let app = App::new().route("/", web::post().to(get_parameter_part)).wrap(layer);
    let (app, client) = (test::init_service(app).await, testing::client());
    let mut results = Vec::new();
    for (charset, body, expected) in [
        ("utf-8", &b"id=%C3%A9"[..], "[é]"),
        ("ISO-8859-1", b"id=7&name=Jos\xE9", "[7]"),
        ("GBK", b"id=7&name=%C0%EE", "[7]"),
        ("ISO-8859-1", b"id=\xE9", "400 "),
        ("ISO-8859-1", b"id=%E9", "400 "),
        ("ISO-8859-1", b"id=%C3%A9", "400 "),
        ("UTF-16LE", b"i\0d\0=\x007\0", "400 "),
        ("ISO-2022-JP", b"id=\x1B(B7", "400 "),
    ] {
        let content_type = format!("application/x-www-form-urlencoded; charset={charset}");
        let request = TestRequest::post().insert_header(("content-type", content_type));
        let request = request.set_payload(body).to_request();
        let body = client.scope(test::call_and_read_body(&app, request)).await;
        results.push((charset, String::from_utf8(body.into()).unwrap(), expected));
    }
    assert_all_contain(&results);
}

#[tokio::test]
async fn axum_segments_match_the_handler_or_are_refused() {
    let layer = redislock_core::axum::LockRequestLayer::new();
    let orders = || Router::new().route("/orders/{id}", post(get_segment_part));
    let app = orders()
        .route("/static", post(get_segment_part))
        .nest("/nested", orders())
        .nest("/users/{id}", orders())
        .nest_service("/service", orders())
        .nest_service("/layered", orders().layer(layer))
        .fallback_service(Router::new().route("/fallback/{id}", post(get_segment_part)))
        .layer(layer);
    let (client, mut results) = (testing::client(), Vec::new());
    for (uri, expected) in [
        ("/orders/%37", "[7]"),
        ("/orders/%FF", "400 "),
        ("/static", "[]"),
        ("/nested/orders/7", "[7]"),
        ("/users/1/orders/7", "given twice"),
        ("/service/orders/7", "Router::layer"),
        ("/fallback/7", "Router::layer"),
        ("/layered/orders/7", "[7]"),
    ] {
        let request = Request::post(uri).body(Body::empty()).unwrap();
        let response = client.scope(app.clone().oneshot(request)).await.unwrap();
        let body = to_bytes(response.into_body(), usize::MAX).await.unwrap();
        results.push((uri, String::from_utf8(body.into()).unwrap(), expected));
    }
    assert_all_contain(&results);
}
