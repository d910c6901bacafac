//! Tests tokens, passwords and headers on clients and listeners, and how `check` validates them.

use std::io::{BufReader, Write};
use std::process::Command;

use super::pki::Pki;
use super::{
    PAGE, ask, connect, gateway, logs, push_protocols, read_head, sender, shows, status, write_as,
};
use crate::support::backend::{Backend, OTLP_IN, REMOTE_WRITE_IN, relay};
use crate::support::process::{GPUPIPE, Gpupipe, Process};
use crate::support::{assert_contains, becomes, post};

/// The `authorization` header for the user `me` with the password `pass word`.
const BASIC: &str = "Basic bWU6cGFzcyB3b3Jk";

#[test]
fn a_fixed_token_file_ends_a_run_of_refusals_with_nothing_lost() {
    let gateway = gateway("auth.bearer_token = 'right'", &[]);
    let senders = push_protocols(&gateway, "http").map(|(name, keys)| {
        (name, sender(name, &(keys + "auth.bearer_token_file = 't'"), &[("t", "wrong")]))
    });
    for (name, sender) in &senders {
        let code = if *name == "grpc" { "Unauthenticated" } else { "401" };
        logs(sender, &["the token or password is", code]);
    }
    assert_eq!(gateway.page(), "");
    for (_, sender) in &senders {
        sender.process.write("t", "right\n");
    }
    for (name, _) in &senders {
        shows(&gateway, &format!("{name} 1"));
    }
    assert!(gateway.self_metric("gpupipe_requests_refused_total status=401") >= 3.0);
}

#[test]
fn a_listener_takes_each_listed_secret_until_it_is_revoked() {
    let auth = "auth = [{ bearer_token_file = 't' }, { username = 'me', password_file = 'p' }]";
    let gateway = gateway(auth, &[("t", "\u{feff}#old\r\n one \r\n\r\ntwo"), ("p", "pass word\n")]);
    let write = |authorization| write_as(&gateway.remote_write_url(), authorization, &["m"]);
    assert_eq!(["Bearer one", "bearer  two", BASIC].map(write), [204; 3]);
    let wrong = ["", "one", "Bearer ", "Bearer #old", "Bearer on", "Basic one", "Basic bWU6"];
    assert_eq!(wrong.map(write), [401; 7]);

    gateway.process.write("t", "two\nthree");
    becomes(|| ["Bearer one", "Bearer two", "Bearer three"].map(write), [401, 204, 204]);
    gateway.process.write("t", "");
    std::fs::remove_file(gateway.process.path("p")).unwrap();
    becomes(|| ["Bearer two", "Bearer ", BASIC, "Basic bWU6"].map(write), [401; 4]);
}

#[test]
fn a_client_without_credentials_is_refused_before_the_body_is_read() {
    let gateway = gateway("auth.bearer_token = 't'\nheaders = { x-served-by = 'gw' }", &[]);
    let url = gateway.remote_write_url();
    assert_eq!(post(&url, &[], &vec![0xff; 4 << 20]).0, 401);
    for more in ["expect: 100-continue\r\n", ""] {
        let mut stream = connect(&url);
        write!(stream, "POST /api/v1/write HTTP/1.1\r\ncontent-length: 999999999\r\n{more}\r\n")
            .unwrap();
        let head = read_head(&mut BufReader::new(stream)).unwrap();
        assert_contains(&head, &["HTTP/1.1 401", "www-authenticate: Bearer", "x-served-by: gw"]);
    }
}

#[test]
fn a_guarded_page_is_scraped_with_a_password_and_its_probe_without() {
    let keys = "auth = { username = 'me', password = 'pass word' }\nheaders.content-type = 'no'";
    let node = Gpupipe::run(&relay(REMOTE_WRITE_IN, &format!("{PAGE}{keys}")));
    write_as(&node.remote_write_url(), "", &["m"]);
    let url = node.process.logged("serving ");
    let refusal = ask(&mut connect(&url), "GET /metrics", &[]).unwrap();
    assert_contains(&refusal, &["401", "www-authenticate: Basic", "content-type: text/plain"]);
    assert_eq!(status(ask(&mut connect(&url), "GET /health", &[])), 200);

    let scrape = format!(
        "type = 'scrape'\ntargets = ['{url}']\ninterval = '100ms'\ntimeout = '30s'\n\
         auth = {{ username = 'me', password_file = 'p' }}"
    );
    shows(&Gpupipe::run_with(&relay(&scrape, PAGE), &[("p", "pass word\r\n")]), "\nm{");
}

