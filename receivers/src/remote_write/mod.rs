//! Receives Prometheus remote write.

mod request;

use std::sync::Arc;

use gpupipe_pipeline::component::{self, Context, Receiver, StartError, Stop, Task};
use gpupipe_pipeline::config::{ConfigError, Listen};
use gpupipe_pipeline::engine::Inlet;
use gpupipe_wire::http::Server;
use request::answer;
use serde::Deserialize;

use crate::ingest::Ingest;

const PATH: &str = "/api/v1/write";

/// `type = "remote_write"`
#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The address to listen on.
    listen: Listen,
}

impl Default for Config {
    fn default() -> Self {
        Self { listen: Listen::loopback(9201) }
    }
}

impl component::Config<dyn Receiver> for Config {
    fn build(self, _: &Context<'_>) -> Result<Box<dyn Receiver>, ConfigError> {
        Ok(Box::new(self))
    }
}

impl Receiver for Config {
    fn start(self: Box<Self>, inlet: Inlet, stop: Stop) -> Result<Task, StartError> {
        let server = Server::bind(self.listen, "`listen`")?;
        let name = inlet.meter().name();
        tracing::info!("receiver `{name}`: remote write on http://{}{PATH}", server.address());
        let ingest = Arc::new(Ingest::new(inlet));
        Ok(Box::pin(server.serve(stop, move |request| answer(ingest.clone(), request))))
    }
}
