//! The server of every component that listens.

mod activity;
mod auth;
mod config;
mod connection;
mod limits;
mod tls;

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

pub use auth::{Denied, Senders, Tenant};
use bytes::Bytes;
pub use config::{ListenerConfig, Purpose, discard};
use connection::{Connection, Shared};
use gpupipe_pipeline::component::{StartError, Stop};
use gpupipe_pipeline::config::Listen;
use gpupipe_pipeline::throttle::Throttle;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use limits::{Reason, Refusals};
pub use tls::ServerTls;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;

/// Room for a fleet that reconnects all at once. The kernel may allow less.
const BACKLOG: u32 = 4096;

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
    config: ListenerConfig,
}

impl Server {
    /// Reads the entrance's files and opens the port. `setting` says where the user can change it.
    pub fn bind(
        listen: Listen,
        setting: &str,
        config: &ListenerConfig,
    ) -> Result<Self, StartError> {
        config.0.files.start()?;
        let open = || -> io::Result<Self> {
            let socket =
                if listen.0.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(listen.0)?;
            let listener = socket.listen(BACKLOG)?;
            Ok(Self { address: listener.local_addr()?, listener, config: config.clone() })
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

    /// Whether it speaks TLS.
    pub fn is_secure(&self) -> bool {
        self.config.0.tls.is_some()
    }

    /// Its scheme and address.
    pub fn url(&self) -> String {
        format!("{}://{}", if self.is_secure() { "https" } else { "http" }, self.address)
    }

    /// Answers requests until `stop`. It then frees the port, and ends once the requests already
    /// begun are answered. Which requests to [admit](ListenerConfig::admit) is up to `handler`.
    pub async fn serve<H, F>(self, stop: Stop, handler: H)
    where
        H: Fn(Request) -> F + Send + Sync + 'static,
        F: Future<Output = Response> + Send + 'static,
    {
        let Self { listener, address, config } = self;
        let (connections, failures) = (TaskTracker::new(), Throttle::default());
        let limit = limits::max_connections();
        let full: Arc<str> = format!("the listener is at its limit of {limit} connections").into();
        // A few more are taken just to be told so. Any beyond those are closed unanswered.
        let [slots, refused] = [limit, limit / 16 + 1].map(|count| Arc::new(Semaphore::new(count)));
        let refusals = Refusals::new(&config.0.meter);
        let shared = Arc::new(Shared { config, refusals, stop: stop.clone(), handler });
        while let Some(accepted) = stop.run_until_cancelled(listener.accept()).await {
            let (stream, peer) = match accepted {
                Ok(accepted) => accepted,
                Err(error) => {
                    if failures.allows() {
                        tracing::warn!("cannot accept a connection on {address}: {error}");
                    }
                    stop.run_until_cancelled(tokio::time::sleep(Duration::from_millis(100))).await;
                    continue;
                }
            };
            if let Ok(slot) = slots.clone().try_acquire_owned() {
                let connection = Connection::new(shared.clone(), peer, None);
                connections.spawn(async move {
                    connection.run(stream).await;
                    drop(slot);
                });
                continue;
            }
            shared.refusals.add(Reason::Limit, peer, &full);
            if let Ok(slot) = refused.clone().try_acquire_owned() {
                let connection = Connection::new(shared.clone(), peer, Some(full.clone()));
                connections.spawn(async move {
                    tokio::time::timeout(limits::REFUSAL_TIMEOUT, connection.run(stream))
                        .await
                        .ok();
                    drop(slot);
                });
            }
        }
        drop(listener);
        connections.close();
        connections.wait().await;
    }
}

#[cfg(test)]
mod tests {
    use gpupipe_pipeline::component::Context;
    use gpupipe_pipeline::metrics::{Registry, Role};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpStream;

    use super::*;

    #[tokio::test]
    async fn stopping_frees_the_port_while_a_request_is_still_answered() {
        let meter = Registry::default().meter(Role::Receiver, "in");
        let context = Context::new(meter, "".as_ref());
        let config =
            ListenerConfig::new(Purpose::Receiver, None, None, Default::default(), &context);
        let config = config.unwrap();
        let server = Server::bind(Listen::loopback(0), "", &config).unwrap();
        let (address, [stop, begun, finish]) = (server.address(), [(); 3].map(|()| Stop::new()));
        let signals = (begun.clone(), finish.clone());
        let serving = tokio::spawn(server.serve(stop.clone(), move |_| {
            let (begun, finish) = signals.clone();
            async move {
                begun.cancel();
                finish.cancelled().await;
                text_reply(StatusCode::OK, "done")
            }
        }));
        let mut stalled = TcpStream::connect(address).await.unwrap();
        stalled.write_all(b"GET / HT").await.unwrap();
        let mut client = TcpStream::connect(address).await.unwrap();
        client.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
        begun.cancelled().await;

        stop.cancel();
        tokio::task::yield_now().await;
        Server::bind(Listen(address), "", &config).unwrap();
        finish.cancel();
        let mut answer = String::new();
        client.read_to_string(&mut answer).await.unwrap();
        assert!(answer.ends_with("done\n"), "{answer}");
        serving.await.unwrap();
    }
}
