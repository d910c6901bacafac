//! The admin server: health, readiness, and gpupipe's own metrics.

use gpupipe_pipeline::component::Stop;
use gpupipe_pipeline::ledger::Ledger;
use gpupipe_wire::http::{Request, Response, Server, reply, text_reply};
use gpupipe_wire::text::write;
use http::{Method, StatusCode};

const INDEX: &str = concat!(
    "gpupipe ",
    env!("CARGO_PKG_VERSION"),
    "\n\n",
    "/metrics  gpupipe's own metrics, with the account of every point\n",
    "/healthz  200 while the process runs\n",
    "/readyz   200 once every component has started, 503 while shutting down",
);

/// Serves until the process ends. Call it once the engine has started.
pub(crate) async fn serve(server: Server, ledger: Ledger, draining: Stop) {
    let handler = move |request| std::future::ready(answer(&request, &ledger, &draining));
    server.serve(Stop::new(), handler).await;
}

fn answer(request: &Request, ledger: &Ledger, draining: &Stop) -> Response {
    if ![Method::GET, Method::HEAD].contains(request.method()) {
        return text_reply(StatusCode::METHOD_NOT_ALLOWED, "the admin server only answers GET");
    }
    match request.uri().path() {
        "/" => text_reply(StatusCode::OK, INDEX),
        "/healthz" => text_reply(StatusCode::OK, "ok"),
        "/readyz" if draining.is_cancelled() => {
            text_reply(StatusCode::SERVICE_UNAVAILABLE, "shutting down")
        }
        "/readyz" => text_reply(StatusCode::OK, "ready"),
        "/metrics" => reply(StatusCode::OK, write::CONTENT_TYPE, page(ledger)),
        _ => text_reply(StatusCode::NOT_FOUND, INDEX),
    }
}

fn page(ledger: &Ledger) -> String {
    let mut out = String::new();
    for family in ledger.read().chunk_by(|a, b| a.name == b.name) {
        write::header(&mut out, family[0].name, family[0].family, family[0].help);
        for reading in family {
            let labels = write::labels(reading.labels.iter().map(|(key, value)| (*key, &**value)));
            write::sample(&mut out, &[reading.name], &[&labels], reading.value);
        }
    }
    out
}
