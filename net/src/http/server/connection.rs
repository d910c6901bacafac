//! Serves one connection to a listener: the TLS handshake, its requests, and its shutdown.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use gpupipe_pipeline::component::Stop;
use http::header::{CONNECTION, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, StatusCode, Version};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use rustls::pki_types::CertificateDer;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tracing::Instrument;

use super::activity::Activity;
use super::config::{ListenerConfig, VerifiedCertificate};
use super::limits::{self, Reason, Refusals};
use super::tls::HandshakeConfig;
use crate::http::grpc;
use crate::http::message::{Request, Response, discard, header, text_reply};

/// The first byte of every TLS connection.
const TLS_HANDSHAKE: u8 = 0x16;
const NOT_TLS: &str = "this port speaks TLS; use https://";
const NOT_TRUSTED: &str = "the client's certificate is no longer trusted";

/// The state that all of a listener's connections share.
pub(super) struct Shared<H> {
    pub config: ListenerConfig,
    pub refusals: Refusals,
    pub stop: Stop,
    pub handler: H,
}

/// Whether a TLS handshake succeeded, failed or was never begun by the client.
enum Handshake {
    Done(Box<TlsStream<TcpStream>>),
    /// The client sent nothing. This is not counted as a failure, because a check that the port is
    /// open behaves this way.
    Silent,
    /// The client's first byte was not TLS.
    Plaintext(TcpStream),
    Failed(std::io::Error, TcpStream),
}

async fn handshake(stream: TcpStream, handshake_config: &HandshakeConfig) -> Handshake {
    let mut first = [0];
    if !matches!(stream.peek(&mut first).await, Ok(1..)) {
        return Handshake::Silent;
    }
    if first != [TLS_HANDSHAKE] {
        return Handshake::Plaintext(stream);
    }
    match TlsAcceptor::from(handshake_config.config.clone()).accept(stream).into_fallible().await {
        Ok(stream) => Handshake::Done(Box::new(stream)),
        Err((error, stream)) => Handshake::Failed(error, stream),
    }
}

/// One accepted connection.
pub(super) struct Connection<H> {
    shared: Arc<Shared<H>>,
    peer: SocketAddr,
    /// If the connection is refused, the reason with which each of its requests is answered.
    refusal: Option<Arc<str>>,
    /// The TLS settings that the connection's handshake used.
    handshake_config: Option<Arc<HandshakeConfig>>,
    /// The certificate chain that the client presented.
    chain: Vec<CertificateDer<'static>>,
}

