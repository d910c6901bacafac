//! The `otlp` exporter: pushes OTLP over gRPC or HTTP, to one backend or sharded over replicas.

mod backend;
mod protocol;

use std::collections::HashSet;
use std::sync::Arc;

use backend::Backend;
use gpupipe_net::http::{Client, Url};
use gpupipe_pipeline::component::{self, Context, Exporter};
use gpupipe_pipeline::config::ConfigError;
use gpupipe_wire::Encoder;
use gpupipe_wire::compress::Compression;
use gpupipe_wire::otlp::{OtlpEncoder, TranslatingEncoder};
pub use protocol::Protocol;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::delivery::sharded::{self, Dial, Discover, MAX_MEMBERS, Sharded, Source};
use crate::delivery::{Delivery, Format, Packing};
use crate::shard_key::ShardKey;
use crate::shared_keys::with_shared_keys;

with_shared_keys! {
    [timeout, queue, retry, client]
    /// `type = "otlp"`
    #[derive(Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct Config {
        /// The backend's URL. For HTTP, `/v1/metrics` is added unless the path ends with it.
        endpoint: Option<Url>,
        /// The URLs of up to 256 replicas, in place of `endpoint`. A replica that is down keeps its
        /// keys, and its data waits in its queue.
        endpoints: Option<Vec<Url>>,
        /// Finds the replicas in DNS, under the host of `endpoint`.
        discover: Option<Discover>,
        /// The labels that choose a replica. Series with the same values go to the same replica,
        /// and all series that lack the labels go to one. Needed with `endpoints` or `discover`.
        shard_by: Option<ShardKey>,
        /// Whether to use gRPC or HTTP. Over HTTP, the body is protobuf.
        #[serde(default)]
        protocol: Protocol,
        /// How each request is compressed.
        #[serde(default)]
        compression: Codec,
        /// Turns Prometheus samples into OTLP by the compatibility specification.
        #[serde(default)]
        translate_prometheus: bool,
    }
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

/// Where the exporter sends its points: to one backend, or sharded over replicas.
enum Target {
    One(Url),
    Replicas(ShardKey, Source),
}

impl Config {
    /// Validates the keys `endpoint`, `endpoints`, `discover` and `shard_by` together.
    fn target(&mut self) -> Result<Target, ConfigError> {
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
                (Some(_), None, None) if self.shard_by.is_some() => {
                    let fix = "list `endpoints`, or add discover = {} to find them in DNS";
                    return wrong("shard_by", "there is only one endpoint", fix);
                }
                (Some(url), None, None) => {
                    return self.protocol.url("endpoint", &url).map(Target::One);
                }
                (Some(url), None, Some(discover)) => {
                    ("discover", discover.build(self.protocol.url("endpoint", &url)?)?)
                }
                (None, Some(urls), None) => ("endpoints", listed_replicas(&urls, self.protocol)?),
            };
        let Some(labels) = self.shard_by.take() else {
            let fix = "name the labels that choose a replica, as in shard_by = [\"node\"]";
            return wrong(key, "there is no `shard_by`", fix);
        };
        if self.translate_prometheus {
            let cause = "translation changes the labels that `shard_by` goes by";
            return wrong("translate_prometheus", cause, "translate in the replicas instead");
        }
        Ok(Target::Replicas(labels, source))
    }
}

/// Validates the `endpoints` key.
fn listed_replicas(urls: &[Url], protocol: Protocol) -> Result<Source, ConfigError> {
    if !(1..=MAX_MEMBERS).contains(&urls.len()) {
        let fix = format!("list 1 to {MAX_MEMBERS}");
        return Err(ConfigError::new("endpoints", "it is out of range", fix));
    }
    let ids: HashSet<_> = urls.iter().map(sharded::id).collect();
    if ids.len() < urls.len() {
        let cause = "two have the same host and port";
        return Err(ConfigError::new("endpoints", cause, "remove the repeat"));
    }
    let urls = urls.iter().map(|url| protocol.url("endpoints", url));
    Ok(Source::List(urls.collect::<Result<_, _>>()?))
}

impl component::Config<dyn Exporter> for Config {
    fn build(mut self, context: &Context<'_>) -> Result<Box<dyn Exporter>, ConfigError> {
        let target = self.target()?;
        let client_settings = self.client_settings(context)?;
        let settings = self.delivery_settings()?;
        let Self { protocol, timeout, .. } = self;
        let compression = match self.compression {
            Codec::Gzip => Compression::Gzip,
            Codec::Zstd => Compression::Zstd,
            Codec::None => Compression::None,
        };
        let connect = move |urls: &[Url]| {
            let client =
                Client::new(urls, &client_settings, timeout.0, protocol == Protocol::Grpc)?;
            let fixed = protocol.headers(compression);
            let dial: Dial<Backend> = Arc::new(move |url| Backend {
                client: client.clone(),
                url: url.clone(),
                fixed: fixed.clone(),
                protocol,
                is_compressed: compression != Compression::None,
            });
            Ok(dial)
        };
        let packing = Packing { format: Format::Otlp, compression };
        let meter = &context.meter;
        Ok(match target {
            Target::One(url) => {
                let encoder = move || encoder(self.translate_prometheus);
                let connect = move || connect(std::slice::from_ref(&url)).map(|dial| dial(&url));
                Box::new(Delivery::new(meter, settings, encoder, packing, connect))
            }
            Target::Replicas(key, source) => {
                Box::new(Sharded::new(meter, settings, packing, key, source, connect))
            }
        })
    }
}

fn encoder(translate: bool) -> Box<dyn Encoder> {
    if translate { Box::<TranslatingEncoder>::default() } else { Box::<OtlpEncoder>::default() }
}
