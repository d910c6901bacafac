use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use gpupipe_pipeline::component::{StartError, Stop};
use gpupipe_pipeline::config::Listen;
use gpupipe_pipeline::throttle::Throttle;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;

/// Further clients wait in the kernel's backlog.
const MAX_CONNECTIONS: usize = 16_384;
/// Above the time for which common clients keep an idle connection, so that they close it first.
const IDLE_TIMEOUT: Duration = Duration::from_secs(330);

/// A request, with its body still to be read. Its extensions hold the client's [`SocketAddr`].
pub type Request = http::Request<hyper::body::Incoming>;
/// A complete response.
pub type Response = http::Response<UnsyncBoxBody<Bytes, Infallible>>;

/// A response with a body.
pub fn reply(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()).boxed_unsync());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// A response of one line of text.
pub fn text_reply(status: StatusCode, line: impl std::fmt::Display) -> Response {
    reply(status, "text/plain; charset=utf-8", format!("{line}\n"))
}

/// An open port that speaks HTTP/1.1 and HTTP/2.
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
}

impl Server {
    /// Opens the port. `setting` says where the user can change it.
    pub fn bind(listen: Listen, setting: &str) -> Result<Self, StartError> {
        let open = || -> io::Result<Self> {
            let listener = std::net::TcpListener::bind(listen.0)?;
            listener.set_nonblocking(true)?;
            Ok(Self { address: listener.local_addr()?, listener: TcpListener::from_std(listener)? })
        };
        open().map_err(|error| {
            let advice = match error.kind() {
                io::ErrorKind::AddrInUse => format!(
                    "the port is already in use. Stop what holds it (`ss -ltnp 'sport = :{}'` \
                     shows it), or choose another with {setting}",
                    listen.0.port()
                ),
                io::ErrorKind::AddrNotAvailable => {
                    format!("this machine has no such address. Change {setting}")
                }
                io::ErrorKind::PermissionDenied => {
                    format!("permission denied. Choose a port above 1023 with {setting}")
                }
                _ => format!("{error}. Check {setting}"),
            };
            StartError(format!("cannot listen on {listen}: {advice}"))
        })
    }

    /// The address that it has, which tells the port if 0 was asked for.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Answers requests until `stop`, and then those already begun.
    pub async fn serve<H, F>(self, stop: Stop, handler: H)
    where
        H: Fn(Request) -> F + Clone + Send + Sync + 'static,
        F: Future<Output = Response> + Send + 'static,
    {
        let (connections, failures) = (TaskTracker::new(), Throttle::default());
        let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        let accept = async || (slots.clone().acquire_owned().await, self.listener.accept().await);
        while let Some((slot, accepted)) = stop.run_until_cancelled(accept()).await {
            match accepted {
                Ok((stream, peer)) => {
                    let connection = converse(stream, peer, stop.clone(), handler.clone());
                    connections.spawn(async move {
                        connection.await;
                        drop(slot);
                    });
                }
                Err(error) => {
                    if failures.allows() {
                        tracing::warn!("cannot accept a connection on {}: {error}", self.address);
                    }
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
        drop(self.listener);
        connections.close();
        connections.wait().await;
    }
}

async fn converse<H, F>(stream: TcpStream, peer: SocketAddr, stop: Stop, handler: H)
where
    H: Fn(Request) -> F + Send + Sync + 'static,
    F: Future<Output = Response> + Send + 'static,
{
    stream.set_nodelay(true).ok();
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
    builder.http2().timer(TokioTimer::new()).keep_alive_interval(IDLE_TIMEOUT);
    let service = service_fn(|mut request: Request| {
        request.extensions_mut().insert(peer);
        let response = handler(request);
        async { Ok::<_, Infallible>(response.await) }
    });
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
    // A connection that fails is the client's to report.
    if stop.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        connection.await.ok();
    }
}
