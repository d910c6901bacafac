//! What the Kafka exporter and receiver share: client settings, error reporting and header names.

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

/// The message header that identifies the sending process.
pub const SENDER_HEADER: &str = "gpupipe-sender";
/// The message header with the sender's watermark: it will send no more samples from before this
/// time. The value is milliseconds since 1970, in decimal.
pub const WATERMARK_HEADER: &str = "gpupipe-through";

/// The default topic, which is the OpenTelemetry Collector's default too.
pub fn default_topic() -> String {
    "otlp_metrics".into()
}

/// The `auth` table of a Kafka client. Without a `username`, SASL is off.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "kafka_auth")]
pub struct Sasl {
    /// The SASL mechanism.
    mechanism: Mechanism,
    /// The SASL user. Without a user, SASL is off.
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

/// Declares a config struct with the Kafka connection keys around its own fields: `brokers` and
/// `topic` before them, and `tls`, `auth` and `properties` after them. The struct also gets a method
/// `keys(&self)` that returns the connection keys as [`Keys`].
///
/// See [`with_client_keys`](crate::with_client_keys) for why this is a macro.
#[macro_export]
macro_rules! with_kafka_keys {
    ($(#[$attribute:meta])* $visibility:vis struct $name:ident { $($fields:tt)* }) => {
        $(#[$attribute])*
        $visibility struct $name {
            /// Some of the cluster's brokers, as `host:port`.
            brokers: Vec<String>,
            /// The topic that carries the metrics.
            #[serde(default = "gpupipe_net::kafka::default_topic")]
            topic: String,
            $($fields)*
            /// Turns TLS on, with the certificate authorities to trust and the certificate to present.
            tls: Option<$crate::http::ClientTls>,
            /// The SASL mechanism, user and password.
            #[serde(default)]
            auth: $crate::kafka::Sasl,
            /// Further client settings, by librdkafka's names.
            #[serde(default)]
            properties: ::std::collections::BTreeMap<String, String>,
        }

        impl $name {
            fn keys(&self) -> $crate::kafka::Keys<'_> {
                let Self { brokers, topic, tls, auth, properties, .. } = self;
                $crate::kafka::Keys { brokers, topic, tls: tls.as_ref(), auth, properties }
            }
        }
    };
}

/// The config keys that both the Kafka exporter and the Kafka receiver have.
#[allow(missing_docs)]
pub struct Keys<'a> {
    pub brokers: &'a [String],
    pub topic: &'a str,
    pub tls: Option<&'a ClientTls>,
    pub auth: &'a Sasl,
    pub properties: &'a BTreeMap<String, String>,
}

/// The validated settings of a Kafka client.
#[derive(Clone)]
pub struct Connection {
    config: ClientConfig,
    /// The error from a certificate or password file that could not be read. Starting fails with
    /// it.
    unreadable_file: Option<String>,
}

impl<'a> Keys<'a> {
    /// The certificate and password files. A Kafka client reads them only once, so the component
    /// must restart when one changes.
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
        if !self.brokers.join(",").split(',').all(is_address) {
            let fix = "write brokers = [\"kafka:9092\"]";
            return Err(ConfigError::new("brokers", "each broker needs a host and a port", fix));
        }
        if !(1..250).contains(&self.topic.len()) || !self.topic.chars().all(is_plain) {
            let fix = "use letters, digits, `.`, `_` and `-`";
            return Err(ConfigError::new("topic", "this is not a topic's name", fix));
        }
        if let Some(tls) = self.tls {
            if !tls.server_name.is_empty() {
                let cause = "each broker is checked against its own name";
                return Err(ConfigError::new("tls", cause, "remove `server_name`"));
            }
            if tls.cert_file.as_os_str().is_empty() != tls.key_file.as_os_str().is_empty() {
                let cause = "a certificate and its key go together";
                return Err(ConfigError::new("tls", cause, "set `cert_file` and `key_file`"));
            }
        }
        let has_user = !self.auth.username.is_empty();
        let has_inline = !self.auth.password.is_empty();
        let has_file = !self.auth.password_file.as_os_str().is_empty();
        if (has_inline && has_file) || has_user != (has_inline || has_file) {
            let fix = "set `username`, and either `password` or `password_file`";
            return Err(ConfigError::new("auth", "SASL needs a user and one password", fix));
        }
        Ok(())
    }

