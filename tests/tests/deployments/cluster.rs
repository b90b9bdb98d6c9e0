//! Shards and slots.

use std::fs;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use redislock_tests::*;
use tempfile::TempDir;

#[tokio::test]
async fn keys_spread_over_the_shards_from_one_standalone_url() {
    let stack = Stack::new(Deployment::Cluster, false, "user app on >pw ~* +@all -info -cluster");
    let address = format!("127.0.0.1:{}", stack.servers[0].port);
    let keys = || (0..60).map(|n| format!("key{n}"));
    for url in [format!("redis://{address}"), format!("redis://app:pw@{address}")] {
        // Without INFO no protection can be verified.
        let client = create_client_with(&url, |config| {
            (config.allow_eviction, config.replicas) = (true, 0.into());
            config.restart_grace = ms(0).into();
        });
        let guard = client.lock_all(keys()).await.unwrap();
        assert!(stack.servers[..3].iter().all(|shard| shard.list_lock_keys().len() >= 10));
        assert_eq!(stack.client().list("key*").await.unwrap().len(), 60);
        assert_busy(stack.client().lock("key7").await);
        guard.unlock().await.unwrap();
    }
}

#[tokio::test]
async fn a_slot_migrates_under_a_held_lock() {
    let stack = Stack::start(Deployment::Cluster);
    let (client, competitor) = (stack.client(), stack.client());
    let guard = client.lock("k").live_time(ms(1500)).await.unwrap();
    let (before, token) = (stack.find_primary(guard.key()), guard.token());
    stack.migrate(guard.key(), || {
        assert_busy(competitor.lock("k").wait(ms(1600)).acquire_blocking())
    });
    assert_ne!(stack.find_primary(guard.key()), before);
    assert_busy(competitor.lock("k").wait(ms(1600)).await);
    guard.unlock().await.unwrap();
    assert!(acquire_with_wait(&competitor, "k").await.token() > token);
}

#[tokio::test]
async fn a_dead_seed_and_a_dead_replica_do_not_stop_calls() {
    let stack = Stack::start(Deployment::Cluster);
    let replica = stack.find_replicas(stack.find_primary("REDIS_LOCK_k"))[0];
    let seeds = [replica, 0].into_iter().map(|index| stack.get_public_port(index));
    stack.servers[replica].kill();
    acquire_with_wait(&client(&stack.build_url_with_ports(seeds)), "k")
        .await
        .unlock()
        .await
        .unwrap();
}

#[tokio::test]
async fn a_migrated_lock_is_kept_only_if_the_new_shard_confirms_it() {
    let stack = Stack::start_with_proxies(Deployment::Cluster);
    // Valkey refuses to move a slot while a replica is stalled, so there the replicas are killed.
    let is_valkey = !stack.servers[0].info("valkey_version").is_empty();
    let client = if is_valkey {
        stack.create_client_with(|config| config.replicas = 1.into())
    } else {
        stack.client()
    };
    let guard = client.lock("k").wait(SHORT_TIMEOUT).await.unwrap();
    stack.migrate(guard.key(), || {});
    assert!(tokio::time::timeout(ms(3000), guard.lost()).await.is_err());

    if is_valkey {
        stack.servers[3..].iter().for_each(Server::kill);
        stack.proxies[3..].iter().for_each(Proxy::close_connections);
        wait_until_blocking("the replicas have detached", || {
            stack.servers[..3].iter().all(|server| server.info("connected_slaves") == "0")
        });
    } else {
        stack.proxies.iter().for_each(Proxy::stall_replication);
    }
    stack.migrate(guard.key(), || {});
    tokio::time::timeout(ms(5000), guard.lost()).await.expect("no replica has the lock");
    if is_valkey {
        return;
    }
    let target = stack.find_primary(guard.key());
    stack.servers[target].kill();
    stack.proxies[target].close_connections();
    let next = stack.client().lock("k").wait(WAIT_TIMEOUT).await.unwrap();
    assert!(next.token() > guard.token());
}

#[tokio::test]
async fn a_new_lock_in_a_migrating_slot_gets_an_error_that_names_the_migration() {
    let stack = Stack::start(Deployment::Cluster);
    let client = stack.client();
    let guard = acquire_with_wait(&client, "{a}held").await;
    stack.migrate(guard.key(), || {
        assert_error(client.lock("{a}new").acquire_blocking(), 503, "slot is migrating");
    });
    acquire_with_wait(&client, "{a}new").await.unlock().await.unwrap();
    guard.unlock().await.unwrap();
}

