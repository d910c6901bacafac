//! Receives OTLP metrics over gRPC, and over HTTP as protobuf or JSON.

use std::sync::Arc;
use std::time::Duration;

use gpupipe_net::http::{
    Headers, Request, Response, Senders, Server, ServerTls, grpc, header, reply,
};
use gpupipe_pipeline::component::{self, Context, Receiver, StartError, Stop, Task};
use gpupipe_pipeline::config::{ConfigError, Listen};
use gpupipe_pipeline::engine::Appender;
use gpupipe_wire::compress::Compression;
use gpupipe_wire::otlp;
use http::StatusCode;
use http::request::Parts;
use prost::Message;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::ingest::{Gate, Ingest, Refusal, content_encoding, expect_post, media_type};

const PROTOBUF: &str = "application/x-protobuf";
const JSON: &str = "application/json";
const ENCODINGS: &str = "use gzip, zstd, or no compression";

/// `type = "otlp"`. Only the addresses given are opened, or both defaults if none is.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The address for gRPC. If neither is given, `127.0.0.1:4317`.
    grpc: Option<Listen>,
    /// The address for HTTP. If neither is given, `127.0.0.1:4318`.
    http: Option<Listen>,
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
        let (grpc, http) = match (self.grpc, self.http) {
            (None, None) => (Some(Listen::loopback(4317)), Some(Listen::loopback(4318))),
            given => given,
        };
        let gate = Gate::new(self.tls, self.auth, self.headers, self.tenant_label, context)?;
        Ok(Box::new(Listener { grpc, http, gate }))
    }
}

struct Listener {
    grpc: Option<Listen>,
    http: Option<Listen>,
    gate: Gate,
}

impl Receiver for Listener {
    fn start(self: Box<Self>, appender: Appender, stop: Stop) -> Result<Task, StartError> {
        let open = |listen: Option<Listen>, key: &str| {
            let Some(listen) = listen else { return Ok(None) };
            let server = Server::bind(listen, &format!("`{key}`"), &self.gate.entrance)?;
            let (name, tls) =
                (appender.meter().name(), if server.is_secure() { " with TLS" } else { "" });
            tracing::info!("receiver `{name}`: OTLP/{key} on {}{tls}", server.address());
            Ok(Some(server))
        };
        let (grpc, http) = (open(self.grpc, "grpc")?, open(self.http, "http")?);
        let ingest = Arc::new(Ingest::behind(self.gate, appender));
        Ok(Box::pin(async move {
            let serve = async |server: Option<Server>| {
                let (Some(server), ingest) = (server, ingest.clone()) else { return };
                server.serve(stop.clone(), move |request| answer(ingest.clone(), request)).await;
            };
            tokio::join!(serve(grpc), serve(http));
        }))
    }
}

/// The content type tells the transports apart, so a sender on the wrong port still gets through.
async fn answer(ingest: Arc<Ingest>, request: Request) -> Response {
    let media_type = media_type(request.headers());
    let is_grpc = media_type.starts_with(grpc::CONTENT_TYPE);
    let outcome = match ingest.admit(request).await {
        Ok(request) if is_grpc => take_grpc(&ingest, request).await,
        Ok(request) => take_http(&ingest, request, &media_type).await,
        Err(refusal) => Err(refusal),
    };
    let outcome = outcome.inspect_err(|refusal| ingest.refused(refusal));
    if is_grpc {
        return grpc::respond(
            outcome.map(|response| response.encode()).map_err(|r| grpc_status(&r)),
        );
    }
    match (outcome, media_type == JSON) {
        (Ok(response), false) => reply(StatusCode::OK, PROTOBUF, response.encode()),
        (Ok(otlp::Response { rejected_points: 0, .. }), true) => reply(StatusCode::OK, JSON, "{}"),
        (Ok(otlp::Response { rejected_points, message }), true) => {
            let partial =
                json!({"rejectedDataPoints": rejected_points.to_string(), "errorMessage": message});
            reply(StatusCode::OK, JSON, json!({"partialSuccess": partial}).to_string())
        }
        (Err(refusal), json) => {
            let (code, message) = (grpc_status(&refusal).code() as i32, refusal.message.clone());
            refusal.complete(if json {
                reply(refusal.status, JSON, json!({"code": code, "message": message}).to_string())
            } else {
                let status = tonic_types::Status { code, message, details: Vec::new() };
                reply(refusal.status, PROTOBUF, status.encode_to_vec())
            })
        }
    }
}

fn grpc_status(refusal: &Refusal) -> Status {
    let code = match refusal.status {
        StatusCode::BAD_REQUEST => Code::InvalidArgument,
        StatusCode::UNAUTHORIZED => Code::Unauthenticated,
        StatusCode::FORBIDDEN => Code::PermissionDenied,
        StatusCode::PAYLOAD_TOO_LARGE => Code::ResourceExhausted,
        StatusCode::REQUEST_TIMEOUT => Code::DeadlineExceeded,
        StatusCode::SERVICE_UNAVAILABLE => {
            let retry = ErrorDetails::with_retry_info(Some(Duration::from_secs(1)));
            return Status::with_error_details(Code::Unavailable, &refusal.message, retry);
        }
        _ => Code::Unimplemented,
    };
    Status::new(code, &refusal.message)
}

async fn take_http(
    ingest: &Ingest,
    request: Request,
    media_type: &str,
) -> Result<otlp::Response, Refusal> {
    let (head, body) = request.into_parts();
    let mut charge = ingest.allowance.charge();
    let body = charge.read(body).await?;
    expect_post(&head, otlp::HTTP_PATH)?;
    if ![PROTOBUF, JSON].contains(&media_type) {
        let message = format_args!("set Content-Type to {PROTOBUF} or {JSON}");
        return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
    }
    let compression = content_encoding(&head.headers, Compression::None)
        .ok_or_else(|| Refusal::new(StatusCode::BAD_REQUEST, ENCODINGS))?;
    let body = charge.decompress(body, compression)?;
    let body = if media_type == JSON { otlp::json::to_protobuf(&body)?.into() } else { body };
    take(ingest, &head, &body).await
}

async fn take_grpc(ingest: &Ingest, request: Request) -> Result<otlp::Response, Refusal> {
    let (head, body) = request.into_parts();
    let mut charge = ingest.allowance.charge();
    let body = charge.read(body).await?;
    expect_post(&head, otlp::GRPC_PATH)?;
    let (compressed, message) = grpc::unframe(&body)?;
    let compression = match (compressed, header(&head.headers, grpc::ENCODING)) {
        (false, _) => Compression::None,
        (true, "gzip") => Compression::Gzip,
        (true, "zstd") => Compression::Zstd,
        (true, _) => return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, ENCODINGS)),
    };
    take(ingest, &head, &charge.decompress(message, compression)?).await
}

async fn take(ingest: &Ingest, head: &Parts, protobuf: &[u8]) -> Result<otlp::Response, Refusal> {
    let mut batch = ingest.appender.batch();
    let decoded = otlp::decode(protobuf, &mut batch)?;
    let rejections =
        ingest.submit(head, batch, |batch, store| decoded.intern(batch, store)).await?;
    ingest.account(&rejections, "a request");
    Ok(otlp::Response { rejected_points: rejections.total(), message: rejections.example().into() })
}