    /// Validates the keys and builds librdkafka's settings. The user's `properties` may override
    /// the `defaults`, but not the `fixed` settings.
    pub fn build(
        &self,
        defaults: &[(&str, &str)],
        fixed: &[(&str, &str)],
        context: &Context<'_>,
    ) -> Result<Connection, ConfigError> {
        self.check()?;
        let mut config = ClientConfig::new();
        let mut unreadable_file = None;
        let mut read = |key: &str, path: &Path| {
            let text = context.files.read(&context.resolve_unless_empty(path)?);
            // The error omits the file's path, because a user may have written the secret itself
            // where its path belongs.
            if let Err(error) = &text {
                unreadable_file = Some(format!("cannot read the file that `{key}` names: {error}"));
            }
            text.ok()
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
                if let Some(text) = read(key, path) {
                    config.set(property, text.to_string());
                }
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
            let canonical = match key.as_str() {
                "compression.type" => "compression.codec",
                "delivery.timeout.ms" => "message.timeout.ms",
                "auto.commit.enable" => "enable.auto.commit",
                other => other,
            };
            if fixed.iter().any(|&(name, _)| name == canonical) {
                let cause = format!("gpupipe depends on its own setting of `{key}`");
                return Err(ConfigError::new("properties", cause, "remove it"));
            } else if ClientConfig::new().set(key, value).create_native_config().is_err() {
                // The error does not include librdkafka's own message, which would quote the
                // property's value, and that may be a secret.
                let cause = format!("librdkafka has no property `{key}`, or not with this value");
                return Err(ConfigError::new("properties", cause, "see its CONFIGURATION.md"));
            }
            config.set(key, value);
        }
        if let Some(cause) = &unreadable_file {
            let span = context.meter.span();
            tracing::warn!(parent: span, "{cause}. It is not checked, and `run` needs it");
        }
        Ok(Connection { config, unreadable_file })
    }
}

impl Connection {
    /// Returns the same connection with other `settings`, for a client that has another job.
    pub fn with(&self, settings: &[(&str, &str)]) -> Self {
        let mut connection = self.clone();
        connection.config.extend(settings.iter().map(|&(key, value)| (key.into(), value.into())));
        connection
    }

    /// Creates a producer or consumer, which connects in the background.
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

/// Counts a Kafka client's errors, and logs at most one a minute.
#[derive(Clone)]
pub struct ErrorReporter(Arc<ErrorState>);

struct ErrorState {
    meter: Meter,
    errors: Counter,
    log: Throttle,
    last: Mutex<String>,
}

impl ErrorReporter {
    /// Makes an error reporter that counts and logs under the name of the component that owns
    /// `meter`.
    pub fn new(meter: &Meter) -> Self {
        let help = "Failed connections, reads and commits.";
        Self(Arc::new(ErrorState {
            meter: meter.clone(),
            errors: meter.counter("gpupipe_kafka_errors_total", help, &[]),
            log: Throttle::default(),
            last: Mutex::default(),
        }))
    }

    /// Records a failure that will be retried.
    pub fn add(&self, cause: impl std::fmt::Display) {
        let ErrorState { meter, errors, log, last } = &*self.0;
        errors.add(1);
        *last.lock() = cause.to_string();
        if log.allows() {
            tracing::warn!(parent: meter.span(), "Kafka: {cause}. It will keep trying");
        }
    }

    /// The newest error since the last call, or an empty string if there is none.
    pub fn take_last(&self) -> String {
        std::mem::take(&mut self.0.last.lock())
    }
}

impl ClientContext for ErrorReporter {
    /// Discards librdkafka's log, because every line that matters also arrives as an error.
    fn log(&self, _: RDKafkaLogLevel, _: &str, _: &str) {}

    fn error(&self, error: KafkaError, reason: &str) {
        // Ignore the error "all brokers down". It follows each broker's own error, which gives more
        // detail.
        if error.rdkafka_error_code() != Some(RDKafkaErrorCode::AllBrokersDown) {
            self.add(reason);
        }
    }
}