impl<H, F> Connection<H>
where
    H: Fn(Request) -> F + Send + Sync + 'static,
    F: Future<Output = Response> + Send + 'static,
{
    pub(super) fn new(shared: Arc<Shared<H>>, peer: SocketAddr, refusal: Option<Arc<str>>) -> Self {
        Self { shared, peer, refusal, handshake_config: None, chain: Vec::new() }
    }

    pub(super) async fn run(mut self, stream: TcpStream) {
        stream.set_nodelay(true).ok();
        let shared = self.shared.clone();
        let span = shared.config.0.meter.span();
        tracing::debug!(parent: span, peer = %self.peer, "connection accepted");
        let Some(tls) = &shared.config.0.tls else { return self.serve_http(stream).await };
        let Some(handshake_config) = tls.get() else { return };
        // The TLS futures are boxed, so that a connection without TLS does not pay for their size.
        let handshake =
            timeout(limits::HANDSHAKE_TIMEOUT, Box::pin(handshake(stream, &handshake_config)));
        let Some(result) = shared.stop.run_until_cancelled(handshake).await else { return };
        match result {
            Ok(Handshake::Silent) => {}
            Ok(Handshake::Done(stream)) => {
                self.chain = stream.get_ref().1.peer_certificates().unwrap_or_default().into();
                self.handshake_config = Some(handshake_config);
                tracing::debug!(
                    parent: span,
                    peer = %self.peer,
                    client_certificates = self.chain.len(),
                    "TLS handshake done"
                );
                Box::pin(self.serve_http(stream)).await;
            }
            Ok(Handshake::Plaintext(stream)) => {
                shared.refusals.add(Reason::Tls, self.peer, NOT_TLS);
                self.refusal = Some(NOT_TLS.into());
                timeout(limits::REFUSAL_TIMEOUT, self.serve_http(stream)).await.ok();
            }
            Ok(Handshake::Failed(error, mut stream)) => {
                shared.refusals.add(Reason::Tls, self.peer, format_args!("TLS failed: {error}"));
                // Read and discard what the client still sends. Closing with unread bytes would
                // reset the connection, and the client would lose the TLS alert that says why it
                // failed.
                stream.shutdown().await.ok();
                let mut sink = tokio::io::sink();
                timeout(limits::CLOSE_TIMEOUT, tokio::io::copy(&mut stream, &mut sink)).await.ok();
            }
            Err(_) => {
                let cause = format!("the TLS handshake took over {:?}", limits::HANDSHAKE_TIMEOUT);
                shared.refusals.add(Reason::Slow, self.peer, cause);
            }
        }
    }

    /// The listener's TLS settings, if they have changed since this connection's handshake.
    fn changed_handshake_config(&self) -> Option<Arc<HandshakeConfig>> {
        let original = self.handshake_config.as_ref()?;
        let current = self.shared.config.0.tls.as_ref()?.get()?;
        if Arc::ptr_eq(original, &current) { None } else { Some(current) }
    }

    /// Answers one request. Cancelling `close` shuts the connection down after the response.
    async fn answer(self: Arc<Self>, mut request: Request, close: Stop) -> Response {
        let started = Instant::now();
        // The log leaves out the URL's query, because it may hold a secret.
        tracing::debug!(
            peer = %self.peer,
            method = %request.method(),
            path = request.uri().path(),
            version = ?request.version(),
            "request received"
        );
        // If the listener's trusted authorities have changed since the handshake, close the
        // connection after this response. Also refuse this request if the client's certificate is
        // no longer trusted.
        let mut revoked = None;
        if let Some(current) = self.changed_handshake_config() {
            close.cancel();
            if !current.accepts(&self.chain) {
                revoked = Some(NOT_TRUSTED);
            }
        }
        let mut response = if let Some(cause) = self.refusal.as_deref().or(revoked) {
            let response = unavailable(request, cause).await;
            close.cancel();
            response
        } else {
            request.extensions_mut().insert(self.peer);
            if !self.chain.is_empty() {
                request.extensions_mut().insert(VerifiedCertificate);
            }
            (self.shared.handler)(request).await
        };
        self.shared.config.add_response_headers(&mut response);
        tracing::debug!(
            peer = %self.peer,
            status = response.status().as_u16(),
            grpc_code = grpc::status(response.headers()).map(|status| i32::from(status.code())),
            duration = ?started.elapsed(),
            "request answered"
        );
        response
    }

    /// Serves HTTP/1.1 or HTTP/2 until the client closes, the connection idles, or the listener
    /// stops.
    async fn serve_http(self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let mut builder = auto::Builder::new(TokioExecutor::new());
        builder.http1().max_buf_size(limits::BUFFER_BYTES).header_read_timeout(None);
        builder
            .http2()
            .max_header_list_size(limits::HTTP2_HEADER_BYTES)
            .max_frame_size(limits::BUFFER_BYTES as u32)
            .max_concurrent_streams(limits::HTTP2_STREAMS)
            .initial_connection_window_size(limits::HTTP2_WINDOW_BYTES);
        let this = Arc::new(self);
        let activity = Activity::new();
        let Shared { config, refusals, stop, .. } = &*this.shared;
        let peer = this.peer;
        let close = stop.child_token();
        let service = service_fn(|request| {
            let running = activity.begin();
            // HTTP/2 runs each request in a task of its own, so the span is attached per request.
            let span = config.0.meter.span().clone();
            let answer = this.clone().answer(request, close.clone()).instrument(span);
            async move {
                let _running = running;
                Ok::<_, Infallible>(answer.await)
            }
        });
        let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
        tokio::select! {
            outcome = connection.as_mut() => {
                // Only oversized headers are logged. The client reports any other failure itself.
                let error = outcome.err().and_then(|error| error.downcast::<hyper::Error>().ok());
                if error.is_some_and(|error| error.is_parse_too_large()) {
                    let kib = limits::BUFFER_BYTES >> 10;
                    let cause = format!("the headers are over the limit of {kib} KiB, or 100 lines");
                    refusals.add(Reason::Headers, peer, cause);
                }
                return;
            }
            was_used = activity.idle_timeout() => if !was_used {
                let cause = format!("no request within {:?}", limits::FIRST_REQUEST_TIMEOUT);
                refusals.add(Reason::Slow, peer, cause);
            },
            () = close.cancelled() => {}
        }
        connection.as_mut().graceful_shutdown();
        tokio::select! {
            _ = connection => {}
            () = activity.idle_for(limits::CLOSE_TIMEOUT) => {}
        }
    }
}

/// Refuses a request with HTTP 503 or gRPC `UNAVAILABLE`, the only refusal after which every kind
/// of sender keeps its data.
async fn unavailable(request: Request, cause: &str) -> Response {
    let is_grpc = header(request.headers(), CONTENT_TYPE).starts_with(grpc::CONTENT_TYPE);
    let is_http1 = request.version() < Version::HTTP_2;
    discard(request).await;
    if is_grpc {
        return grpc::respond(Err(tonic::Status::unavailable(cause)));
    }
    let mut response = text_reply(StatusCode::SERVICE_UNAVAILABLE, cause);
    response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
    if is_http1 {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}
