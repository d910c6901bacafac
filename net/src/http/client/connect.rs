//! Opens a client's TCP connection: to the server, to a proxy, or through a proxy's tunnel.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::Uri;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tower_service::Service;

use super::error::ClientError;
use super::proxy::{ProxySelector, SelectedProxy};

type Error = Box<dyn std::error::Error + Send + Sync>;

/// Whether a proxy forwards the requests to `server` itself. A proxy cannot read TLS and speaks no
/// HTTP/2, so those requests go through a CONNECT tunnel instead.
pub(super) fn is_forwarded(server: &Uri, http2_only: bool) -> bool {
    !http2_only && server.scheme_str() == Some("http")
}

/// Opens TCP connections for hyper's pool, through a proxy if one is configured.
#[derive(Clone)]
pub(super) struct Connector {
    pub proxy_selector: Arc<ProxySelector>,
    pub http2_only: bool,
}

impl Connector {
    async fn connect(self, server: Uri) -> Result<Stream, Error> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let Some(SelectedProxy { uri, authorization }) = self.proxy_selector.select(&server) else {
            return Ok(Stream { io: tcp.call(server).await?, is_forwarded: false });
        };
        let failed = |error: &(dyn std::error::Error + 'static)| {
            let host = uri.authority().map(ToString::to_string).unwrap_or_default();
            format!("the proxy {host}: {}", ClientError::of(error))
        };
        if uri.scheme_str() != Some("http") {
            return Err(failed(&io::Error::other("only http:// proxies are supported")).into());
        }
        let is_forwarded = is_forwarded(&server, self.http2_only);
        let io = if is_forwarded {
            tcp.call(uri.clone()).await.map_err(|error| failed(&error))?
        } else {
            let mut tunnel = Tunnel::new(uri.clone(), tcp);
            if let Some(authorization) = authorization {
                tunnel = tunnel.with_auth(authorization);
            }
            tunnel.call(server).await.map_err(|error| failed(&error))?
        };
        Ok(Stream { io, is_forwarded })
    }
}

impl Service<Uri> for Connector {
    type Response = Stream;
    type Error = Error;
    type Future = Pin<Box<dyn Future<Output = Result<Stream, Error>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, server: Uri) -> Self::Future {
        Box::pin(self.clone().connect(server))
    }
}

/// A TCP stream that tells hyper whether to write absolute URLs, which a forwarding proxy needs.
pub(super) struct Stream {
    io: TokioIo<TcpStream>,
    is_forwarded: bool,
}

impl Connection for Stream {
    fn connected(&self) -> Connected {
        self.io.connected().proxy(self.is_forwarded)
    }
}

impl Read for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(context, buffer)
    }
}

impl Write for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}
