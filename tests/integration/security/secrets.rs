//! Tests that secrets never leak: every key that can hold a secret gets one, and all output is
//! searched for it.

use std::io::{BufReader, Write};
use std::net::TcpListener;
use std::process::Command;

use super::{ask, connect, logs, read_message, write_as};
use crate::support::backend::{OTLP_IN, REMOTE_WRITE_IN, relay};
use crate::support::process::{GPUPIPE, Gpupipe, Process};
use crate::support::{assert_contains, free_address};

/// The text that every secret in these tests contains. Configs write it as `%`.
const SECRET: &str = "S3CR3T";

/// Asserts that `text` contains no secret, in plain or encoded form.
#[track_caller]
fn assert_clean(text: &str) {
    // Besides the secret itself, search for 73313373, which is a password that a config writes as a
    // number, and for `me:S3CR3T` in base64.
    for form in [SECRET, "73313373", "bWU6UzNDUjNU"] {
        assert!(!text.contains(form), "a secret is in:\n{text}");
    }
}

#[test]
fn no_config_error_shows_a_secret() {
    const URL: &str = "url = 'http://127.0.0.1:1'\n";
    let neighbours = "out = { type = 'remote_write', url = 'http://me:%@127.0.0.1:1/?k=%', \
                      headers = { a = '%' }, auth.password = '%', unheard = '%', timeout = 1 } # %";
    let in_exporter = [
        "timeout = 'soon' # was %",
        "timeout = 'http://me:%@h/?k=%'",
        "auth = '%'",
        "auth = '${PLANTED}'",
        "tls = '${PLANTED}'",
        "auth.password = 73313373",
        "auth.bearer_token = 'Bearer %'",
        "auth.bearer_token = '%${'",
        "auth.bearer_token = '${UNSET}%'",
        "auth.bearer_token_file = '%'\nauth.password = '%'",
        "auth.bearer_token_file = '%'\ntls.cert_file = 'x'",
        "auth.bearer_token_file = 'damaged'",
        "auth = { '%' = 'team' }",
        "auth = { username = 'me', pasword = '%' }",
        "api_key = '%'",
        "header = { X-Key = '%' }",
        "headers = ['Authorization: %']",
        "headers = { 'Authorization: Bearer %' = '' }",
        "headers = { a = \"%\\u0000\" }",
        "headers.a.file = 'damaged'",
        "tls = { cert_file = 'damaged', key_file = '''\n%\n%''', insecure_skip_verify = 1 }",
        "tls = { cert_file = 'damaged', key_file = 'damaged' }",
        "proxy = 'me:%@127.0.0.1:1'",
        "proxy = 'socks5://me:%/%@127.0.0.1:1'",
        // The remaining cases are TOML syntax errors.
        "auth.password = %",
        "auth.password = '%",
        "auth.password '%'",
        "auth.password: %",
        "auth.password = \"%\\q%\"",
        "auth.password = 'a'%'",
        "auth.password = '%'\nauth.password = '%'",
        "auth.bearer_token =\n%==",
        "auth.bearer_token = '''\n%\n[%]",
        "headers = { a = '%' b = '%' }",
    ];
    let exporter =
        |keys: &str| relay(OTLP_IN, &format!("[exporters.out]\ntype = 'remote_write'\n{keys}"));
    let others = [
        relay(OTLP_IN, &format!("[exporters]\n{neighbours}")),
        exporter("url = 'htp://me:%@127.0.0.1:1/?k=%'"),
        exporter("url = '${UNSET:-http://me:%@127.0.0.1:port}'"),
        relay("type = 'scrape'\ntargets = 'http://me:%@127.0.0.1:1'", ""),
        relay("type = 'scrape'\ntargets = ['http://127.0.0.1:1?%', 'http://127.0.0.1:1?%']", ""),
        relay("type = 'otlp'\nhttp = 'http://me:%@127.0.0.1:1'", ""),
        relay("type = 'otlp'\nauth = ['%']", ""),
        "[service]\nadmin_auth = '%'".into(),
        "[service]\nadmin_auth = { bearer_token = '%', tenant = 'a' }".into(),
    ];
    let damaged = format!("-----BEGIN {SECRET}\n{SECRET} {SECRET}\n");
    for config in in_exporter.map(|keys| exporter(&[URL, keys].concat())).iter().chain(&others) {
        let config = config.replace('%', SECRET);
        let mut command = Command::new(GPUPIPE);
        command.args(["check", "-c", "c"]).env_clear().env("PLANTED", SECRET);
        let mut check = Process::start(&mut command, &[("c", &config), ("damaged", &damaged)]);
        assert_eq!(check.exit_code(), Some(2), "{config}");
        assert_contains(&check.log(), &["--> c:"]);
        assert_clean(&check.log());
    }
}

