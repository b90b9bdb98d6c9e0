//! An error at connection time names its cause and the setting to change.

use std::fs;

use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, date_time_ymd};
use redislock_core::LockClient;
use redislock_tests::*;
use tempfile::TempDir;

/// A TLS server whose certificate is its own authority and names no host.
pub struct SelfSignedServer {
    server: Server,
    directory: TempDir,
}

impl SelfSignedServer {
    pub fn start(expiry_year: i32) -> Self {
        let (directory, key) = (TempDir::new().unwrap(), KeyPair::generate().unwrap());
        let mut parameters = CertificateParams::default();
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        parameters.not_after = date_time_ymd(expiry_year, 1, 1);
        let [cert_file, key_file] = ["cert", "key"].map(|name| directory.path().join(name));
        fs::write(&cert_file, parameters.self_signed(&key).unwrap().pem()).unwrap();
        fs::write(&key_file, key.serialize_pem()).unwrap();
        let server = Server::with(&format!(
            "port 0\ntls-port {{port}}\ntls-auth-clients no\ntls-cert-file {cert_file:?}\n\
             tls-key-file {key_file:?}"
        ));
        Self { server, directory }
    }

    /// Returns a client of `port` whose `tls.ca_file` is this server's certificate.
    pub fn create_trusting_client(&self, port: Option<u16>) -> LockClient {
        let url = format!("rediss://127.0.0.1:{}", port.unwrap_or(self.server.port));
        create_client_with(&url, |it| it.tls.ca_file = Some(self.directory.path().join("cert")))
    }
}

#[tokio::test]
async fn a_self_signed_certificate_is_trusted_only_as_itself_and_until_it_expires() {
    let [trusted, other, expired] = [4000, 4000, 2001].map(SelfSignedServer::start);
    drop(trusted.create_trusting_client(None).lock("k").await.unwrap());
    let misdirected = trusted.create_trusting_client(Some(other.server.port));
    assert_error(misdirected.lock("k").await, 503, "tls.ca_file");
    assert_error(expired.create_trusting_client(None).lock("k").await, 503, "expired");
}

#[tokio::test]
async fn a_scheme_that_does_not_match_the_port_is_named() {
    let (tls, plaintext) = (SelfSignedServer::start(4000), Server::start());
    assert_error(tls.server.client().lock("k").await, 503, "use rediss://");
    let client = tls.create_trusting_client(Some(plaintext.port));
    assert_error(client.lock("k").await, 503, "use redis://");
}

#[tokio::test]
async fn a_sentinel_and_its_password_are_named() {
    let primary = Server::start();
    let monitor = format!("sentinel monitor main 127.0.0.1 {} 1", primary.port);
    assert_error(Server::with(&monitor).client().lock("k").await, 500, "redis+sentinel://");

    let sentinel = Server::with(&format!("requirepass watch\n{monitor}"));
    let url = format!("redis+sentinel://:watch@127.0.0.1:{}/main", sentinel.port);
    assert_error(client(&url).lock("k").await, 503, "set sentinel_password");
}

#[tokio::test]
async fn a_missing_database_and_a_wrong_password_are_named() {
    let server = Server::start();
    assert_error(client(&format!("{}/99", server.url())).lock("k").await, 500, "database 99");
    let url = format!("redis://nobody:pw@127.0.0.1:{}", server.port);
    assert_error(client(&url).lock("k").await, 503, "check password");
}

#[tokio::test]
async fn a_server_at_maxclients_is_named() {
    let server = Server::start();
    let mut occupant = redis::Client::open(server.url()).unwrap().get_connection().unwrap();
    redis::cmd("CONFIG").arg(&["SET", "maxclients", "1"]).exec(&mut occupant).unwrap();
    assert_error(server.client().lock("k").await, 503, "maxclients");
}

#[tokio::test]
async fn every_stall_names_the_address() {
    let server = Server::start();
    let used = server.client();
    for _ in 0..20 {
        used.lock("k").run(async {}).await.unwrap();
        used.lock("k").run_blocking(|| ()).unwrap();
    }
    server.freeze();
    let address = format!("127.0.0.1:{}", server.port);
    assert_error(used.lock("a").acquire_blocking(), 503, &address);
    assert_error(used.lock("b").await, 503, &address);
    assert_error(server.client().lock("c").await, 503, &address);
}
