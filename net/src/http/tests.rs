//! Tests the debug log of one request, from a client to a listener on the loopback address.

use std::fmt::{Debug, Write};
use std::sync::Arc;
use std::time::Duration;

use gpupipe_pipeline::component::{Context, Stop};
use gpupipe_pipeline::config::Listen;
use gpupipe_pipeline::metrics::{Registry, Role};
use http::{HeaderMap, Method, StatusCode};
use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::value::{Error, MapDeserializer};
use tracing::field::Field;
use tracing_subscriber::layer::{self, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

use super::*;

/// Collects gpupipe's log lines, each as its span's name and its fields.
#[derive(Clone, Default)]
struct Lines(Arc<Mutex<String>>);

impl<S: tracing::Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Lines {
    fn on_event(&self, event: &tracing::Event<'_>, context: layer::Context<'_, S>) {
        if !event.metadata().target().starts_with("gpupipe") {
            return;
        }
        let mut lines = self.0.lock();
        lines.push_str(context.event_span(event).map_or("no span", |span| span.name()));
        event.record(&mut |field: &Field, value: &dyn Debug| {
            write!(lines, " {field}={value:?}").unwrap();
        });
        lines.push('\n');
    }
}

fn table<T: for<'a> Deserialize<'a>>(key: &str, value: &str) -> T {
    T::deserialize(MapDeserializer::<_, Error>::new([(key, value)].into_iter())).unwrap()
}

#[tokio::test]
async fn each_step_of_a_request_is_logged_in_its_components_span_with_no_secret() {
    let lines = Lines::default();
    // Register a second subscriber, so that this test misses no log line. With only one, `tracing`
    // lets the first thread to reach a log statement decide whether it is enabled, and that may be
    // another test's thread, which has no subscriber.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let _guard =
        tracing::subscriber::set_default(tracing_subscriber::registry().with(lines.clone()));
    let context = |role| Context::new(Registry::default().meter(role, "name"), "".as_ref());

    let auth = Some(table("bearer_token", "secret-token"));
    let headers = table("x-reply", "secret-reply");
    let listener =
        ListenerConfig::new(Purpose::Receiver, None, auth, headers, &context(Role::Receiver));
    let listener = listener.unwrap();
    let server = Server::bind(Listen::loopback(0), "", &listener).unwrap();
    let url = format!("http://me:secret-password@{}/write?key=secret-query", server.address());
    let url: Url = url.parse().unwrap();
    tokio::spawn(server.serve(Stop::new(), move |request| {
        let status = listener.admit(&request).map_or_else(AuthError::status, |_| StatusCode::OK);
        async move { text_reply(status, "secret-response") }
    }));

    let settings = ClientSettings::new(
        table("x-key", "secret-header"),
        ClientTls::default(),
        table("bearer_token", "secret-token"),
        Proxy::default(),
        &context(Role::Exporter),
    );
    let client = Client::new([&url], &settings.unwrap(), Duration::from_secs(30), false).unwrap();
    client.send(Method::POST, &url, &HeaderMap::new(), "secret-body".into()).await.unwrap();

    let lines = lines.0.lock();
    let steps = [
        "exporter message=HTTP request sent method=POST",
        "receiver message=connection accepted",
        "receiver message=request received",
        "receiver message=request admitted",
        "receiver message=request answered",
        "exporter message=HTTP response received",
    ];
    assert_eq!(lines.lines().count(), steps.len(), "{lines}");
    for (line, step) in lines.lines().zip(steps) {
        assert!(line.starts_with(step), "{lines}");
    }
    assert!(lines.contains("auth_entry=0") && lines.contains("status=200"), "{lines}");
    assert!(!lines.contains("secret"), "{lines}");
}
