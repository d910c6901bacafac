//! What the Kafka exporter and receiver share: the way to the brokers, and the headers of a message.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gpupipe_pipeline::component::{Context, StartError};
use gpupipe_pipeline::config::ConfigError;
use gpupipe_pipeline::metrics::{Counter, Meter};
use gpupipe_pipeline::throttle::Throttle;
use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{ClientConfig, ClientContext};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::http::ClientTls;

/// Tells one sending process from another.
pub const SENDER_HEADER: &str = "gpupipe-sender";
/// That sender has no more samples from before this time: milliseconds since 1970, in decimal.
pub const THROUGH_HEADER: &str = "gpupipe-through";

/// The Collector's default.
pub fn default_topic() -> String {
    "otlp_metrics".into()
}

/// The `auth` table. With no `username` there is no SASL.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "kafka_auth")]
pub struct Sasl {
    /// The SASL mechanism.
    mechanism: Mechanism,
    /// The SASL user. With none, there is no SASL.
    username: String,
    /// The password of `username`.
    password: String,
    /// A file that holds the password.
    password_file: PathBuf,
}

#[derive(Clone, Copy, Default, Deserialize, JsonSchema, Serialize)]
#[schemars(inline)]
enum Mechanism {
    #[default]
    #[serde(rename = "PLAIN")]
    Plain,
    #[serde(rename = "SCRAM-SHA-256")]
    Scram256,
    #[serde(rename = "SCRAM-SHA-512")]
    Scram512,
}

/// The keys that both components have.
#[allow(missing_docs)]
pub struct Keys<'a> {
    pub brokers: &'a [String],
    pub topic: &'a str,
    pub tls: Option<&'a ClientTls>,
    pub auth: &'a Sasl,
    pub properties: &'a BTreeMap<String, String>,
}

/// The settings of a client, checked.
#[derive(Clone)]
pub struct Connection {
    config: ClientConfig,
    /// A file that a start needs, and that could not be read.
    unreadable_file: Option<String>,
}

impl<'a> Keys<'a> {
    /// The certificates and the password. A client reads them once, so a change must restart it.
    pub fn files(&self) -> Vec<&'a Path> {
        let tls = self.tls.iter().flat_map(|tls| [&tls.ca_file, &tls.cert_file, &tls.key_file]);
        tls.chain([&self.auth.password_file]).map(PathBuf::as_path).collect()
    }

    fn check(&self) -> Result<(), ConfigError> {
        let is_address = |broker: &str| {
            let parts = broker.trim().rsplit_once(':');
            parts.is_some_and(|(host, port)| {
                !host.is_empty() && !host.contains(['/', '@', ' ']) && port.parse::<u16>().is_ok()
            })
        };
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        let (auth, tls) = (self.auth, self.tls.cloned().unwrap_or_default());
        let passwords = [!auth.password.is_empty(), !auth.password_file.as_os_str().is_empty()];
        let (key, cause, fix) = if !self.brokers.join(",").split(',').all(is_address) {
            ("brokers", "each broker needs a host and a port", "write brokers = [\"kafka:9092\"]")
        } else if !(1..250).contains(&self.topic.len()) || !self.topic.chars().all(is_plain) {
            ("topic", "this is not a topic's name", "use letters, digits, `.`, `_` and `-`")
        } else if !tls.server_name.is_empty() {
            ("tls", "each broker is checked against its own name", "remove `server_name`")
        } else if tls.cert_file.as_os_str().is_empty() != tls.key_file.as_os_str().is_empty() {
            ("tls", "a certificate and its key go together", "set `cert_file` and `key_file`")
        } else if passwords == [true; 2] || auth.username.is_empty() == passwords.contains(&true) {
            let fix = "set `username`, and either `password` or `password_file`";
            ("auth", "SASL needs a user and one password", fix)
        } else {
            return Ok(());
        };
        Err(ConfigError::new(key, cause, fix))
    }

    /// `properties` may change the `defaults`, but not what is `fixed`.
    pub fn build(
        &self,
        defaults: &[(&str, &str)],
        fixed: &[(&str, &str)],
        context: &Context<'_>,
    ) -> Result<Connection, ConfigError> {
        self.check()?;
        let (mut config, mut unreadable_file) = (ClientConfig::new(), None);
        let mut read = |key: &str, path: &Path| {
            let text = context.files.read(&context.resolve_unless_empty(path)?);
            // The path is not shown: it may be the secret itself, under the wrong key.
            let unread = |error| format!("cannot read the file that `{key}` names: {error}");
            text.map_err(|error| unreadable_file = Some(unread(error))).ok()
        };
        let protocol = match (self.tls.is_some(), !self.auth.username.is_empty()) {
            (false, false) => "plaintext",
            (true, false) => "ssl",
            (false, true) => "sasl_plaintext",
            (true, true) => "sasl_ssl",
        };
        config.set("security.protocol", protocol).set("client.id", "gpupipe");
        config.set("bootstrap.servers", self.brokers.join(","));
        config.set_log_level(RDKafkaLogLevel::Warning);
        if let Some(tls) = self.tls {
            for (property, key, path) in [
                ("ssl.ca.pem", "tls.ca_file", &tls.ca_file),
                ("ssl.certificate.pem", "tls.cert_file", &tls.cert_file),
                ("ssl.key.pem", "tls.key_file", &tls.key_file),
            ] {
                config.extend(read(key, path).map(|text| (property.into(), text.to_string())));
            }
            if tls.insecure_skip_verify.is_some_and(|flag| flag.0) {
                config.set("enable.ssl.certificate.verification", "false");
                config.set("ssl.endpoint.identification.algorithm", "none");
            }
        }
        if !self.auth.username.is_empty() {
            let mechanism = match self.auth.mechanism {
                Mechanism::Plain => "PLAIN",
                Mechanism::Scram256 => "SCRAM-SHA-256",
                Mechanism::Scram512 => "SCRAM-SHA-512",
            };
            let stored = read("auth.password_file", &self.auth.password_file);
            config.set("sasl.mechanism", mechanism).set("sasl.username", &self.auth.username);
            config.set("sasl.password", stored.as_deref().map_or(&*self.auth.password, str::trim));
        }
        config.extend(defaults.iter().chain(fixed).map(|&(key, value)| (key.into(), value.into())));
        for (key, value) in self.properties {
            let usual = match key.as_str() {
                "compression.type" => "compression.codec",
                "delivery.timeout.ms" => "message.timeout.ms",
                "auto.commit.enable" => "enable.auto.commit",
                usual => usual,
            };
            if fixed.iter().any(|&(own, _)| own == usual) {
                let cause = format!("gpupipe depends on its own setting of `{key}`");
                return Err(ConfigError::new("properties", cause, "remove it"));
            } else if ClientConfig::new().set(key, value).create_native_config().is_err() {
                // librdkafka's own message would quote the value, which may be a secret.
                let cause = format!("librdkafka has no property `{key}`, or not with this value");
                return Err(ConfigError::new("properties", cause, "see its CONFIGURATION.md"));
            }
            config.set(key, value);
        }
        if let Some(cause) = &unreadable_file {
            let name = context.meter.name();
            tracing::warn!("`{name}`: {cause}. It is not checked, and `run` needs it");
        }
        Ok(Connection { config, unreadable_file })
    }
}

