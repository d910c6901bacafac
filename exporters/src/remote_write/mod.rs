//! The `remote_write` exporter: pushes Prometheus remote write 1.0 or 2.0.

mod backend;
#[cfg(feature = "simulation")]
mod in_process;

use backend::{Backend, Content, Version};
use gpupipe_net::http::{Client, Url};
use gpupipe_pipeline::component::{self, Context, Exporter, StartError};
use gpupipe_pipeline::config::ConfigError;
use gpupipe_pipeline::metrics::Meter;
use gpupipe_wire::compress::Compression;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::delivery::{Delivery, Format, Packing, Transport};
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

impl Config {
    fn content(&self) -> Content {
        let Self { version, metadata, exemplars, native_histograms, .. } = *self;
        Content { version, metadata, exemplars, native_histograms }
    }

    /// Builds the exporter, with transports that `connect` opens.
    fn build_with<T: Transport>(
        &self,
        meter: &Meter,
        connect: impl FnMut() -> Result<T, StartError> + Send + 'static,
    ) -> Result<Box<dyn Exporter>, ConfigError> {
        let settings = self.delivery_settings()?;
        let (content, options) = (self.content(), self.translation_options());
        let encoder = move || backend::encoder(content, options);
        let packing = Packing { format: Format::RemoteWrite, compression: Compression::Snappy };
        Ok(Box::new(Delivery::new(meter, settings, encoder, packing, connect)))
    }
}

impl component::Config<dyn Exporter> for Config {
    fn build(self, context: &Context<'_>) -> Result<Box<dyn Exporter>, ConfigError> {
        let client_settings = self.client_settings(context)?;
        let (url, timeout, content) = (self.url.clone(), self.timeout.0, self.content());
        let span = context.meter.span().clone();
        self.build_with(&context.meter, move || {
            let client = Client::new([&url], &client_settings, timeout, false)?;
            Ok(Backend::new(client, url.clone(), content, span.clone()))
        })
    }
}
