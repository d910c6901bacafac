//! A Kafka cluster for tests: librdkafka's mock, or the real cluster that `GPUPIPE_TEST_KAFKA`
//! names.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::message::{Header, OwnedHeaders, OwnedMessage};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, DefaultProducerContext, Producer};
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::security::pki::Pki;
use crate::support::needs;

const WAIT: Duration = Duration::from_secs(30);

/// A Kafka topic, and the consumer group of the same name.
pub(super) struct Topic {
    pub brokers: String,
    pub name: String,
    partitions: i32,
    mock: Option<MockCluster<'static, DefaultProducerContext>>,
}

impl Topic {
    pub(super) fn new(partitions: i32) -> Self {
        let Ok(brokers) = std::env::var("GPUPIPE_TEST_KAFKA") else {
            return Self::mock(3, partitions);
        };
        let topic = Self {
            brokers,
            name: format!("gpupipe-test-{}", fastrand::u32(..)),
            partitions,
            mock: None,
        };
        let admin: AdminClient<_> = topic.config().create().unwrap();
        let new = [NewTopic::new(&topic.name, partitions, TopicReplication::Fixed(1))];
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime
            .block_on(admin.create_topics(&new, &AdminOptions::new()))
            .unwrap()
            .remove(0)
            .unwrap();
        topic
    }

    pub(super) fn mock(brokers: i32, partitions: i32) -> Self {
        let mock = MockCluster::new(brokers).unwrap();
        mock.create_topic("metrics", partitions, 1).unwrap();
        Self {
            brokers: mock.bootstrap_servers(),
            name: "metrics".into(),
            partitions,
            mock: Some(mock),
        }
    }

    /// Stops or starts the broker that leads partition 0. Returns false for a real cluster with no
    /// command set to do that.
    pub(super) fn set_running(&self, is_running: bool) -> bool {
        if let Some(mock) = &self.mock {
            let metadata = || self.client().fetch_metadata(Some(&self.name), WAIT).unwrap();
            let leader = || metadata().topics()[0].partitions()[0].leader();
            if is_running { mock.broker_up(-1) } else { mock.broker_down(leader()) }.unwrap();
            return true;
        }
        let variable =
            if is_running { "GPUPIPE_TEST_KAFKA_START" } else { "GPUPIPE_TEST_KAFKA_STOP" };
        let Ok(script) = std::env::var(variable) else {
            needs::skip(&format!("a command in {variable}"));
            return false;
        };
        assert!(Command::new("sh").args(["-c", &script]).status().unwrap().success());
        true
    }

    fn config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.brokers);
        config
    }

    fn client(&self) -> BaseConsumer {
        self.config()
            .set("group.id", &self.name)
            .set("enable.auto.commit", "false")
            .create()
            .unwrap()
    }

    fn keys(&self, more: &str) -> String {
        let properties = format!("{{ 'reconnect.backoff.max.ms' = '500'{more} }}");
        format!(
            "type = 'kafka'\nbrokers = ['{}']\ntopic = '{}'\nproperties = {properties}",
            self.brokers, self.name
        )
    }

    pub(super) fn exporter(&self, key: &str) -> String {
        format!("{}\nshard_by = ['{key}']\ntimeout = '3s'\n", self.keys(""))
    }

    pub(super) fn receiver(&self, sender_timeout: &str) -> String {
        let keys = self.keys(", 'session.timeout.ms' = '6000', 'heartbeat.interval.ms' = '500'");
        format!("{keys}\ngroup = '{}'\nsender_timeout = '{sender_timeout}'\n", self.name)
    }

    fn all_partitions(&self) -> TopicPartitionList {
        let mut list = TopicPartitionList::new();
        list.add_partition_range(&self.name, 0, self.partitions - 1);
        list.set_all_offsets(Offset::Beginning).unwrap();
        list
    }

    /// Produces messages to partition 0, as a program other than gpupipe would.
    pub(super) fn write(&self, payloads: &[Vec<u8>]) {
        let producer: BaseProducer = self.config().create().unwrap();
        for payload in payloads {
            producer
                .send(BaseRecord::<(), _>::to(&self.name).partition(0).payload(payload))
                .unwrap();
        }
        producer.flush(WAIT).unwrap();
    }

    /// Produces a message with `headers` and an empty payload to partition 0.
    pub(super) fn write_headers(&self, headers: &[(&str, &[u8])]) {
        let producer: BaseProducer = self.config().create().unwrap();
        let mut all = OwnedHeaders::new();
        for &(key, value) in headers {
            all = all.insert(Header { key, value: Some(value) });
        }
        let record = BaseRecord::<(), _>::to(&self.name).partition(0).payload("").headers(all);
        producer.send(record).unwrap();
        producer.flush(WAIT).unwrap();
    }

    /// Makes the mock refuse the next write, as a broker does to a client with no right to it.
    pub(super) fn refuse_next_write(&self) {
        let error = RDKafkaRespErr::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED;
        self.mock.as_ref().unwrap().request_errors(RDKafkaApiKey::Produce, &[error]);
    }

    /// Commits an offset of partition 0 for the consumer group, which must have had no member.
    pub(super) fn commit(&self, offset: i64, metadata: &str) {
        let mut list = TopicPartitionList::new();
        let mut entry = list.add_partition(&self.name, 0);
        entry.set_offset(Offset::Offset(offset)).unwrap();
        entry.set_metadata(metadata);
        self.client().commit(&list, CommitMode::Sync).unwrap();
    }

    /// The metadata of the consumer group's commit in partition 0.
    pub(super) fn metadata(&self) -> String {
        let offsets = self.client().committed_offsets(self.all_partitions(), WAIT).unwrap();
        offsets.elements()[0].metadata().to_owned()
    }

    /// Every message that the topic holds now.
    pub(super) fn read(&self) -> Vec<OwnedMessage> {
        let client = self.client();
        let ends =
            (0..self.partitions).map(|at| client.fetch_watermarks(&self.name, at, WAIT).unwrap().1);
        let count: i64 = ends.sum();
        client.assign(&self.all_partitions()).unwrap();
        (0..count).map(|_| client.poll(WAIT).unwrap().unwrap().detach()).collect()
    }

    /// The consumer group's committed offset in partition 0.
    pub(super) fn committed(&self) -> i64 {
        let offsets = self.client().committed_offsets(self.all_partitions(), WAIT).unwrap();
        offsets.elements()[0].offset().to_raw().unwrap().max(0)
    }
}

