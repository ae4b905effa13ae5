//! Real Apache Kafka, started from the makers' own Maven artifacts.

use std::path::PathBuf;
use std::process::{Child, Command};

use tempfile::TempDir;

use super::client::Kafka;
use super::process::{Process, when_gone};
use super::proxy::Proxy;
use super::{free_port, wait_until};

/// What sort of [`Cluster`] to start.
#[derive(Clone, Debug)]
pub struct ClusterOptions {
    /// The Kafka release.
    pub version: &'static str,
    /// With several, one more process is the controller, so that any broker may be killed.
    pub brokers: usize,
    /// More broker settings, as `name=value`.
    pub settings: Vec<String>,
    /// More listeners of a single broker, each as its name and its security protocol.
    pub listeners: Vec<(&'static str, &'static str)>,
    /// SCRAM credentials, as `kafka-storage.sh format --add-scram` takes them.
    pub scram: Vec<String>,
    /// Whether clients reach each broker through a [`Proxy`].
    pub proxied: bool,
    /// Whether the JVM is tuned for a benchmark rather than for a quick start.
    pub fast: bool,
}

impl Default for ClusterOptions {
    fn default() -> Self {
        let (settings, listeners, scram) = Default::default();
        Self {
            version: "4.4.0",
            brokers: 1,
            settings,
            listeners,
            scram,
            proxied: false,
            fast: false,
        }
    }
}

struct Node {
    port: u16,
    proxy: Option<Proxy>,
    process: Option<Process>,
}

/// A Kafka cluster on free loopback ports. Brokers are numbered from 0, which is also their id.
pub struct Cluster {
    options: ClusterOptions,
    nodes: Vec<Node>,
    /// The address of each of the options' listeners.
    addresses: Vec<String>,
    zookeeper: Option<Process>,
    folder: TempDir,
    janitor: Child,
}

impl Cluster {
    /// Starts the cluster, and waits until all its brokers answer.
    pub fn start(options: ClusterOptions) -> Self {
        let folder = TempDir::with_prefix("weirline-kafka-").expect("a temporary folder");
        let janitor = when_gone("sleep 1; rm -rf \"$1\"", folder.path());
        let count = if options.brokers == 1 { 1 } else { options.brokers + 1 };
        let node = |_| {
            let port = free_port();
            Node { port, proxy: options.proxied.then(|| Proxy::start(port)), process: None }
        };
        let mut cluster = Self {
            nodes: (0..count).map(node).collect(),
            addresses: options
                .listeners
                .iter()
                .map(|_| format!("127.0.0.1:{}", free_port()))
                .collect(),
            options,
            folder,
            janitor,
            zookeeper: None,
        };
        let controller_port = free_port();
        if cluster.needs_zookeeper() {
            let mut java = cluster.java(false);
            java.args([
                "-Dzookeeper.admin.enableServer=false",
                "org.apache.zookeeper.server.ZooKeeperServerMain",
            ]);
            let config = cluster.folder.path().join("zookeeper.cfg");
            let text = format!(
                "clientPortAddress=127.0.0.1\nclientPort={controller_port}\ndataDir={}",
                cluster.folder.path().display()
            );
            std::fs::write(&config, text).expect("a config");
            cluster.zookeeper = Some(Process::start(java.arg(config)));
        }
        let format = |id| {
            std::fs::write(cluster.properties(id), cluster.config(id, controller_port))
                .expect("a config");
            let mut java = cluster.java(false);
            java.args(["kafka.tools.StorageTool", "format", "-t", "d2VpcmxpbmUtdGVzdGluZw"]);
            java.args(cluster.options.scram.iter().flat_map(|user| ["--add-scram", user]))
                .arg("-c");
            (!cluster.needs_zookeeper()).then(|| Process::start(java.arg(cluster.properties(id))))
        };
        for mut tool in (0..count).filter_map(format).collect::<Vec<_>>() {
            assert_eq!(tool.wait(), Some(0), "cannot format Kafka's storage: {}", tool.stdout());
        }
        (0..count).for_each(|id| cluster.launch(id));
        let client = cluster.client();
        let brokers = cluster.options.brokers;
        wait_until("Kafka to start", || {
            for process in cluster.nodes.iter_mut().filter_map(|node| node.process.as_mut()) {
                assert!(process.exit_status().is_none(), "Kafka did not start");
            }
            client.brokers_up() == brokers
        });
        cluster
    }

    /// Before 3.0, a cluster without it has no idempotent producers.
    fn needs_zookeeper(&self) -> bool {
        self.options.version.starts_with("2.")
    }

    fn properties(&self, id: usize) -> PathBuf {
        self.folder.path().join(format!("{id}.properties"))
    }

