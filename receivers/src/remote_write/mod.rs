//! Receives Prometheus remote write, versions 1.0 and 2.0.

mod request;

use std::sync::Arc;

use gpupipe_net::http::{Headers, ListenerAuth, Server, ServerTls};
use gpupipe_pipeline::component::{self, Context, Receiver, StartError, Stop, Task};
use gpupipe_pipeline::config::{ConfigError, Listen};
use gpupipe_pipeline::engine::Appender;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::ingest::{Ingest, PushConfig};

const LISTEN: Listen = Listen::loopback(9201);

/// `type = "remote_write"`
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The address to listen on.
    #[schemars(extend("default" = LISTEN))]
    listen: Option<Listen>,
    /// Turns TLS on: the server's certificate, and the client certificates to ask for.
    tls: Option<ServerTls>,
    /// The credentials that may send, and the tenant of each.
    auth: Option<ListenerAuth>,
    /// The label that is set to the sender's tenant on each of the sender's series.
    tenant_label: Option<String>,
    /// Headers to add to every response.
    headers: Headers,
}

impl component::Config<dyn Receiver> for Config {
    fn build(self, context: &Context<'_>) -> Result<Box<dyn Receiver>, ConfigError> {
        let push = PushConfig::new(self.tls, self.auth, self.headers, self.tenant_label, context)?;
        Ok(Box::new(Listener { listen: self.listen.unwrap_or(LISTEN), push }))
    }
}

struct Listener {
    listen: Listen,
    push: PushConfig,
}

impl Receiver for Listener {
    fn start(self: Box<Self>, appender: Appender, stop: Stop) -> Result<Task, StartError> {
        let server = Server::bind(self.listen, "`listen`", &self.push.listener)?;
        let meter = appender.meter();
        tracing::info!(parent: meter.span(), "remote write on {}{}", server.url(), request::PATH);
        // Register the counter at 0, or `increase()` would miss the first dropped exemplar.
        request::dropped_exemplars(meter);
        let ingest = Arc::new(Ingest::for_listener(self.push, appender));
        Ok(Box::pin(server.serve(stop, move |request| request::handle(ingest.clone(), request))))
    }
}
