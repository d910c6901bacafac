//! Tests mutual TLS and credentials with a real Prometheus and Collector, in both directions.

use std::process::Command;

use super::pki::{CLIENT, MUTUAL, Mount, Pki};
use super::{PAGE, ask, gateway, logs, sender, shows, write_as};
use crate::support::backend::{REMOTE_WRITE_IN, relay};
use crate::support::process::{Gpupipe, Process};
use crate::support::{eventually, free_address, needs};

/// The YAML keys that give Prometheus or the Collector its certificate and private key.
const PAIR: &str = "cert_file: '@/cert.pem', key_file: '@/key.pem'";
/// The bcrypt hash of the password `open-sesame`.
const BCRYPT: &str = "$2b$04$26MZ/PORNKHg1vFGGrV29.VDF2/qisShBjqMq0a/BsmvQA/AhWv.u";

/// Starts Prometheus with this config and web config. Returns the process and its address.
fn prometheus(config: &str, web: &str) -> Option<(Process, String)> {
    let mut command = Command::new(needs::program("prometheus")?);
    command.args(["--config.file=c.yml", "--web.config.file=web.yml", "--storage.tsdb.path=data"]);
    command.args(["--web.listen-address=127.0.0.1:0", "--web.enable-remote-write-receiver"]);
    let process = Process::start(&mut command, &[("c.yml", config), ("web.yml", web)]);
    process.logged("Server is ready");
    let address = process.logged("msg=\"Listening on\" component=web address=");
    Some((process, address))
}

#[test]
fn prometheus_scrapes_a_guarded_page_and_writes_as_its_tenant() {
    let mount = Mount::new(&Pki::new());
    let guard = mount.tls(MUTUAL);
    let node = Gpupipe::run(&relay(
        REMOTE_WRITE_IN,
        &format!("{PAGE}{guard}auth = {{ username = 'me', password = 'pw' }}"),
    ));
    write_as(&node.remote_write_url(), "", &["m team=theirs"]);
    let auth = "tenant_label = 'team'\nauth = { bearer_token = 't', tenant = 'own' }";
    let gateway = gateway(&(guard + auth), &[]);
    let tls = mount.fill(&format!("tls_config: {{{PAIR}, ca_file: '@/ca.pem'}}"));
    let config = format!(
        "scrape_configs: [{{job_name: j, scheme: https, scrape_interval: 1s, {tls}, \
         basic_auth: {{username: me, password: pw}}, static_configs: [{{targets: ['{}']}}]}}]\n\
         remote_write: [{{url: '{}', {tls}, authorization: {{credentials: t}}, \
         queue_config: {{batch_send_deadline: 100ms}}}}]",
        super::address(&node.process.logged("serving ")),
        gateway.remote_write_url()
    );
    let Some(_prometheus) = prometheus(&config, "") else { return };
    shows(&gateway, "sent_team=\"theirs\",team=\"own\"} 1");
}

#[test]
fn a_guarded_prometheus_is_written_to_and_scraped() {
    let pki = Pki::new();
    let mount = Mount::new(&pki);
    let web = mount.fill(&format!(
        "tls_server_config: {{{PAIR}, client_ca_file: '@/ca.pem', \
         client_auth_type: RequireAndVerifyClientCert}}\nbasic_auth_users: {{me: '{BCRYPT}'}}"
    ));
    let Some((_prometheus, address)) = prometheus("", &web) else { return };
    let access = mount.tls(CLIENT) + "auth = { username = 'me', password = 'open-sesame' }";
    let keys = format!("type = 'remote_write'\nurl = 'https://{address}/api/v1/write'\n{access}");
    let _sender = sender("pushed", &keys, &[]);
    eventually(|| {
        let mut stream = pki.connect(&address, Some(&pki));
        let password = "authorization: Basic bWU6b3Blbi1zZXNhbWU=";
        let answer = ask(&mut stream, "GET /api/v1/query?query=pushed", &[password]).unwrap();
        if answer.contains("\"__name__\":\"pushed\"") { Ok(()) } else { Err(answer) }
    });
    let scrape = format!("type = 'scrape'\ntargets = ['https://{address}']\n{access}");
    shows(&Gpupipe::run(&relay(&scrape, PAGE)), "prometheus_build_info");

    // A Go server answers plain HTTP on a TLS port with 400. The data is fine, so it must be kept.
    let mistaken = sender("kept", &keys.replace("https:", "http:"), &[]);
    logs(&mistaken, &["check the URL's scheme"]);
    assert_eq!(mistaken.self_metric("gpupipe_points_dropped_total"), 0.0);
}

#[test]
fn the_collector_takes_and_sends_otlp_under_mutual_tls_with_zstd() {
    let Some(program) = needs::program("otelcol") else { return };
    let mount = Mount::new(&Pki::new());
    let auth = "tenant_label = 'team'\nauth = { bearer_token = 't', tenant = 'own' }";
    let gateway = gateway(&(mount.tls(MUTUAL) + auth), &[]);
    for protocol in ["grpc", "http"] {
        let address = free_address();
        let onward = gateway.process.logged(&format!("OTLP/{protocol} on "));
        let config = mount.fill(&format!(
            "receivers: {{otlp: {{protocols: {{{protocol}: {{endpoint: '{address}', \
             tls: {{{PAIR}, client_ca_file: '@/ca.pem'}}}}}}}}}}\n\
             exporters: {{otlp_{protocol}: {{endpoint: 'https://{onward}', compression: zstd, \
             headers: {{authorization: Bearer t}}, tls: {{{PAIR}, ca_file: '@/ca.pem'}}}}}}\n\
             service:\n  telemetry: {{metrics: {{level: none}}}}\n  \
             pipelines: {{metrics: {{receivers: [otlp], exporters: [otlp_{protocol}]}}}}"
        ));
        let mut command = Command::new(&program);
        let collector = Process::start(command.arg("--config=c.yml"), &[("c.yml", &config)]);
        collector.logged("Everything is ready");
        let keys =
            format!("type = 'otlp'\nprotocol = '{protocol}'\nendpoint = 'https://{address}'\n");
        let _sender = sender(protocol, &(keys + &mount.tls(CLIENT)), &[]);
        shows(&gateway, &format!("{protocol}{{team=\"own\"}} 1"));
    }
}