/// Starts a backend that refuses every request, and echoes the request's query and credentials in
/// the response. Returns the backend's address.
fn start_echo_backend() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let Ok((head, _)) = read_message(&mut BufReader::new(&stream)) else { continue };
            let sensitive = ["?", "authorization", "x-key"];
            let lines =
                head.lines().filter(|line| sensitive.iter().any(|word| line.contains(word)));
            let said = lines.collect::<Vec<_>>().join(" ");
            write!(stream, "HTTP/1.1 403 No\r\nconnection: close\r\n\r\nyou said {said}").ok();
        }
    });
    address
}

#[test]
fn no_log_page_or_answer_shows_a_secret() {
    let echo = start_echo_backend();
    let closed = free_address();
    let config = format!(
        "admin_auth.bearer_token = '%-admin'\n\
         [receivers.in]\n{REMOTE_WRITE_IN}\nauth.bearer_token_file = 'token'\n\
         [receivers.scrape]\ntargets = ['http://me:%@{echo}/?k=%-query']\n\
         [exporters]\n\
         page = {{ type = 'prometheus', listen = '127.0.0.1:0' }}\n\
         a = {{ type = 'remote_write', url = 'http://{echo}', auth.bearer_token_file = 'token' }}\n\
         b = {{ type = 'otlp', protocol = 'http', endpoint = 'http://{echo}', headers.x-key = '%-key' }}\n\
         c = {{ type = 'remote_write', url = 'http://{closed}', proxy = 'http://me:%@{echo}' }}\n\
         d = {{ type = 'otlp', endpoint = 'http://me:%@{closed}?%', proxy = 'http://me:%@{closed}' }}\n\
         [pipelines.main]\nreceivers = ['in', 'scrape']\nexporters = ['page', 'a', 'b', 'c', 'd']"
    );
    let mut gpupipe = Gpupipe::run_with(&config.replace('%', SECRET), &[("token", SECRET)]);
    let url = gpupipe.remote_write_url();
    assert_eq!(write_as(&url, &format!("Bearer {SECRET}"), &["m"]), 204);
    let wrong = format!("authorization: Bearer {SECRET}-wrong");
    assert_clean(&ask(&mut connect(&url), &format!("POST /?{SECRET}"), &[&wrong]).unwrap());
    gpupipe.process.write("token", &format!("{SECRET} {SECRET}"));
    for sign in ["?k=***", "Bearer ***", "x-key: ***", "proxy-authorization: Basic ***"] {
        logs(&gpupipe, &[sign]);
    }
    logs(&gpupipe, &[&format!("the proxy {closed}")]);
    logs(&gpupipe, &["no token on line 1"]);

    let right = format!("authorization: Bearer {SECRET}-admin");
    for request in ["GET /", "GET /metrics", "GET /readyz"] {
        let answer = ask(&mut connect(&gpupipe.admin), request, &[&right]).unwrap();
        assert_contains(&answer, &["200 OK"]);
        assert_clean(&answer);
    }
    assert_clean(&gpupipe.page());
    gpupipe.process.signal("KILL");
    gpupipe.process.exit_code();
    assert_clean(&(gpupipe.process.log() + &gpupipe.process.read("stdout")));

    for (words, admin) in [("--help", "http://"), ("pause", "http://"), ("pause", "")] {
        let mut command = Command::new(GPUPIPE);
        command.env("GPUPIPE_ADMIN", format!("{admin}me:{SECRET}@{echo}"));
        let mut process = Process::start(command.args(["profiling", words]), &[]);
        process.exit_code();
        assert_clean(&(process.log() + &process.read("stdout")));
    }
}
