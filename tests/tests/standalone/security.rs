//! TLS, users, rotating credentials and Unix sockets.

use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use redislock_core::{Config, Credentials, CredentialsProvider};
use redislock_tests::*;
use tempfile::TempDir;

/// Writes `ca.crt`, and a certificate for 127.0.0.1 that it signed as `leaf.crt` and `leaf.key`.
fn write_certificates(directory: &Path) {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(rcgen::DnType::CommonName, "test authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let leaf = CertificateParams::new(["127.0.0.1".to_owned()])
        .unwrap()
        .signed_by(&key, &authority)
        .unwrap();
    for (name, pem) in
        [("ca.crt", authority.pem()), ("leaf.crt", leaf.pem()), ("leaf.key", key.serialize_pem())]
    {
        fs::write(directory.join(name), pem).unwrap();
    }
}

#[tokio::test]
async fn tls_verifies_the_server_and_presents_a_client_certificate() {
    let directory = TempDir::new().unwrap();
    write_certificates(directory.path());
    let [ca, cert, key] =
        ["ca.crt", "leaf.crt", "leaf.key"].map(|name| directory.path().join(name));
    let server = Server::with(&format!(
        "port 0\ntls-port {{port}}\ntls-ca-cert-file {ca:?}\ntls-cert-file {cert:?}\ntls-key-file {key:?}"
    ));
    let url = format!("rediss://127.0.0.1:{}", server.port);
    let set_ca_file = |config: &mut Config| config.tls.ca_file = Some(ca.clone());
    let set_client_certificate = |config: &mut Config| {
        (config.tls.cert_file, config.tls.key_file) = (Some(cert.clone()), Some(key.clone()));
    };
    let set_all_tls_files =
        |config: &mut Config| (set_ca_file(config), set_client_certificate(config)).0;

    let client = create_client_with(&url, set_all_tls_files);
    assert_eq!(client.check().await.unwrap().warnings, [""; 0]);
    for _ in 0..20 {
        client.lock("k").run(async {}).await.unwrap();
        client.lock("k").run_blocking(|| ()).unwrap();
    }
    assert_error(
        create_client_with(&url, set_client_certificate).lock("k").await,
        503,
        "certificate",
    );
    assert_error(create_client_with(&url, set_ca_file).lock("k").await, 503, "127.0.0.1");
    let other_name = url.replace("127.0.0.1", "localhost");
    assert_error(
        create_client_with(&other_name, set_all_tls_files).lock("k").await,
        503,
        "certificate",
    );
    fs::remove_file(&ca).unwrap();
    assert_error(create_client_with(&url, set_all_tls_files).lock("k").await, 500, "tls.ca_file");
}

#[tokio::test]
async fn rotated_credentials_are_reloaded_while_a_lock_is_held() {
    let server = Server::with("user app on >first ~* &* +@all");
    let (file, secret) = (server.file("password"), Arc::new(Mutex::new("first")));
    fs::write(&file, "first\n").unwrap();
    let from_file = create_client_with(&server.url(), |config| {
        (config.username, config.password_file) = (Some("app".into()), Some(file.clone()));
    });
    let current = secret.clone();
    let fetch = move || std::future::ready(Ok(Credentials::new("app", *current.lock().unwrap())));
    let from_code = create_client_with(&server.url(), |it| {
        it.credentials = Some(CredentialsProvider::new(fetch))
    });
    let first = from_file.lock("a").live_time(ms(1200)).await.unwrap();
    let second = from_code.lock("b").live_time(ms(1200)).await.unwrap();

    fs::write(&file, "second\n").unwrap();
    *secret.lock().unwrap() = "second";
    server.run("ACL SETUSER app resetpass >second");
    assert!(server.query::<u32>("CLIENT KILL USER app") >= 2);
    assert_busy(server.client().lock("a").wait(ms(2400)).await);
    assert_eq!((first.unlock().await, second.unlock().await), (Ok(()), Ok(())));
}

#[tokio::test]
async fn every_url_form_of_a_server_addresses_the_same_lock() {
    let server = Server::with("user a@b on >p/w@: ~* &* +@all");
    let (port, _guard) = (server.port, server.client().lock("k").await.unwrap());
    for url in [
        format!("unix://{}", server.socket().display()),
        format!(" Valkey://LOCALHOST:{port}/0 "),
        format!("redis://a%40b:p%2Fw%40%3A@127.0.0.1:{port}/"),
    ] {
        assert_busy(client(&url).lock("k").await);
    }
    client(&format!("{}/3", server.url())).check().await.unwrap();
}
