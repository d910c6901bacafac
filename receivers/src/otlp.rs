//! Receives OTLP metrics over gRPC, and over HTTP as protobuf or JSON.

use std::sync::Arc;
use std::time::Duration;

use gpupipe_net::http::{
    Headers, ListenerAuth, Request, Response, Server, ServerTls, grpc, header, reply,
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

use crate::ingest::{Ingest, PushConfig, Refusal, content_encoding, expect_post, media_type};

const PROTOBUF: &str = "application/x-protobuf";
const JSON: &str = "application/json";
const UNKNOWN_ENCODING: &str = "use gzip, zstd, or no compression";

/// `type = "otlp"`. Only the addresses given are opened, or both defaults if none is.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The address for gRPC. If neither `grpc` nor `http` is given, `127.0.0.1:4317`.
    grpc: Option<Listen>,
    /// The address for HTTP. If neither `grpc` nor `http` is given, `127.0.0.1:4318`.
    http: Option<Listen>,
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
        let (grpc, http) = match (self.grpc, self.http) {
            (None, None) => (Some(Listen::loopback(4317)), Some(Listen::loopback(4318))),
            given => given,
        };
        let push = PushConfig::new(self.tls, self.auth, self.headers, self.tenant_label, context)?;
        Ok(Box::new(Listener { grpc, http, push }))
    }
}

struct Listener {
    grpc: Option<Listen>,
    http: Option<Listen>,
    push: PushConfig,
}

impl Receiver for Listener {
    fn start(self: Box<Self>, appender: Appender, stop: Stop) -> Result<Task, StartError> {
        let bind = |listen: Option<Listen>, key: &str| {
            let Some(listen) = listen else { return Ok(None) };
            let server = Server::bind(listen, &format!("`{key}`"), &self.push.listener)?;
            let tls = if server.is_secure() { " with TLS" } else { "" };
            let address = server.address();
            tracing::info!(parent: appender.meter().span(), "OTLP/{key} on {address}{tls}");
            Ok(Some(server))
        };
        let grpc = bind(self.grpc, "grpc")?;
        let http = bind(self.http, "http")?;
        let ingest = Arc::new(Ingest::for_listener(self.push, appender));
        Ok(Box::pin(async move {
            let serve = async |server: Option<Server>| {
                let Some(server) = server else { return };
                let ingest = ingest.clone();
                server.serve(stop.clone(), move |request| handle(ingest.clone(), request)).await;
            };
            tokio::join!(serve(grpc), serve(http));
        }))
    }
}

/// Handles one OTLP request. The content type, not the port, tells gRPC from HTTP, so a sender that
/// uses the wrong port still gets through.
async fn handle(ingest: Arc<Ingest>, request: Request) -> Response {
    let media_type = media_type(request.headers());
    let is_grpc = media_type.starts_with(grpc::CONTENT_TYPE);
    let outcome = match ingest.authenticate(request).await {
        Ok(request) if is_grpc => receive_grpc(&ingest, request).await,
        Ok(request) => receive_http(&ingest, request, &media_type).await,
        Err(refusal) => Err(refusal),
    };
    match &outcome {
        Ok(response) => {
            let rejected = response.rejected_points;
            tracing::debug!(parent: ingest.span(), rejected, "acknowledged a request");
        }
        Err(refusal) => ingest.record_refusal(refusal),
    }
    if is_grpc {
        let encoded = outcome.map(|response| response.encode());
        grpc::respond(encoded.map_err(|refusal| grpc_status(&refusal)))
    } else if media_type == JSON {
        json_response(outcome)
    } else {
        protobuf_response(outcome)
    }
}

fn json_response(outcome: Result<otlp::Response, Refusal>) -> Response {
    match outcome {
        Ok(otlp::Response { rejected_points: 0, .. }) => reply(StatusCode::OK, JSON, "{}"),
        Ok(otlp::Response { rejected_points, message }) => {
            let partial =
                json!({"rejectedDataPoints": rejected_points.to_string(), "errorMessage": message});
            reply(StatusCode::OK, JSON, json!({"partialSuccess": partial}).to_string())
        }
        Err(refusal) => {
            let code = grpc_status(&refusal).code() as i32;
            let status = json!({"code": code, "message": refusal.message});
            refusal.add_headers(reply(refusal.status, JSON, status.to_string()))
        }
    }
}

fn protobuf_response(outcome: Result<otlp::Response, Refusal>) -> Response {
    match outcome {
        Ok(response) => reply(StatusCode::OK, PROTOBUF, response.encode()),
        Err(refusal) => {
            let status = tonic_types::Status {
                code: grpc_status(&refusal).code() as i32,
                message: refusal.message.clone(),
                details: Vec::new(),
            };
            refusal.add_headers(reply(refusal.status, PROTOBUF, status.encode_to_vec()))
        }
    }
}

/// Translates a refusal's HTTP status to a gRPC status. OTLP/HTTP's error bodies carry its code
/// too.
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

/// Reads an OTLP/HTTP request, as protobuf or JSON, and submits its points.
async fn receive_http(
    ingest: &Ingest,
    request: Request,
    media_type: &str,
) -> Result<otlp::Response, Refusal> {
    let (head, body) = request.into_parts();
    let mut charge = ingest.body_budget.charge();
    let body = charge.read(body).await?;
    expect_post(&head, otlp::HTTP_PATH)?;
    if ![PROTOBUF, JSON].contains(&media_type) {
        let message = format_args!("set Content-Type to {PROTOBUF} or {JSON}");
        return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
    }
    let compression = content_encoding(&head.headers, Compression::None)
        .ok_or_else(|| Refusal::new(StatusCode::BAD_REQUEST, UNKNOWN_ENCODING))?;
    let body = charge.decompress(body, compression)?;
    if media_type == JSON {
        let protobuf = otlp::json::to_protobuf(&body)?;
        drop(body);
        submit(ingest, &head, "otlp/json", &protobuf).await
    } else {
        submit(ingest, &head, "otlp/http", &body).await
    }
}

/// Reads an OTLP/gRPC request, and submits its points.
async fn receive_grpc(ingest: &Ingest, request: Request) -> Result<otlp::Response, Refusal> {
    let (head, body) = request.into_parts();
    let mut charge = ingest.body_budget.charge();
    let body = charge.read(body).await?;
    expect_post(&head, otlp::GRPC_PATH)?;
    let (compressed, message) = grpc::unframe(&body)?;
    let compression = match (compressed, header(&head.headers, grpc::ENCODING)) {
        (false, _) => Compression::None,
        (true, "gzip") => Compression::Gzip,
        (true, "zstd") => Compression::Zstd,
        (true, _) => {
            return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, UNKNOWN_ENCODING));
        }
    };
    let protobuf = charge.decompress(message, compression)?;
    submit(ingest, &head, "otlp/grpc", &protobuf).await
}

/// Decodes an `ExportMetricsServiceRequest`, and hands its points to the pipelines.
async fn submit(
    ingest: &Ingest,
    head: &Parts,
    protocol: &'static str,
    protobuf: &[u8],
) -> Result<otlp::Response, Refusal> {
    let mut batch = ingest.appender.batch();
    let decoded = otlp::decode(protobuf, &mut batch)?;
    let intern = |batch: &mut _, store: &mut _| decoded.intern(batch, store);
    let rejections = ingest.submit(head, protocol, protobuf.len(), batch, intern).await?;
    ingest.record_rejections(&rejections, "a request");
    Ok(otlp::Response { rejected_points: rejections.total(), message: rejections.example().into() })
}
