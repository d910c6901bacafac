//! Pushes Prometheus remote write.

mod backend;

use backend::{Backend, Content, Version};
use gpupipe_pipeline::component::{self, Context, Exporter};
use gpupipe_pipeline::config::{ConfigError, Flag, Period, Size};
use gpupipe_wire::compress::Compression;
use gpupipe_wire::http::{Access, Client, ClientTls, Credentials, Headers, Proxy, Url};
use gpupipe_wire::translate::{Options, ResourceAttributes};
use serde::Deserialize;

use crate::delivery::{self, Delivery, Format, OnFull, Packing, Settings};

/// `type = "remote_write"`
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The backend's write URL, path included.
    url: Url,
    /// The protocol's version.
    #[serde(default)]
    version: Version,
    /// Send each metric's type, help and unit.
    metadata: Option<bool>,
    /// Send exemplars.
    exemplars: Option<bool>,
    /// Send exponential histograms, as native ones.
    native_histograms: Option<bool>,
    /// Sent with every request.
    #[serde(default)]
    headers: Headers,
    /// The certificates to trust and to show.
    #[serde(default)]
    tls: ClientTls,
    /// The token, or the user and password.
    #[serde(default)]
    auth: Credentials,
    /// The proxy to go through.
    #[serde(default)]
    proxy: Proxy,
    /// The longest that one attempt may take.
    #[serde(default = "delivery::default_timeout")]
    timeout: Period,
    /// The size of the queue, compressed.
    #[serde(default = "delivery::default_queue_size")]
    max_queue_size: Size,
    /// What to do when the queue is full.
    #[serde(default)]
    on_full: OnFull,
    /// Drop what has waited for longer than this.
    max_queue_age: Option<Period>,
    /// Acknowledge only what would outlast a power cut.
    fsync: Option<Flag>,
    /// The most requests in flight.
    concurrency: Option<u32>,
    /// How long the backend may fail on a request before it is probed.
    give_up_after: Option<Period>,
    /// Add the unit and `_total` to OTLP names.
    #[serde(default = "crate::yes")]
    suffixes: bool,
    /// Add the `otel_scope_*` labels.
    #[serde(default)]
    scope_labels: bool,
    /// Where OTLP resource attributes go.
    #[serde(default)]
    resource_attributes: ResourceAttributes,
}

impl component::Config<dyn Exporter> for Config {
    fn build(self, context: &Context<'_>) -> Result<Box<dyn Exporter>, ConfigError> {
        let Self { url, timeout, suffixes, scope_labels, resource_attributes, .. } = self;
        let Self { version, metadata, exemplars, native_histograms, .. } = self;
        let access = Access::new(self.headers, self.tls, self.auth, self.proxy, context)?;
        let content = Content { version, metadata, exemplars, native_histograms };
        let options = Options { suffixes, scope_labels, resource_attributes };
        let encoder = move || backend::encoder(content, options);
        let name = context.meter.name().to_owned();
        let connect = move || {
            let client = Client::new([&url], &access, timeout.0, false)?;
            Ok(Backend::new(client, url.clone(), content, &name))
        };
        let packing = Packing { format: Format::RemoteWrite, compression: Compression::Snappy };
        let settings =
            Settings::new(self.max_queue_size, self.max_queue_age, self.on_full, self.fsync)
                .with_concurrency(self.concurrency)?
                .giving_up_after(self.give_up_after);
        Ok(Box::new(Delivery::new(&context.meter, settings, encoder, packing, connect)))
    }
}
