//! One connection, from its handshake to its end.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;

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

use super::activity::Activity;
use super::config::VerifiedCertificate;
use super::limits::{self, Reason, Refusals};
use super::tls::HandshakeConfig;
use super::{ListenerConfig, Request, Response, discard, text_reply};
use crate::http::{grpc, header};

/// The first byte of every TLS connection.
const TLS_HANDSHAKE: u8 = 0x16;
const NOT_TLS: &str = "this port speaks TLS; use https://";
const NOT_TRUSTED: &str = "the client's certificate is no longer trusted";

/// What a listener's connections share.
pub(super) struct Shared<H> {
    pub config: ListenerConfig,
    pub refusals: Refusals,
    pub stop: Stop,
    pub handler: H,
}

pub(super) struct Connection<H> {
    shared: Arc<Shared<H>>,
    peer: SocketAddr,
    /// What all of its requests are told, if it is refused.
    refusal: Option<Arc<str>>,
    /// Those of its handshake.
    handshake_config: Option<Arc<HandshakeConfig>>,
    /// The certificates that its client showed.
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
        let Some(tls) = &shared.config.0.tls else { return self.serve_http(stream).await };
        let Some(handshake_config) = tls.get() else { return };
        let handshake = async {
            let mut first = [0];
            // A check that the port is open sends nothing, and is no failure.
            stream.peek(&mut first).await.ok().filter(|&read| read > 0)?;
            if first != [TLS_HANDSHAKE] {
                return Some(Err((None, stream)));
            }
            let accept =
                TlsAcceptor::from(handshake_config.config.clone()).accept(stream).into_fallible();
            Some(accept.await.map_err(|(error, stream)| (Some(error), stream)))
        };
        // Boxed, here and below, so that a connection without TLS is no larger for it.
        let handshake = timeout(limits::HANDSHAKE_TIMEOUT, Box::pin(handshake));
        match shared.stop.run_until_cancelled(handshake).await {
            None | Some(Ok(None)) => {}
            Some(Ok(Some(Ok(stream)))) => {
                self.chain = stream.get_ref().1.peer_certificates().unwrap_or_default().into();
                self.handshake_config = Some(handshake_config);
                Box::pin(self.serve_http(stream)).await;
            }
            Some(Ok(Some(Err((None, stream))))) => {
                shared.refusals.add(Reason::Tls, self.peer, NOT_TLS);
                self.refusal = Some(NOT_TLS.into());
                timeout(limits::REFUSAL_TIMEOUT, self.serve_http(stream)).await.ok();
            }
            Some(Ok(Some(Err((Some(error), mut stream))))) => {
                shared.refusals.add(Reason::Tls, self.peer, format_args!("TLS failed: {error}"));
                // To close over unread bytes would reset the connection, and lose the alert.
                stream.shutdown().await.ok();
                let mut sink = tokio::io::sink();
                timeout(limits::CLOSE_TIMEOUT, tokio::io::copy(&mut stream, &mut sink)).await.ok();
            }
            Some(Err(_)) => {
                let cause = format!("the TLS handshake took over {:?}", limits::HANDSHAKE_TIMEOUT);
                shared.refusals.add(Reason::Slow, self.peer, cause);
            }
        }
    }

    /// The present terms, unless they are those of its handshake.
    fn changed_handshake_config(&self) -> Option<Arc<HandshakeConfig>> {
        let (own, present) =
            (self.handshake_config.as_ref()?, self.shared.config.0.tls.as_ref()?.get()?);
        (!Arc::ptr_eq(own, &present)).then_some(present)
    }

    async fn answer(self: Arc<Self>, mut request: Request, close: Stop) -> Response {
        // A connection must not outlast the trust in its certificate.
        let handshake_config = self.changed_handshake_config().inspect(|_| close.cancel());
        let revoked = handshake_config
            .filter(|handshake_config| !handshake_config.accepts(&self.chain))
            .map(|_| NOT_TRUSTED);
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
        self.shared.config.complete(&mut response);
        response
    }

    async fn serve_http(self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let mut builder = auto::Builder::new(TokioExecutor::new());
        builder.http1().max_buf_size(limits::BUFFER_BYTES).header_read_timeout(None);
        builder
            .http2()
            .max_header_list_size(limits::HTTP2_HEADER_BYTES)
            .max_frame_size(limits::BUFFER_BYTES as u32)
            .max_concurrent_streams(limits::HTTP2_STREAMS)
            .initial_connection_window_size(limits::HTTP2_WINDOW_BYTES);
        let (this, activity) = (Arc::new(self), Activity::new());
        let (Shared { refusals, stop, .. }, peer) = (&*this.shared, this.peer);
        let close = stop.child_token();
        let service = service_fn(|request| {
            let (running, answer) = (activity.begin(), this.clone().answer(request, close.clone()));
            async move {
                let _running = running;
                Ok::<_, Infallible>(answer.await)
            }
        });
        let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
        tokio::select! {
            outcome = connection.as_mut() => {
                // Any other failure is the client's to report.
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

/// 503 or its like, which is the one refusal on which every sender keeps its data.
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
