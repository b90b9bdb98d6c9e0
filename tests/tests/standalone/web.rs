//! `#[lock_request]` through axum and actix-web.

use std::collections::HashMap;
use std::convert::Infallible;

use axum::Router;
use axum::body::{Body, Bytes, to_bytes};
use axum::extract::Request;
use axum::routing::post;
use futures_util::stream;
use redislock_core::{LockClient, LockError, current, lock_request, redis_lock, testing};
use redislock_tests::*;
use tokio::sync::Notify;
use tower::ServiceExt;

const FORM: (&str, &str) = ("content-type", "application/x-www-form-urlencoded; charset=UTF-8");
const FORM_LIMIT: usize = 64;

type Headers = &'static [(&'static str, &'static str)];

async fn send_axum_request(
    app: &Router,
    client: &LockClient,
    uri: &str,
    headers: Headers,
    body: Body,
) -> (u16, String) {
    let request = headers
        .iter()
        .fold(Request::post(uri), |builder, (name, value)| builder.header(*name, *value));
    let response = client.scope(app.clone().oneshot(request.body(body).unwrap())).await.unwrap();
    let status = response.status().as_u16();
    (
        status,
        String::from_utf8(to_bytes(response.into_body(), usize::MAX).await.unwrap().into())
            .unwrap(),
    )
}

#[tokio::test]
async fn the_key_is_prefix_value_request_arguments_and_suffix() {
    static BODY_DONE: Notify = Notify::const_new();

    #[redis_lock(
        value = "Test_Method",
        suffix = "Suf",
        blocked = true,
        timeout = 1000,
        error = "加锁失败，请重试！"
    )]
    #[lock_request("arg1", "arg2")]
    async fn run_locked(
        #[lock_param] param1: &str,
        #[lock_param("name")] param2: &HashMap<String, String>,
    ) -> Result<(), LockError> {
        BODY_DONE.notified().await;
        Ok(())
    }

    let handler =
        async || run_locked("param1", &HashMap::from([("name".into(), "name".into())])).await;
    let app = Router::new()
        .route("/", post(handler))
        .layer(redislock_core::axum::LockRequestLayer::new());
    let server = Server::start();
    let (client, other_client) = (server.client(), server.client());
    for (uri, headers, body) in
        [("/?arg2=arg2&arg1=arg1", &[][..], ""), ("/", &[FORM], "arg1=arg1&arg2=arg2")]
    {
        let second = async {
            wait_until("the first request holds the lock", async || {
                !server.list_lock_keys().is_empty()
            })
            .await;
            let key = "REDIS_LOCK_Test_Method_arg1_arg2_param1_name_Suf";
            assert_eq!(server.list_lock_keys(), [key]);
            assert!((89_000..=90_000).contains(&server.query::<u64>(&format!("PTTL {key}"))));
            let (response, elapsed) =
                measure_duration(send_axum_request(&app, &other_client, uri, headers, body.into()))
                    .await;
            assert_eq!(response, (409, "加锁失败，请重试！".into()));
            assert!((ms(1000)..ms(1500)).contains(&elapsed), "{elapsed:?}");
            BODY_DONE.notify_one();
        };
        let (first, ()) =
            tokio::join!(send_axum_request(&app, &client, uri, headers, body.into()), second);
        assert_eq!(first.0, 200);
    }
}

#[redis_lock("o")]
#[lock_request("a", header = "Idempotency-Key", path = "id")]
async fn echo_body(body: String) -> Result<String, LockError> {
    Ok(format!("{} {body}", current().unwrap().key()))
}

#[lock_request("a", required)]
#[redis_lock]
async fn require_parameter() -> Result<String, LockError> {
    Ok(String::new())
}

const INVALID_KEY_MESSAGE: &str = "A value that identifies the resource is missing or invalid.";
const OVERSIZED_FORM: &str = "a=123456789012345678901234567890123456789012345678901234567890123";

/// A URI, headers and a body, and the status and text of the response.
const CASES: [(&str, Headers, &str, u16, &str); 10] = [
    ("/o/7?a=x+%C3%A9", &[("idempotency-key", "k_1")], "", 200, "REDIS_LOCK_o_x é_k%5F1_7 "),
    ("/o/a%20b%2Fc%25", &[], "", 200, "REDIS_LOCK_o___a b/c% "),
    ("/o/7", &[FORM], "b=2&a=1", 200, "REDIS_LOCK_o_1__7 b=2&a=1"),
    ("/o/7?a=1", &[FORM], "a=1", 200, "REDIS_LOCK_o_1__7 a=1"),
    ("/o/7", &[("content-type", "text/plain")], "a=1", 200, "REDIS_LOCK_o___7 a=1"),
    ("/o/7?a=2", &[FORM], "a=1", 400, INVALID_KEY_MESSAGE),
    ("/o/7", &[("idempotency-key", "1"), ("idempotency-key", "2")], "", 400, INVALID_KEY_MESSAGE),
    ("/required?b=1", &[], "", 400, INVALID_KEY_MESSAGE),
    ("/o/7", &[FORM], OVERSIZED_FORM, 413, "The form is larger than 64 bytes."),
    ("/o/held", &[], "", 409, "The lock has been occupied."),
];

fn build_axum_app() -> Router {
    let routes =
        Router::new().route("/o/{id}", post(echo_body)).route("/required", post(require_parameter));
    let layer = redislock_core::axum::LockRequestLayer::new().form_limit(FORM_LIMIT);
    routes.route("/unread", post(async || "unread")).layer(layer)
}

#[tokio::test]
async fn axum_reads_every_source() {
    let client = testing::client();
    let _guard = client.lock("o___held").await.unwrap();
    for (uri, headers, body, status, text) in CASES {
        let response =
            send_axum_request(&build_axum_app(), &client, uri, headers, body.into()).await;
        assert_eq!(response, (status, text.into()), "{uri}");
    }
}

#[actix_web::test]
async fn actix_web_reads_every_source() {
    use actix_web::{App, test, web};
    let client = testing::client();
    let _guard = client.lock("o___held").await.unwrap();
    let layer = redislock_core::actix_web::LockRequestLayer::new().form_limit(FORM_LIMIT);
    let routes = App::new()
        .route("/o/{id}", web::post().to(echo_body))
        .route("/required", web::post().to(require_parameter));
    let app = test::init_service(routes.wrap(layer)).await;
    for (uri, headers, body, status, text) in CASES {
        let request = test::TestRequest::post().uri(uri).set_payload(body);
        let request =
            headers.iter().fold(request, |builder, header| builder.append_header(*header));
        let response = client.scope(test::call_service(&app, request.to_request())).await;
        assert_eq!(response.status(), status, "{uri}");
        assert_eq!(test::read_body(response).await, text, "{uri}");
    }
}

#[tokio::test]
async fn an_infinite_form_is_refused_and_no_other_body_is_read() {
    let create_infinite_body =
        || Body::from_stream(stream::repeat(Ok::<_, Infallible>(Bytes::from("a"))));
    let (app, client) = (build_axum_app(), testing::client());
    assert_eq!(
        send_axum_request(&app, &client, "/unread", &[FORM], create_infinite_body()).await.0,
        413
    );
    assert_eq!(
        send_axum_request(&app, &client, "/unread", &[], create_infinite_body()).await.0,
        200
    );
}
