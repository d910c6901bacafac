//! A `remote_write` exporter whose backend is a function, for the simulation of the engine.

use bytes::Bytes;
use gpupipe_pipeline::component::{Exporter, Receipt};
use gpupipe_pipeline::config::ConfigError;
use gpupipe_pipeline::metrics::Meter;

use super::Config;
use crate::delivery::{Outcome, Transport};

struct InProcess<F>(F);

impl<F: Fn(Bytes) -> Receipt + Send + 'static> Transport for InProcess<F> {
    async fn send(&mut self, body: Bytes) -> Outcome {
        let accepted = (self.0)(body);
        if accepted.await { Outcome::ACCEPTED } else { Outcome::retry("the backend is down") }
    }
}

impl Config {
    /// Builds the exporter, which gives each request's body to `send` in place of posting it. A request
    /// for which `send` gives false is retried.
    pub fn build_in_process(
        &self,
        meter: &Meter,
        send: impl Fn(Bytes) -> Receipt + Clone + Send + 'static,
    ) -> Result<Box<dyn Exporter>, ConfigError> {
        self.build_with(meter, move || Ok(InProcess(send.clone())))
    }
}
