//! Pushes OTLP over gRPC or HTTP.

mod backend;

use std::collections::HashSet;
use std::sync::Arc;

use backend::Backend;
use gpupipe_net::http::{Access, Client, ClientTls, Credentials, Headers, Proxy, Url, grpc};
use gpupipe_pipeline::component::{self, Context, Exporter};
use gpupipe_pipeline::config::{ConfigError, Flag, Period, Size};
use gpupipe_wire::Encoder;
use gpupipe_wire::compress::Compression;
use gpupipe_wire::otlp::{self, OtlpEncoder, TranslatingEncoder};
use http::header::{CONTENT_TYPE, TE};
use http::{HeaderMap, HeaderValue};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::delivery::sharded::{self, Dial, Discover, MAX_MEMBERS, Sharded, Source};
use crate::delivery::{self, Delivery, Format, OnFull, Packing, Settings};
use crate::shard_key::ShardKey;

/// `type = "otlp"`
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The backend's URL. For HTTP, `/v1/metrics` is added unless the path ends with it.
    endpoint: Option<Url>,
    /// The URLs of up to 256 replicas, in place of `endpoint`. One that is down keeps its keys, and its data waits.
    endpoints: Option<Vec<Url>>,
    /// Finds the replicas in DNS, under the host of `endpoint`.
    discover: Option<Discover>,
    /// Series that agree in these labels go to the same replica, and all that lack them go to one.
    /// Needed with `endpoints` or `discover`.
    shard_by: Option<ShardKey>,
    /// HTTP sends protobuf.
    #[serde(default)]
    protocol: Protocol,
    /// How each request is compressed.
    #[serde(default)]
    compression: Codec,
    /// Turns Prometheus samples into OTLP by the compatibility specification.
    #[serde(default)]
    translate_prometheus: bool,
    /// Sent with every request.
    #[serde(default)]
    headers: Headers,
    /// The certificates to trust and to show.
    #[serde(default)]
    tls: ClientTls,
    /// The token, or the user and password.
    #[serde(default)]
    auth: Credentials,
    /// An `http://` URL, or `"environment"` for `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY` and
    /// `NO_PROXY`, which are otherwise ignored.
    #[serde(default)]
    proxy: Proxy,
    /// The longest that one attempt may take.
    #[serde(default = "delivery::default_timeout")]
    timeout: Period,
    /// The size of the queue, as compressed. On a disk it counts whole blocks of the files, and is
    /// 64 KiB at least.
    #[serde(default = "delivery::default_queue_size")]
    max_queue_size: Size,
    /// `block` pushes back on the receivers, and so holds up their other exporters too.
    /// `drop_oldest` drops and counts instead.
    #[serde(default)]
    on_full: OnFull,
    /// Drops and counts what has waited for longer.
    max_queue_age: Option<Period>,
    /// Acknowledges only what has been synced. It needs a `state_dir`.
    #[schemars(extend("default" = false))]
    fsync: Option<Flag>,
    /// Requests in flight, up to 32.
    #[schemars(extend("default" = 1))]
    concurrency: Option<u32>,
    /// How long a request may fail before its data is suspected.
    #[schemars(extend("default" = delivery::GIVE_UP_AFTER))]
    give_up_after: Option<Period>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
enum Protocol {
    #[default]
    Grpc,
    Http,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
enum Codec {
    #[default]
    Gzip,
    Zstd,
    None,
}

/// Where the points go.
enum Target {
    One(Url),
    Replicas(ShardKey, Source),
}

impl Protocol {
    /// The URL of the export call at `endpoint`, which the config has under `key`.
    fn url(self, key: &'static str, endpoint: &Url) -> Result<Url, ConfigError> {
        let base = endpoint.path().trim_end_matches('/');
        match self {
            Self::Grpc if !base.is_empty() => {
                let fix = "remove the path, or set protocol = \"http\"";
                Err(ConfigError::new(key, "a gRPC endpoint has no path", fix))
            }
            Self::Grpc => Ok(endpoint.with_path(otlp::GRPC_PATH)),
            Self::Http => {
                let base = base.strip_suffix(otlp::HTTP_PATH).unwrap_or(base);
                Ok(endpoint.with_path(&format!("{base}{}", otlp::HTTP_PATH)))
            }
        }
    }