impl Connection {
    /// A client, which connects in the background.
    pub fn open<C: ClientContext, T: rdkafka::config::FromClientConfigAndContext<C>>(
        &self,
        context: C,
    ) -> Result<T, StartError> {
        if let Some(cause) = &self.unreadable_file {
            return Err(StartError(cause.clone()));
        }
        self.config.create_with_context(context).map_err(|error| {
            StartError(match error {
                KafkaError::ClientConfig(_, _, key, _) => format!("librdkafka refuses `{key}`"),
                other => other.to_string(),
            })
        })
    }
}

/// Takes librdkafka's complaints to the ledger, and now and then to the log.
#[derive(Clone)]
pub struct Complaints(Arc<(Meter, Counter, Throttle, Mutex<String>)>);

impl Complaints {
    /// For the component that has `meter`.
    pub fn new(meter: &Meter) -> Self {
        let help = "Failed connections, reads and commits.";
        let errors = meter.counter("gpupipe_kafka_errors_total", help, &[]);
        Self(Arc::new((meter.clone(), errors, Throttle::default(), Mutex::default())))
    }

    /// Notes a failure that will be tried again.
    pub fn add(&self, cause: impl std::fmt::Display) {
        let (meter, errors, log, last) = &*self.0;
        errors.add(1);
        *last.lock() = cause.to_string();
        if log.allows() {
            tracing::warn!("`{}`: Kafka: {cause}. It will keep trying", meter.name());
        }
    }

    /// The newest since the last call; empty if there is none.
    pub fn take_last(&self) -> String {
        std::mem::take(&mut self.0.3.lock())
    }
}

impl ClientContext for Complaints {
    /// Whatever matters also comes as an error.
    fn log(&self, _: RDKafkaLogLevel, _: &str, _: &str) {}

    fn error(&self, error: KafkaError, reason: &str) {
        // That follows each broker's own error, and says less.
        if error.rdkafka_error_code() != Some(RDKafkaErrorCode::AllBrokersDown) {
            self.add(reason);
        }
    }
}