    fn config(&self, id: usize, controller_port: u16) -> String {
        let (node, controller) = (&self.nodes[id], self.nodes.len() - 1);
        let (mut roles, mut listeners) = (Vec::new(), Vec::new());
        let mut lines = Vec::new();
        if id < self.options.brokers {
            let more = self.options.listeners.iter().zip(&self.addresses);
            let more: String =
                more.map(|((name, _), address)| format!(",{name}://{address}")).collect();
            let peers = format!("PEERS://127.0.0.1:{}{more}", free_port());
            roles.push("broker");
            listeners.push(format!("PLAINTEXT://127.0.0.1:{},{peers}", node.port));
            lines.push(format!("advertised.listeners=PLAINTEXT://{},{peers}", node.address()));
            lines.push("inter.broker.listener.name=PEERS".into());
        }
        if self.needs_zookeeper() {
            lines.push(format!("zookeeper.connect=127.0.0.1:{controller_port}\nzookeeper.connection.timeout.ms=60000"));
        } else {
            if id == controller {
                roles.push("controller");
                listeners.push(format!("CONTROLLER://127.0.0.1:{controller_port}"));
            }
            lines.push(format!(
                "process.roles={}\ncontroller.listener.names=CONTROLLER\n\
                 controller.quorum.voters={controller}@127.0.0.1:{controller_port}",
                roles.join(",")
            ));
        }
        let copies = self.options.brokers.min(3);
        let protocols: String = self
            .options
            .listeners
            .iter()
            .map(|(name, protocol)| format!(",{name}:{protocol}"))
            .collect();
        lines.push(format!(
            "node.id={id}\nlisteners={}\nlog.dirs={}\n\
             listener.security.protocol.map=PLAINTEXT:PLAINTEXT,PEERS:PLAINTEXT,CONTROLLER:PLAINTEXT{protocols}\n\
             offsets.topic.replication.factor={copies}\noffsets.topic.num.partitions=4\n\
             transaction.state.log.replication.factor={copies}\ntransaction.state.log.min.isr=1\n\
             transaction.state.log.num.partitions=4\nauto.create.topics.enable=false\n\
             group.initial.rebalance.delay.ms=0\ngroup.min.session.timeout.ms=1000\n\
             group.consumer.min.heartbeat.interval.ms=200\ngroup.consumer.heartbeat.interval.ms=300\n\
             transaction.abort.timed.out.transaction.cleanup.interval.ms=1000\n\
             log.cleaner.backoff.ms=500\nlog.cleaner.dedupe.buffer.size=4000000",
            listeners.join(","),
            self.folder.path().join(id.to_string()).display(),
        ));
        lines.extend(self.options.settings.iter().cloned());
        lines.join("\n")
    }

    fn java(&self, fast: bool) -> Command {
        let mut java = Command::new("java");
        java.arg("-cp").arg(jars(self.options.version).join("*"));
        java.arg("-Dorg.slf4j.simpleLogger.defaultLogLevel=warn");
        java.args(match fast {
            true => ["-Xms1g", "-Xmx1g", "-XX:+UseParallelGC"],
            false => ["-Xmx1g", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"],
        });
        java
    }

    /// The bootstrap addresses.
    pub fn brokers(&self) -> String {
        self.nodes[..self.options.brokers].iter().map(Node::address).collect::<Vec<_>>().join(",")
    }

    /// The address of one of the options' listeners.
    pub fn address_of(&self, listener: &str) -> &str {
        &self.addresses[self
            .options
            .listeners
            .iter()
            .position(|(name, _)| *name == listener)
            .expect("its listener")]
    }

    /// Runs a shell script in which `kafka-acls.sh` and `kafka-topics.sh` are Kafka's own tools, and
    /// `BROKERS` is this cluster.
    #[track_caller]
    pub fn run_tools(&self, script: &str) {
        let version = self.options.version;
        let tools = super::java::jars(&[&format!("org.apache.kafka:kafka-tools:{version}")]);
        let java = format!(
            "java -XX:TieredStopAtLevel=1 -cp '{}/*' org.apache.kafka.tools",
            tools.display()
        );
        let names = format!(
            "kafka-acls.sh() {{ {java}.AclCommand \"$@\"; }}; kafka-topics.sh() {{ {java}.TopicCommand \"$@\"; }}"
        );
        let mut shell = Command::new("bash");
        super::java::succeed(
            shell
                .arg("-ec")
                .arg(format!("{names}\n{script}"))
                .env("BROKERS", self.brokers())
                .env_remove("CONFIG"),
        );
    }

    /// A client for this cluster.
    pub fn client(&self) -> Kafka {
        Kafka::connect(&self.brokers())
    }

    /// Starts a broker that was killed, on the data that it had.
    pub fn launch(&mut self, id: usize) {
        let mut java = self.java(self.options.fast);
        self.nodes[id].process =
            Some(Process::start(java.arg("kafka.Kafka").arg(self.properties(id))));
    }

    /// Kills a broker outright.
    pub fn kill(&mut self, id: usize) {
        self.nodes[id].process = None;
    }

    /// Sends a broker a signal, such as `STOP` or `CONT`.
    pub fn signal(&mut self, id: usize, name: &str) {
        self.nodes[id].process.as_mut().expect("a running broker").signal(name);
    }

    /// The proxy in front of a broker.
    pub fn proxy(&self, id: usize) -> &Proxy {
        self.nodes[id].proxy.as_ref().expect("a cluster with proxies")
    }
}

impl Node {
    fn address(&self) -> String {
        format!("127.0.0.1:{}", self.proxy.as_ref().map_or(self.port, Proxy::port))
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.nodes.clear();
        self.zookeeper = None;
        let _ = self.janitor.kill();
        let _ = self.janitor.wait();
    }
}

fn jars(version: &str) -> PathBuf {
    super::java::jars(&[&format!("org.apache.kafka:kafka_2.13:{version}")])
}