    fn headers(self, compression: Compression) -> HeaderMap {
        let mut fixed = HeaderMap::new();
        let (content_type, encoding_header) = match self {
            Self::Grpc => {
                fixed.insert(TE, HeaderValue::from_static("trailers"));
                (grpc::CONTENT_TYPE, grpc::ENCODING)
            }
            Self::Http => ("application/x-protobuf", "content-encoding"),
        };
        fixed.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        if compression != Compression::None {
            fixed.insert(encoding_header, HeaderValue::from_static(compression.name()));
        }
        fixed
    }
}

impl Config {
    fn target(&mut self) -> Result<Target, ConfigError> {
        let (protocol, shard_by) = (self.protocol, self.shard_by.take());
        let wrong = |key, cause: &str, fix: &str| Err(ConfigError::new(key, cause, fix));
        let (key, source) =
            match (self.endpoint.take(), self.endpoints.take(), self.discover.take()) {
                (None, None, _) => {
                    return wrong("endpoint", "missing field `endpoint`", "add it, or `endpoints`");
                }
                (Some(_), Some(_), _) => {
                    return wrong("endpoints", "there is an `endpoint` too", "remove one");
                }
                (None, Some(_), Some(_)) => {
                    let fix = "remove it, or give one `endpoint` with the name to look up";
                    return wrong("discover", "`endpoints` lists the replicas already", fix);
                }
                (Some(_), None, None) if shard_by.is_some() => {
                    let fix = "list `endpoints`, or add discover = {} to find them in DNS";
                    return wrong("shard_by", "there is only one endpoint", fix);
                }
                (Some(url), None, None) => return protocol.url("endpoint", &url).map(Target::One),
                (Some(url), None, Some(dns)) => {
                    ("discover", dns.build(protocol.url("endpoint", &url)?)?)
                }
                (None, Some(urls), None) if !(1..=MAX_MEMBERS).contains(&urls.len()) => {
                    return wrong(
                        "endpoints",
                        "it is out of range",
                        &format!("list 1 to {MAX_MEMBERS}"),
                    );
                }
                (None, Some(urls), None)
                    if HashSet::<_>::from_iter(urls.iter().map(sharded::id)).len() < urls.len() =>
                {
                    return wrong(
                        "endpoints",
                        "two have the same host and port",
                        "remove the repeat",
                    );
                }
                (None, Some(urls), None) => {
                    let urls = urls.iter().map(|url| protocol.url("endpoints", url));
                    ("endpoints", Source::List(urls.collect::<Result<_, _>>()?))
                }
            };
        match shard_by {
            None => {
                let fix = "name the labels that choose a replica, as in shard_by = [\"node\"]";
                wrong(key, "there is no `shard_by`", fix)
            }
            Some(_) if self.translate_prometheus => {
                let cause = "translation changes the labels that `shard_by` goes by";
                wrong("translate_prometheus", cause, "translate in the replicas instead")
            }
            Some(labels) => Ok(Target::Replicas(labels, source)),
        }
    }
}

impl component::Config<dyn Exporter> for Config {
    fn build(mut self, context: &Context<'_>) -> Result<Box<dyn Exporter>, ConfigError> {
        let (target, protocol, timeout) = (self.target()?, self.protocol, self.timeout.0);
        let access = Access::new(self.headers, self.tls, self.auth, self.proxy, context)?;
        let compression = match self.compression {
            Codec::Gzip => Compression::Gzip,
            Codec::Zstd => Compression::Zstd,
            Codec::None => Compression::None,
        };
        let connect = move |urls: &[Url]| {
            let client = Client::new(urls, &access, timeout, protocol == Protocol::Grpc)?;
            let (fixed, is_compressed) =
                (protocol.headers(compression), compression != Compression::None);
            let dial: Dial<Backend> = Arc::new(move |url| {
                let (client, url, fixed) = (client.clone(), url.clone(), fixed.clone());
                Backend { client, url, fixed, protocol, is_compressed }
            });
            Ok(dial)
        };
        let packing = Packing { format: Format::Otlp, compression };
        let settings =
            Settings::new(self.max_queue_size, self.max_queue_age, self.on_full, self.fsync)
                .with_concurrency(self.concurrency)?
                .giving_up_after(self.give_up_after);
        let meter = &context.meter;
        Ok(match target {
            Target::One(url) => {
                let encoder = move || encoder(self.translate_prometheus);
                let connect = move || connect(std::slice::from_ref(&url)).map(|dial| dial(&url));
                Box::new(Delivery::new(meter, settings, encoder, packing, connect))
            }
            Target::Replicas(key, source) => {
                Box::new(Sharded::new(meter, (settings, packing), (key, source), connect))
            }
        })
    }
}

fn encoder(translate: bool) -> Box<dyn Encoder> {
    if translate { Box::<TranslatingEncoder>::default() } else { Box::<OtlpEncoder>::default() }
}
