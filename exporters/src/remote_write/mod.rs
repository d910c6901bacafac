//! Pushes Prometheus remote write.

mod backend;

use backend::{Backend, Content, Version};
use gpupipe_net::http::{Access, Client, ClientTls, Credentials, Headers, Proxy, Url};
use gpupipe_pipeline::component::{self, Context, Exporter};
use gpupipe_pipeline::config::{ConfigError, Flag, Period, Size};
use gpupipe_wire::compress::Compression;
use gpupipe_wire::translate::{Options, ResourceAttributes};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::delivery::{self, Delivery, Format, OnFull, Packing, Settings};

/// `type = "remote_write"`
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The backend's write URL, path included.
    url: Url,
    /// 2.0 also carries start times. It may change while data is queued.
    #[serde(default)]
    version: Version,
    /// Sends each metric's type, unit, and help up to 2 KiB: under 2.0 in every series, and under
    /// 1.0 about once a minute. By default on under 2.0.
    metadata: Option<bool>,
    /// Sends exemplars. By default on under 2.0.
    exemplars: Option<bool>,
    /// Sends exponential histograms as native ones. Without it they are dropped as `unsupported`.
    /// By default on under 2.0.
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
    /// Adds the unit and `_total` to OTLP names: the counter `hw.energy` in `J` becomes
    /// `hw_energy_joules_total`.
    #[serde(default = "yes")]
    suffixes: bool,
    /// Adds the `otel_scope_*` labels.
    #[serde(default)]
    scope_labels: bool,
    /// `labels` puts OTLP resource attributes on every series, which keeps resources apart.
    /// `target_info` puts them on one series for each `job` and `instance`.
    #[serde(default)]
    resource_attributes: ResourceAttributes,
}

fn yes() -> bool {
    true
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
