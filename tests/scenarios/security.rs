//! TLS, mutual TLS, SASL and ACLs, on a real broker.

use std::process::Command;
use std::sync::LazyLock;
use std::time::SystemTime;

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use tempfile::TempDir;
use weirline::{Engine, OAuthToken};
use weirline_testkit::{Cluster, ClusterOptions, Message, Process, unique, wait_until};

use crate::rig::*;

const PASSWORD: &str = "hunter2-right";
const CERTIFICATES: &str = "
    new() { openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -keyout $1.key -out $1.crt -subj /CN=$1 $2; }
    new ca; new stranger; new client '-CA ca.crt -CAkey ca.key'
    new broker '-CA ca.crt -CAkey ca.key -addext subjectAltName=IP:127.0.0.1'
    cat broker.key broker.crt >broker.pem";

/// The test's own clients, `admin` and the certificate `client` may do anything.
static SECURED: LazyLock<(Cluster, TempDir)> = LazyLock::new(|| {
    let folder = TempDir::new().unwrap();
    assert!(
        Command::new("sh")
            .args(["-ec", CERTIFICATES])
            .current_dir(&folder)
            .output()
            .unwrap()
            .status
            .success()
    );
    let (at, module) =
        (folder.path().display(), "sasl.jaas.config=org.apache.kafka.common.security");
    let settings = format!(
        "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
         super.users=User:ANONYMOUS;User:admin;User:CN=client
         ssl.keystore.type=PEM\nssl.keystore.location={at}/broker.pem
         ssl.truststore.type=PEM\nssl.truststore.location={at}/ca.crt
         listener.name.mutual.ssl.client.auth=required
         sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-512,OAUTHBEARER
         listener.name.sasl.plain.{module}.plain.PlainLoginModule required user_admin=\"{PASSWORD}\" user_billing=\"{PASSWORD}\";
         listener.name.sasl.scram-sha-512.{module}.scram.ScramLoginModule required;
         listener.name.sasl.oauthbearer.{module}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub=\"admin\";
         listener.name.sasl.oauthbearer.connections.max.reauth.ms=60000"
    );
    let options = ClusterOptions {
        settings: vec![settings],
        listeners: vec![("TLS", "SSL"), ("MUTUAL", "SSL"), ("SASL", "SASL_SSL")],
        scram: vec![format!("SCRAM-SHA-512=[name=admin,password={PASSWORD}]")],
        ..ClusterOptions::default()
    };
    (Cluster::start(options), folder)
});

fn file(name: &str) -> String {
    SECURED.1.path().join(name).display().to_string()
}

fn tls(ca: &str) -> String {
    format!("'security.protocol' = 'SSL', 'ssl.ca.location' = {:?}", file(ca))
}

fn certificate(name: &str) -> String {
    let [public, private] = ["crt", "key"].map(|kind| file(&format!("{name}.{kind}")));
    format!(
        "{}, 'ssl.certificate.location' = {public:?}, 'ssl.key.location' = {private:?}",
        tls("ca.crt")
    )
}

fn sasl(mechanism: &str, user: &str, password: &str) -> String {
    let secured = tls("ca.crt").replace("'SSL'", "'SASL_SSL'");
    format!(
        "{secured}, 'sasl.mechanism' = '{mechanism}', 'sasl.username' = '{user}', 'sasl.password' = '{password}'"
    )
}

/// Runs a command at its most talkative, checks its exit code and that no secret shows, and gives
/// its standard output and all that it printed.
#[track_caller]
fn expect(
    code: i32,
    rig: &Rig,
    arguments: &str,
    (listener, properties): (&str, &str),
    rest: &str,
) -> (String, String) {
    let (path, brokers) =
        (rig.folder.path().join(unique("config")), SECURED.0.address_of(listener));
    let config = format!(
        "kafka = {{ brokers = {brokers:?}, properties = {{ {properties} }} }}\nsource = {{ topics = [{:?}], group = {:?} }}\n{rest}",
        rig.topic, rig.group
    );
    std::fs::write(&path, config).unwrap();
    let mut process =
        Process::start(weirline(arguments).arg("-c").arg(path).env("RUST_LOG", "weirline=trace"));
    let (found, said) = (process.wait(), process.stdout() + &process.stderr());
    assert!(
        found == Some(code) && !said.contains("hunter2"),
        "{arguments} at {listener} gave {found:?}: {said}"
    );
    (process.stdout(), said)
}