#[test]
fn a_header_follows_its_file() {
    let backend = Backend::start();
    let keys = format!("type = 'remote_write'\nurl = '{}'\nheaders.x-key.file = 'k'", backend.url);
    let sender = sender("m", &keys, &[("k", "one\n")]);
    let last = || backend.requests().last().map(|request| request.headers["x-key"].clone());
    becomes(last, Some("one".to_owned()));
    sender.process.write("k", "two");
    becomes(|| sender.self_metric("gpupipe_secret_changes_total result=used"), 1.0);
    write_as(&sender.remote_write_url(), "", &["n"]);
    becomes(last, Some("two".to_owned()));
}

#[test]
fn check_refuses_what_is_wrong_and_warns_of_what_is_not_there() {
    let (pki, other) = (Pki::new(), Pki::new());
    let files =
        [("cert", &*pki.cert), ("key", &other.key), ("prefixed", "Bearer abc"), ("none", "")];
    let config = |receiver: &str, exporter: &str| {
        let out = "[exporters.out]\ntype = 'remote_write'\nurl = 'https://127.0.0.1:1'";
        relay(&format!("{OTLP_IN}\n{receiver}"), &format!("{out}\n{exporter}"))
    };
    let twice = "auth = [{ bearer_token = 't', tenant = 'a' }, { bearer_token = 't' }]";
    let bound = "auth = { bearer_token = 't', tenant = 'a' }";
    for (receiver, exporter, code, message) in [
        ("tls = { cert_file = 'a', key_file = 'b' }", "", 0, "`tls.cert_file` names"),
        ("auth = [{ bearer_token_file = 'none' }]", "", 0, "lets nobody in"),
        ("", "auth.bearer_token_file = ''\ntls.ca_file = ''\nproxy = ''", 0, ""),
        ("tls = { cert_file = 'cert', key_file = 'key' }", "", 2, "key is not the key of cert"),
        ("tls = { cert_file = '', key_file = '' }", "", 2, "the path is empty"),
        ("auth.bearer_token = ''", "", 2, "no secret to ask for"),
        ("auth.username = 'me'", "", 2, "no secret to ask for"),
        ("auth = []", "", 2, "no secret to ask for"),
        (twice, "", 2, "the same secret"),
        (bound, "", 2, "add `tenant_label`"),
        (&format!("{bound}\ntenant_label = 'job'"), "", 2, "a meaning of its own"),
        ("tenant_label = 'team'", "", 2, "no credential has a `tenant`"),
        ("headers.content-length = '1'", "", 2, "would break"),
        ("", "tls.cert_file = 'cert'", 2, "half of a pair"),
        ("", "tls.ca_file = 'key'", 2, "holds no certificate"),
        ("", "tls.ca_file = '.'", 2, "not a regular file"),
        ("", "auth.bearer_token_file = 'prefixed'", 2, "no token on line 1"),
        ("", "auth.bearer_token_file = 'none'", 2, "none is empty"),
        ("", "auth = { bearer_token = 't', username = 'me' }", 2, "two credentials"),
        ("", "auth.bearer_token = 't'\nheaders.Authorization = 'x'", 2, "remove one"),
        ("", "auth.bearer_tokn = 't'", 2, "did you mean `bearer_token`?"),
        ("", "proxy = 'socks5://127.0.0.1:1'", 2, "not an http:// URL"),
    ] {
        let config = config(receiver, exporter);
        let mut command = Command::new(GPUPIPE);
        let files = [&files[..], &[("c", &config)]].concat();
        let mut check = Process::start(command.args(["check", "-c", "c"]), &files);
        assert_eq!(check.exit_code(), Some(code), "{config}");
        assert_contains(&check.log(), &[message]);
    }

    let missing = "auth.bearer_token_file = 'missing'";
    for config in [config(missing, ""), config("", missing)] {
        let mut run = Gpupipe::start(&config, &[]);
        assert_eq!(run.exit_code(), Some(1));
        assert_contains(&run.log(), &["`auth.bearer_token_file` names", "check the path"]);
    }
}
