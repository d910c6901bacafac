//! Tests who may read the admin server, and who may send it control requests.

use std::process::Command;

use super::pki::{MUTUAL, Mount, Pki, SERVER};
use super::{PAGE, address, ask, connect, status};
use crate::support::assert_contains;
use crate::support::backend::{OTLP_IN, relay};
use crate::support::process::{GPUPIPE, Gpupipe, Process};

const CONTROL: &str = "POST /driver/release?for=1m";
/// The status of a control request that passed the access checks, on a gpupipe that reads no GPU.
const AUTHORIZED: u16 = 409;
/// The header that the command line sends with a control request.
const CLI_HEADER: &str = "gpupipe-order: 1";
const TOKEN: &str = "authorization: Bearer right";

fn start(service: &str) -> Gpupipe {
    Gpupipe::run(&format!("{service}\n{}", relay(OTLP_IN, PAGE)))
}

#[test]
fn control_requests_need_the_token_or_a_local_client_that_is_no_browser() {
    let (open, guarded) = (start(""), start("admin_auth.bearer_token = 'right'"));
    for (request, headers, expected) in [
        (CONTROL, &[CLI_HEADER][..], [AUTHORIZED, AUTHORIZED]),
        (CONTROL, &[], [403, 401]),
        (CONTROL, &[TOKEN, "host: node.example"], [403, AUTHORIZED]),
        (CONTROL, &[CLI_HEADER, "authorization: Bearer wrong"], [AUTHORIZED, 401]),
        (CONTROL, &[CLI_HEADER, "host: rebound.example:8888"], [403, 401]),
        (CONTROL, &[CLI_HEADER, "sec-fetch-site: same-origin"], [403, 401]),
        (CONTROL, &[CLI_HEADER, "x-forwarded-for: 192.0.2.1"], [403, 401]),
        (CONTROL, &[TOKEN, "origin: http://page.example"], [403, 403]),
        ("GET /metrics", &[], [200, 401]),
        ("GET /metrics", &[TOKEN], [200, 200]),
        ("GET /healthz", &[], [200, 200]),
        ("GET /readyz", &[], [200, 200]),
    ] {
        let answer =
            |gpupipe: &Gpupipe| status(ask(&mut connect(&gpupipe.admin), request, headers));
        assert_eq!([&open, &guarded].map(answer), expected, "{request} {headers:?}");
    }
}

#[test]
fn probes_need_no_client_certificate() {
    let pki = Pki::new();
    let mount = Mount::new(&pki);
    let gpupipe = start(&format!("admin_{}", mount.tls(MUTUAL)));
    let get = |client, request| status(ask(&mut pki.connect(&gpupipe.admin, client), request, &[]));
    assert_eq!([get(None, "GET /readyz"), get(None, "GET /metrics")], [200, 403]);
    assert_eq!([get(Some(&pki), "GET /metrics"), get(Some(&pki), CONTROL)], [200, 403]);
}

#[test]
fn the_command_line_reaches_a_guarded_server() {
    let mount = Mount::new(&Pki::naming(&["node.test"]));
    let [server, mutual] = [SERVER, MUTUAL].map(|keys| {
        start(&format!("admin_auth.bearer_token = 'right'\nadmin_{}", mount.tls(keys)))
    });
    let trust = "--ca-file @/ca.pem --server-name node.test";
    let pair = "--cert-file @/cert.pem --key-file @/key.pem";
    for (admin, flags, message) in [
        (address(&server.admin), trust.to_owned(), "reads no GPU"),
        (&server.admin, format!("{trust} --token-file right"), "reads no GPU"),
        (&server.admin, format!("{trust} --token-file wrong"), "with --token-file"),
        (&server.admin, "--token-file missing".into(), "cannot read --token-file"),
        (address(&server.admin), String::new(), "give --ca-file"),
        (&mutual.admin, format!("{trust} --token-file right"), "certificate is required"),
        (&mutual.admin, format!("{trust} --token-file right {pair}"), "reads no GPU"),
    ] {
        let mut command = Command::new(GPUPIPE);
        command.args(["profiling", "pause", "--admin", admin]);
        command.args(mount.fill(&flags).split_whitespace());
        let mut pause = Process::start(&mut command, &[("right", "right"), ("wrong", "wrong")]);
        assert_ne!(pause.exit_code(), Some(0));
        assert_contains(&pause.log(), &[message]);
    }
}
