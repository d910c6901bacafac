//! Receives OTLP metrics over gRPC, and over HTTP as protobuf or JSON.

use std::sync::Arc;
use std::time::Duration;

use gpupipe_pipeline::component::{self, Context, Receiver, StartError, Stop, Task};
use gpupipe_pipeline::config::{ConfigError, Listen};
use gpupipe_pipeline::engine::Inlet;
use gpupipe_wire::compress::Compression;
use gpupipe_wire::http::{Request, Response, Server, grpc, header, reply};
use gpupipe_wire::otlp;
use http::StatusCode;
use prost::Message;
use serde::Deserialize;
use serde_json::json;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::ingest::{Ingest, Refusal, content_encoding, expect_post, media_type};

const PROTOBUF: &str = "application/x-protobuf";
const JSON: &str = "application/json";

/// `type = "otlp"`. Only the addresses given are opened, or both defaults if none is.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The address for gRPC.
    grpc: Option<Listen>,
    /// The address for HTTP.
    http: Option<Listen>,
}

impl component::Config<dyn Receiver> for Config {
    fn build(self, _: &Context<'_>) -> Result<Box<dyn Receiver>, ConfigError> {
        Ok(Box::new(match self {
            Self { grpc: None, http: None } => {
                Self { grpc: Some(Listen::loopback(4317)), http: Some(Listen::loopback(4318)) }
            }
            given => given,
        }))
    }
}

impl Receiver for Config {
    fn start(self: Box<Self>, inlet: Inlet, stop: Stop) -> Result<Task, StartError> {
        let open = |listen: Option<Listen>, key: &str| {
            let server =
                listen.map(|listen| Server::bind(listen, &format!("`{key}`"))).transpose()?;
            let name = inlet.meter().name();
            Ok(server
                .inspect(|s| tracing::info!("receiver `{name}`: OTLP/{key} on {}", s.address())))
        };
        let (grpc, http) = (open(self.grpc, "grpc")?, open(self.http, "http")?);
        let ingest = Arc::new(Ingest::new(inlet));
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
    let outcome = if is_grpc {
        take_grpc(&ingest, request).await
    } else {
        take_http(&ingest, request, &media_type).await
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
        .ok_or_else(|| Refusal::new(StatusCode::BAD_REQUEST, "use gzip, or no compression"))?;
    let body = charge.decompress(body, compression)?;
    let body = if media_type == JSON { otlp::json::to_protobuf(&body)?.into() } else { body };
    take(ingest, &body).await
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
        (true, _) => {
            let status = StatusCode::UNSUPPORTED_MEDIA_TYPE;
            return Err(Refusal::new(status, "use gzip, or no compression"));
        }
    };
    take(ingest, &charge.decompress(message, compression)?).await
}

async fn take(ingest: &Ingest, protobuf: &[u8]) -> Result<otlp::Response, Refusal> {
    let mut batch = ingest.inlet.batch();
    let decoded = otlp::decode(protobuf, &mut batch)?;
    let rejections =
        ingest.inlet.submit(batch, |batch, store| decoded.intern(batch, store)).await?;
    ingest.account(&rejections, "a request");
    Ok(otlp::Response { rejected_points: rejections.total(), message: rejections.example().into() })
}