#[tokio::test]
async fn list_and_check_name_the_cluster_subcommands_that_they_need() {
    let users = "user denied on >pw ~* &* +@all -cluster\n\
                 user allowed on >pw ~* &* +@all -cluster +cluster|nodes +cluster|slots\n\
                 user no-asking on >pw ~* &* +@all -asking";
    let stack = Stack::new(Deployment::Cluster, false, users);
    let [denied, allowed, no_asking] = ["denied", "allowed", "no-asking"]
        .map(|user| client(&stack.url().replace("//", &format!("//{user}:pw@"))));
    let _guard =
        denied.lock_all((0..60).map(|n| format!("key{n}"))).wait(SHORT_TIMEOUT).await.unwrap();
    assert_error(denied.list("*").await, 500, "+cluster|nodes +cluster|slots");
    assert_error(denied.check().await, 500, "+cluster|nodes +cluster|slots");
    assert_error(no_asking.check().await, 500, "+asking");
    assert_eq!(allowed.list("*").await.unwrap().len(), 60);
    assert_eq!(allowed.check().await.unwrap().servers.len(), 3);
}

/// Starts a cluster of one node, whose version has the endpoint options of Redis 7.
fn start_single_node(server_config: &str) -> Server {
    let server = Server::start_with_field_ttl(&format!("cluster-enabled yes\n{server_config}"));
    server.run("CLUSTER ADDSLOTSRANGE 0 16383");
    server
}

fn wait_for_cluster(server: &Server) {
    let is_up = || server.query::<String>("CLUSTER INFO").contains("cluster_state:ok");
    wait_until_blocking("the cluster is up", is_up);
}

#[tokio::test]
async fn the_client_connects_to_the_endpoint_type_that_the_cluster_prefers() {
    // The servers do not listen on 127.0.0.2.
    let cases = [
        ("ip", "127.0.0.1", "127.0.0.2"),
        ("unknown-endpoint", "127.0.0.2", "\"\""),
        ("hostname", "127.0.0.2", "localhost"),
        ("hostname", "127.0.0.1", "\"\""),
    ];
    let servers = cases.map(|(preference, ip, hostname)| {
        start_single_node(&format!(
            "cluster-preferred-endpoint-type {preference}\ncluster-announce-ip {ip}\n\
             cluster-announce-hostname {hostname}"
        ))
    });
    for (server, case) in servers.iter().zip(cases) {
        wait_for_cluster(server);
        let result = server.client().lock("k").run(async {}).await;
        assert_eq!(result, Ok(()), "{case:?}");
    }
}

#[tokio::test]
async fn tls_accepts_the_name_in_the_url_from_nodes_that_are_listed_by_address() {
    let mut parameters = CertificateParams::default();
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    parameters.distinguished_name.push(rcgen::DnType::CommonName, "authority");
    let authority = CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap();
    let (directory, key) = (TempDir::new().unwrap(), KeyPair::generate().unwrap());
    let parameters = CertificateParams::new(["localhost".to_owned()]).unwrap();
    let [ca_file, cert_file, key_file] = ["ca", "cert", "key"].map(|it| directory.path().join(it));
    fs::write(&ca_file, authority.pem()).unwrap();
    fs::write(&cert_file, parameters.signed_by(&key, &authority).unwrap().pem()).unwrap();
    fs::write(&key_file, key.serialize_pem()).unwrap();
    let server = Server::with(&format!(
        "port 0\ntls-port {{port}}\ntls-auth-clients no\ntls-cluster yes\ncluster-enabled yes\n\
         cluster-announce-ip 127.0.0.1\ntls-ca-cert-file {ca_file:?}\n\
         tls-cert-file {cert_file:?}\ntls-key-file {key_file:?}"
    ));
    let slots: Vec<_> = (0..16384).map(|slot| slot.to_string()).collect();
    server.run(&format!("CLUSTER ADDSLOTS {}", slots.join(" ")));
    wait_for_cluster(&server);
    let connect = |host: &str| {
        let url = format!("rediss+cluster://{host}:{}", server.port);
        create_client_with(&url, |config| config.tls.ca_file = Some(ca_file.clone()))
    };
    connect("localhost").lock("k").run(async {}).await.unwrap();
    assert_error(connect("127.0.0.1").lock("k").await, 503, "certificate");
}

#[tokio::test]
async fn the_restart_grace_outlasts_the_two_seconds_in_which_a_primary_rejects_writes() {
    let server = Server::with("cluster-enabled yes");
    let slots: Vec<_> = (0..16384).map(|slot| slot.to_string()).collect();
    server.run(&format!("CLUSTER ADDSLOTS {}", slots.join(" ")));
    wait_until_blocking("the cluster is up", || server.try_call::<()>(&["DEL", "k"]).is_ok());
    let (holder, rival) = (server.client(), server.client());
    let guard = acquire_with_wait(&holder, "held").await;
    assert_busy(rival.lock("held").await);
    let restart = async {
        server.restart();
        acquire_with_wait(&rival, "free").await
    };
    let (_free_guard, elapsed) = measure_duration(restart).await;
    assert!(elapsed >= ms(4000), "{elapsed:?}");
    assert_busy(rival.lock("held").await);
    guard.unlock().await.unwrap();
}
