//! Tests which TLS handshakes succeed, and what happens when certificate files change.

use super::pki::{CLIENT, MUTUAL, Mount, Pki, SERVER, authority};
use super::{PAGE, ask, gateway, logs, push_protocols, sender, shows, status};
use crate::support::backend::{OTLP_IN, relay};
use crate::support::process::Gpupipe;
use crate::support::{assert_contains, becomes};

#[test]
fn a_sender_without_a_trusted_certificate_keeps_its_data_until_it_has_one() {
    let (pki, stranger) = (Pki::new(), Pki::new());
    let (server, client) = (Mount::new(&pki), Mount::new(&Pki { ca: pki.ca.clone(), ..stranger }));
    let gateway = gateway(&server.tls(MUTUAL), &[]);
    let protocols = push_protocols(&gateway, "https");
    let senders =
        protocols.map(|(name, keys)| (name, sender(name, &(keys + &client.tls(CLIENT)), &[])));
    for receiver in ["write", "otlp"] {
        let refused = format!("gpupipe_connections_refused_total reason=tls receiver={receiver}");
        becomes(|| gateway.self_metric(&refused) > 1.0, true);
    }
    logs(&gateway, &["TLS failed: invalid peer certificate"]);
    assert!(ask(&mut pki.connect(&gateway.remote_write_url(), None), "GET /", &[]).is_err());
    assert_eq!(gateway.page(), "");

    client.swap(&pki);
    for (name, sender) in senders {
        shows(&gateway, &format!("{name} 1"));
        sender.assert_drained();
    }
}

#[test]
fn a_server_is_checked_by_authority_name_and_date() {
    let pki = Pki::naming(&["gateway.test"]);
    let mut expired = authority("gateway.test");
    expired.not_after = rcgen::date_time_ymd(2001, 1, 1);
    let self_signed = Pki::self_signed(&authority("gateway.test"));
    let expired = Pki::self_signed(&expired);
    let other = Pki::self_signed(&authority("gateway.test"));
    let ca = "ca_file = '@/ca.pem'";
    let named = "ca_file = '@/ca.pem', server_name = 'gateway.test'";
    for (presented, trusted, keys, failure) in [
        (&pki, &pki, named, ""),
        (&pki, &pki, ca, "`tls.server_name`"),
        (&pki, &Pki::new(), named, "`tls.ca_file`"),
        (&pki, &pki, "insecure_skip_verify = true", ""),
        (&self_signed, &self_signed, named, ""),
        (&self_signed, &self_signed, ca, "`tls.server_name`"),
        (&self_signed, &other, named, "invalid peer certificate"),
        (&expired, &expired, named, "expired"),
    ] {
        let (server, client) = (Mount::new(presented), Mount::new(trusted));
        let gateway = gateway(&server.tls(SERVER), &[]);
        let [(_, exporter), ..] = push_protocols(&gateway, "https");
        let sender = sender("m", &(exporter + &client.tls(keys)), &[]);
        if failure.is_empty() {
            shows(&gateway, "m 1");
        } else {
            logs(&sender, &[failure]);
            assert_eq!(gateway.page(), "");
        }
    }
}

#[test]
fn a_sender_that_forgot_https_is_told_so_and_loses_nothing() {
    let server = Mount::new(&Pki::new());
    let gateway = gateway(&server.tls(SERVER), &[]);
    for (name, keys) in push_protocols(&gateway, "https") {
        let sender = sender(name, &(keys.replace("https:", "http:") + &server.tls(CLIENT)), &[]);
        logs(&sender, &["this port speaks TLS", "`tls` has no effect"]);
        assert_eq!(sender.self_metric("gpupipe_points_dropped_total"), 0.0);
    }
}

#[test]
fn a_listener_follows_its_files_and_keeps_the_old_pair_while_the_new_is_broken() {
    let (old, new) = (Pki::new(), Pki::new());
    let mount = Mount::new(&old);
    let gpupipe = Gpupipe::run(&relay(OTLP_IN, &format!("{PAGE}{}", mount.tls(MUTUAL))));
    let url = gpupipe.process.logged("serving ");
    let page = |server: &Pki, client| ask(&mut server.connect(&url, client), "GET /metrics", &[]);
    let changes =
        |result| gpupipe.self_metric(&format!("gpupipe_secret_changes_total result={result}"));
    assert_eq!((status(page(&old, Some(&old))), status(page(&old, None))), (200, 403));
    assert_eq!(status(ask(&mut old.connect(&url, None), "GET /health", &[])), 200);

    for (count, broken, cause) in [
        (1.0, Pki { cert: new.cert.clone(), ..old.clone() }, "is not the key of"),
        (2.0, Pki { cert: new.cert[..200].into(), ..old.clone() }, "cut short"),
        (3.0, Pki { key: String::new(), ..old.clone() }, "no whole private key"),
    ] {
        mount.swap(&broken);
        becomes(|| changes("refused"), count);
        assert_contains(&gpupipe.process.log(), &[cause, "stays in use"]);
        assert_eq!(status(page(&old, Some(&old))), 200);
    }

    // An open connection survives a change of client authorities, unless its authority is removed.
    let mut open = old.connect(&url, Some(&old));
    assert_eq!(status(ask(&mut open, "GET /metrics", &[])), 200);
    mount.swap(&Pki { ca: format!("{}{}", old.ca, new.ca), ..new.clone() });
    becomes(|| changes("used"), 2.0);
    assert_eq!(status(ask(&mut open, "GET /metrics", &[])), 200);
    assert!(page(&old, Some(&old)).is_err());

    let mut open = new.connect(&url, Some(&old));
    assert_eq!(status(ask(&mut open, "GET /metrics", &[])), 200);
    mount.swap(&new);
    becomes(|| changes("used"), 3.0);
    assert_contains(&ask(&mut open, "GET /metrics", &[]).unwrap(), &["503", "no longer trusted"]);
    assert!(page(&new, Some(&old)).is_err());
    assert_eq!(status(page(&new, Some(&new))), 200);
}

#[test]
fn pem_files_work_indented_joined_and_saved_on_windows() {
    let pki = Pki::new();
    let both = format!("\u{feff}A note\n{}{}", pki.key, pki.cert).replace('\n', " \r\n    ");
    let gateway = gateway("tls = { cert_file = 'both', key_file = 'both' }", &[("both", &both)]);
    assert_eq!(status(ask(&mut pki.connect(&gateway.remote_write_url(), None), "GET /", &[])), 404);
}
