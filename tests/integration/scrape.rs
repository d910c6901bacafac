//! Tests the `scrape` receiver.

use crate::support::backend::{Backend, TEXT, relay};
use crate::support::process::Gpupipe;
use crate::support::sample::labels;
use crate::support::{becomes, free_address, gzip};

/// Starts a gpupipe that scrapes `backend`, and sends the samples back to it by remote write.
fn scraper(backend: &Backend) -> Gpupipe {
    let receiver = format!(
        "type = 'scrape'\ninterval = '100ms'\ntimeout = '30s'\ntargets = ['{}']\n\
         labels = {{ job = 'gpu', instance = 'n1' }}",
        backend.url
    );
    Gpupipe::run(&relay(&receiver, &backend.remote_write()))
}

#[test]
fn series_end_when_they_leave_the_page_or_the_target_fails() {
    let backend = Backend::start();
    let history = |name| backend.samples().history(name);
    backend.serve("/metrics", TEXT, "a 1\nb 2\n");
    let gpupipe = scraper(&backend);
    becomes(|| history("b"), "2");
    backend.serve("/metrics", TEXT, "a 1\n");
    becomes(|| history("b"), "2 stale");
    backend.withdraw("/metrics");
    becomes(|| history("up"), "1 0");
    backend.serve("/metrics", TEXT, "a 3\n");
    becomes(|| history("a"), "1 stale 3");

    let samples = backend.samples();
    assert_eq!(samples.0.iter().filter(|sample| sample.is_stale()).count(), 2);
    assert_eq!(samples.history("up"), "1 0 1");
    assert_eq!(samples.history("scrape_samples_scraped"), "2 1 0 1");
    assert_eq!(samples.0[0].labels, labels("a job=gpu instance=n1"));
    assert_eq!(gpupipe.self_metric("gpupipe_active_series"), 6.0);
    gpupipe.assert_drained();
}

#[test]
fn only_a_broken_line_is_dropped_and_a_bom_or_crlf_is_accepted() {
    let backend = Backend::start();
    let page = "\u{feff}a{x=\"1\"} 1\r\nb{x=\"1} 2\r\n# TYPE c gauge\r\nc 3\r\nc 4";
    backend.serve("/metrics", &[("content-encoding", "gzip")], gzip(page.as_bytes()));
    let gpupipe = scraper(&backend);
    becomes(
        || ["a x=1", "b", "c", "up"].map(|name| backend.samples().history(name)),
        ["1", "", "3", "1"],
    );

    backend.withdraw("/metrics");
    becomes(|| backend.samples().history("up"), "1 0");
    let scrapes = backend.samples().sum("up");
    for reason in ["malformed", "duplicate"] {
        assert_eq!(
            gpupipe.self_metric(&format!("gpupipe_points_dropped_total reason={reason}")),
            scrapes
        );
    }
    gpupipe.process.logged("line 2: a quote is not");
    gpupipe.assert_drained();
}

#[test]
fn a_target_that_is_not_there_or_is_no_metrics_page_is_down() {
    let backend = Backend::start();
    backend.serve("/login", &[("content-type", "text/html")], "<html>\n</html>\n");
    let targets = format!("['http://{}', '{}/login']", free_address(), backend.url);
    let _gpupipe = Gpupipe::run(&relay(
        &format!("type = 'scrape'\ntargets = {targets}"),
        &backend.remote_write(),
    ));
    becomes(
        || backend.samples().current("up job=in").into_values().collect::<Vec<_>>(),
        [0.0, 0.0],
    );
}