#[test]
fn each_way_of_signing_in_works_and_a_wrong_password_or_certificate_is_named() {
    let rig = Rig::on(SECURED.0.client(), 1, &[]);
    let ways = [
        ("TLS", tls("ca.crt")),
        ("MUTUAL", certificate("client")),
        ("SASL", sasl("PLAIN", "admin", PASSWORD)),
        ("SASL", sasl("SCRAM-SHA-512", "admin", PASSWORD)),
    ];
    for (listener, properties) in &ways {
        rig.send_unchecked(&[
            Message::new(0, "key", "1"),
            Message { value: None, ..Message::new(0, "key", "") },
        ]);
        let config = "sink.stdout.body = 'value'";
        let (written, _) = expect(0, &rig, "run --until-caught-up", (listener, properties), config);
        assert_eq!(written, "1\n\n");
    }
    let wrong = [
        ("TLS", tls("stranger.crt"), "ssl.ca.location"),
        ("MUTUAL", tls("ca.crt"), "the client's certificate"),
        ("MUTUAL", certificate("stranger"), "the client's certificate"),
        ("SASL", sasl("PLAIN", "admin", "hunter2-wrong"), "sasl.password"),
        ("SASL", sasl("SCRAM-SHA-512", "admin", "hunter2-wrong"), "sasl.password"),
        ("TLS", tls("missing.crt"), "ssl.ca.location"),
    ];
    std::thread::scope(|scope| {
        for (listener, properties, named) in &wrong {
            scope.spawn(|| {
                let (_, said) = expect(1, &rig, "run", (listener, properties), "[sink.stdout]");
                assert_mentions(said.rsplit_once("error: ").unwrap().1, &[named]);
            });
        }
    });
}

#[test]
fn oauth_tokens_come_from_the_callback_and_are_renewed() {
    let (rig, tokens) = (Rig::on(SECURED.0.client(), 1, &[]), Counter::new());
    let fetch = move || {
        tokens.add();
        let (now, expires_at) =
            (SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs(), SystemTime::now() + ms(8000));
        let parts = [
            r#"{"alg":"none"}"#.into(),
            format!(r#"{{"sub":"admin","iat":{now},"exp":{}}}"#, now + 9),
        ];
        let token = parts.map(|part: String| URL_SAFE_NO_PAD.encode(part) + ".").concat();
        Ok(OAuthToken { token, principal: "admin".into(), expires_at })
    };
    let engine =
        Engine::builder(SECURED.0.address_of("SASL"), &rig.group).topic(&rig.topic).oauth(fetch);
    let engine = engine
        .property("security.protocol", "SASL_SSL")
        .property("ssl.ca.location", file("ca.crt"));
    let (client, running) = (engine.client(), rig.start(engine, reject_bad));
    assert_eq!(client.partitions(&rig.topic).unwrap().len(), 1);
    wait_until("the first tokens to expire", || tokens.get() >= 5);
    rig.send(&[Message::new(0, "key", "bad"), Message::new(0, "key", "good")]);
    assert_eq!((rig.finish().len(), running.stop().rebalances), (1, 0));
    assert_eq!(client.partitions(&rig.topic).unwrap()[0].committed, Some(2));
}

#[test]
fn the_printed_acls_and_topics_are_enough_and_a_missing_acl_is_named() {
    let billing = sasl("PLAIN", "billing", PASSWORD);
    let (way, grant) = (("SASL", &*billing), |script: &str| {
        SECURED.0.run_tools(&format!("PRINCIPAL=User:billing\n{script}"))
    });
    let rules = "[validate.fields]\nn = { type = 'integer' }";
    for (policy, creates_its_topics) in [
        ("dead_letter.policy = 'hold_key'\nsink.kafka.delivery = 'at_least_once'", true),
        ("retry.topic_delays = ['1s']\nsink.kafka.delivery = 'exactly_once'", false),
    ] {
        let (rig, target) = (Rig::on(SECURED.0.client(), 2, &[]), unique("clean"));
        rig.kafka.create(&target, 1, &[]);
        rig.send_unchecked(&[Message::new(0, "key", "{}"), Message::new(0, "key", r#"{"n":1}"#)]);
        let lax = format!("{policy}\nsink.kafka.topic = {target:?}");
        let config = format!("{lax}\n{rules}");
        let (mut acls, _) = expect(0, &rig, "init --print acls", way, &config);
        if creates_its_topics {
            assert_mentions(
                &expect(3, &rig, "check", way, &config).1,
                &[&rig.topic, "ACLs", &rig.dead_letter_topic],
            );
            let (of_groups, of_topics): (Vec<_>, Vec<_>) =
                acls.lines().partition(|line| line.contains("--group"));
            grant(&of_topics.join("\n"));
            assert_mentions(
                &expect(1, &rig, "run", way, &config).1,
                &[&rig.group, "Group authorization failed"],
            );
            acls = of_groups.join("\n");
        } else {
            grant(&expect(0, &rig, "init --print topics", ("TLS", &tls("ca.crt")), &config).0);
            acls = acls.replace(" --operation=Create", "").replace(" --operation=Alter", "");
        }
        grant(&acls);
        for command in [
            "check",
            "run --until-caught-up",
            "recover --until-caught-up",
            "dlq replay --all --yes",
        ] {
            expect(0, &rig, command, way, &config);
        }
        expect(0, &rig, "run --until-caught-up", way, &lax);
        assert_eq!(rig.kafka.read(&target).len(), 2);
        assert_mentions(
            &expect(0, &rig, "status --group --json", way, &lax).0,
            &[r#""members": 0"#],
        );
    }
}
