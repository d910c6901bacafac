//! Receives Prometheus remote write.

mod request;

use std::sync::Arc;

use gpupipe_net::http::{Headers, Request, Response, Senders, Server, ServerTls, text_reply};
use gpupipe_pipeline::component::{self, Context, Receiver, StartError, Stop, Task};
use gpupipe_pipeline::config::{ConfigError, Listen};
use gpupipe_pipeline::engine::Appender;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::ingest::{Gate, Ingest};

const PATH: &str = "/api/v1/write";

const LISTEN: Listen = Listen::loopback(9201);

/// `type = "remote_write"`
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The address to listen on.
    #[schemars(extend("default" = LISTEN))]
    listen: Option<Listen>,
    /// The certificate to show, and those to ask for.
    tls: Option<ServerTls>,
    /// Who may send, and as which tenant.
    auth: Option<Senders>,
    /// The label that is forced on a tenant's series.
    tenant_label: Option<String>,
    /// Added to every response.
    headers: Headers,
}

impl component::Config<dyn Receiver> for Config {
    fn build(self, context: &Context<'_>) -> Result<Box<dyn Receiver>, ConfigError> {
        let gate = Gate::new(self.tls, self.auth, self.headers, self.tenant_label, context)?;
        Ok(Box::new(Listener { listen: self.listen.unwrap_or(LISTEN), gate }))
    }
}

struct Listener {
    listen: Listen,
    gate: Gate,
}

impl Receiver for Listener {
    fn start(self: Box<Self>, appender: Appender, stop: Stop) -> Result<Task, StartError> {
        let server = Server::bind(self.listen, "`listen`", &self.gate.entrance)?;
        let name = appender.meter().name();
        tracing::info!("receiver `{name}`: remote write on {}{PATH}", server.url());
        // It is there at 0, or `increase()` would miss the first.
        request::dropped_exemplars(appender.meter());
        let ingest = Arc::new(Ingest::behind(self.gate, appender));
        Ok(Box::pin(server.serve(stop, move |request| answer(ingest.clone(), request))))
    }
}

async fn answer(ingest: Arc<Ingest>, request: Request) -> Response {
    match ingest.admit(request).await {
        Ok(request) => request::answer(ingest, request).await,
        Err(refusal) => {
            ingest.refused(&refusal);
            text_reply(refusal.status, refusal.message)
        }
    }
}