fn read_frame(stream: &mut impl Read) -> std::io::Result<Vec<u8>> {
    let mut size = [0; 4];
    stream.read_exact(&mut size)?;
    let mut frame = vec![0; u32::from_be_bytes(size) as usize];
    stream.read_exact(&mut frame).map(|()| frame)
}

fn write_frame(stream: &mut impl Write, frame: &[u8]) -> std::io::Result<()> {
    stream
        .write_all(&[&(frame.len() as u32).to_be_bytes(), frame].concat())
        .and_then(|()| stream.flush())
}

/// Puts a proxy in front of the mock's one broker, since the mock has neither TLS nor SASL. The
/// proxy terminates TLS, requires the PLAIN login `user` and `password`, and replaces the broker's
/// port with the proxy's in responses.
pub(super) fn add_tls_proxy(topic: &mut Topic, pki: &Pki) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let broker = std::mem::replace(&mut topic.brokers, address.to_string());
    let name = |port: u16| [b"127.0.0.1\0\0", &port.to_be_bytes()[..]].concat();
    let names = [broker.rsplit(':').next().unwrap().parse().unwrap(), address.port()].map(name);
    let chain = vec![CertificateDer::from_pem_slice(pki.cert.as_bytes()).unwrap()];
    #[allow(deprecated, reason = "ring is the only provider that is built")]
    let tls = rustls::ServerConfig::builder().with_no_client_auth();
    let tls = Arc::new(
        tls.with_single_cert(chain, PrivateKeyDer::from_pem_slice(pki.key.as_bytes()).unwrap())
            .unwrap(),
    );
    let serve = move |client: TcpStream| -> std::io::Result<()> {
        let mut client =
            rustls::StreamOwned::new(rustls::ServerConnection::new(tls).unwrap(), client);
        let mut broker = TcpStream::connect(broker)?;
        let mut is_authenticated = false;
        loop {
            let request = read_frame(&mut client)?;
            let api = request[1];
            let version = request[3];
            let id = &request[4..8];
            let mut ask =
                || write_frame(&mut broker, &request).and_then(|()| read_frame(&mut broker));
            let mut answer = match api {
                // Forward an ApiVersions request, and add SaslHandshake (17) and SaslAuthenticate
                // (36) to the list of supported calls in the broker's answer.
                18 => {
                    let mut answer = ask()?;
                    let tags = if version >= 3 { &[0][..] } else { &[] };
                    if answer[4..6] == [0, 0] {
                        let count = if version >= 3 { 6 } else { 9 };
                        answer[count] += 2;
                        let more =
                            [&[0, 17, 0, 0, 0, 1], tags, &[0, 36, 0, 0, 0, 0], tags].concat();
                        answer.splice(count + 1..count + 1, more);
                    }
                    answer
                }
                // Answer a SaslHandshake request, offering PLAIN as the only login mechanism.
                17 => [id, b"\0\0\0\0\0\x01\0\x05PLAIN"].concat(),
                // Answer a SaslAuthenticate request, by checking its user and password.
                36 => {
                    is_authenticated = request.ends_with(b"\0user\0password");
                    [
                        id,
                        if is_authenticated {
                            b"\0\0\xff\xff"
                        } else {
                            b"\0\x3a\0\x0ewrong password"
                        },
                        &[0; 4],
                    ]
                    .concat()
                }
                _ if is_authenticated => ask()?,
                _ => return Ok(()),
            };
            while let Some(at) = answer.windows(names[0].len()).position(|bytes| bytes == names[0])
            {
                answer[at..][..names[1].len()].copy_from_slice(&names[1]);
            }
            write_frame(&mut client, &answer)?;
        }
    };
    std::thread::spawn(move || {
        for (client, serve) in listener.incoming().flatten().zip(std::iter::repeat(serve)) {
            std::thread::spawn(move || serve(client));
        }
    });
}
