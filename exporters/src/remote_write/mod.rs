//! The `remote_write` exporter: pushes Prometheus remote write 1.0 or 2.0.

mod backend;

use backend::{Backend, Content, Version};
use gpupipe_net::http::{Client, Url};
use gpupipe_pipeline::component::{self, Context, Exporter};
use gpupipe_pipeline::config::ConfigError;
use gpupipe_wire::compress::Compression;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::delivery::{Delivery, Format, Packing};
use crate::shared_keys::with_shared_keys;

with_shared_keys! {
    [translation, timeout, queue, retry, client]
    /// `type = "remote_write"`
    #[derive(Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct Config {
        /// The backend's write URL, path included.
        url: Url,
        /// The version of remote write. 2.0 also carries start times. The version may be changed
        /// while data is queued.
        #[serde(default)]
        version: Version,
        /// Sends each metric's type, unit, and help up to 2 KiB: under 2.0 in every series, and
        /// under
        /// 1.0 about once a minute. By default on under 2.0.
        metadata: Option<bool>,
        /// Sends exemplars. By default on under 2.0.
        exemplars: Option<bool>,
        /// Sends exponential histograms as native histograms. Otherwise they are dropped as
        /// `unsupported`. By default on under 2.0.
        native_histograms: Option<bool>,
    }
}

impl component::Config<dyn Exporter> for Config {
    fn build(self, context: &Context<'_>) -> Result<Box<dyn Exporter>, ConfigError> {
        let client_settings = self.client_settings(context)?;
        let settings = self.delivery_settings()?;
        let options = self.translation_options();
        let Self { url, timeout, version, metadata, exemplars, native_histograms, .. } = self;
        let content = Content { version, metadata, exemplars, native_histograms };
        let encoder = move || backend::encoder(content, options);
        let span = context.meter.span().clone();
        let connect = move || {
            let client = Client::new([&url], &client_settings, timeout.0, false)?;
            Ok(Backend::new(client, url.clone(), content, span.clone()))
        };
        let packing = Packing { format: Format::RemoteWrite, compression: Compression::Snappy };
        Ok(Box::new(Delivery::new(&context.meter, settings, encoder, packing, connect)))
    }
}
