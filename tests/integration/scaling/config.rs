//! Tests of the rules for sharded input: what `check` refuses, and how partial results are
//! labelled.

use std::process::Command;

use crate::support::assert_contains;
use crate::support::backend::{Backend, REMOTE_WRITE_IN};
use crate::support::process::{GPUPIPE, Gpupipe, Process};
use crate::support::sample::Sample;
use crate::support::{becomes, now_millis, prompb};

/// The error that `gpupipe check` prints for `config`, or an empty string if the config is valid.
fn check_error(config: &str) -> String {
    let mut command = Command::new(GPUPIPE);
    let mut check = Process::start(command.args(["check", "-c", "c"]), &[("c", config)]);
    if check.exit_code() == Some(0) { String::new() } else { check.log() }
}

/// Asserts that `gpupipe check` fails with an error containing `expected`, or passes if `expected`
/// is empty.
#[track_caller]
pub(super) fn assert_checks(config: &str, expected: &str) {
    let check_error = check_error(config);
    assert_eq!(check_error.is_empty(), expected.is_empty(), "{config}\n{check_error}");
    assert_contains(&check_error, &[expected]);
}

#[test]
fn results_that_span_shards_are_refused_unless_they_are_partial() {
    let rule =
        |keys: &str| format!("type = 'aggregate'\nrules = [{{ outputs = ['sum'], {keys} }}]");
    let budget = |keys: &str| format!("type = 'budget'\nmax_series = 9\n{keys}");
    for (key, processor, expected) in [
        ("'node'", rule("match = 'a', by = ['node', 'pod']"), ""),
        ("'node'", rule("match = 'a', without = ['pod']"), ""),
        ("'node'", rule("match = 'a{node=\"n\"}'"), ""),
        ("'node'", rule("match = 'a', partial = true"), ""),
        ("", rule("match = 'a'"), ""),
        ("'node'", rule("match = 'a{node=~\"n.*\"}'"), "with `replica`"),
        ("'node'", rule("match = 'a', by = ['replica']"), "partial = true"),
        ("'node', 'site'", rule("match = 'a', by = ['node']"), "add `site` to `by`"),
        ("'node'", rule("match = 'a', without = ['node']"), "remove `node` from `without`"),
        ("'__name__'", rule("match = '{job=\"a\"}'"), ""),
        ("'__name__'", rule("match = '{job=\"a\"}', name = 'all'"), "with `replica`"),
        ("'site,node'", rule("match = 'a', without = ['node']"), "not a list of labels"),
        ("'team'", budget("tenant_label = 'team'"), ""),
        ("'node'", budget("tenant_label = 'team'\npartial = true"), ""),
        ("'node', 'team'", budget("tenant_label = 'team'"), "its whole limit"),
        ("'node'", budget(""), "with `replica`"),
        ("'node'", "type = 'gpu_accounting'".into(), ""),
        ("'gpu_uuid'", "type = 'gpu_accounting'".into(), "add `gpu_uuid` to `by`"),
        ("'gpu_uuid'", "type = 'gpu_accounting'\npartial = true".into(), ""),
        (
            "'team'",
            "type = 'gpu_accounting'\ntenant_label = 'team'\npartial = true".into(),
            "all of a card's",
        ),
        ("'namespace'", "type = 'gpu_normalize'".into(), "all of a card's"),
        ("'__name__'", "type = 'gpu_diagnose'".into(), "all of a card's"),
    ] {
        let config = format!(
            "[receivers.otlp]\n[processors.p]\n{processor}\n[exporters.file]\n[pipelines.main]\n\
             receivers = ['otlp']\nsharded_by = [{key}]\nprocessors = ['p']\nexporters = ['file']"
        );
        assert_checks(&config, expected);
    }
}

#[test]
fn an_exporter_that_cannot_shard_is_refused_with_its_fix() {
    for (keys, expected) in [
        ("endpoints = ['http://a:1', 'http://b:1']\nshard_by = ['node']", ""),
        ("endpoint = 'http://a:1'\ndiscover = { type = 'A' }\nshard_by = []", ""),
        ("", "missing key `endpoint`"),
        ("endpoints = ['http://a:1']", "there is no `shard_by`"),
        ("endpoint = 'http://a:1'\nshard_by = ['node']", "only one endpoint"),
        ("endpoints = []\nshard_by = ['node']", "list 1 to"),
        (
            "endpoints = ['http://a:1', 'https://A:1']\nshard_by = ['node']",
            "the same host and port",
        ),
        ("endpoints = ['http://a:1']\nshard_by = ['node,pod']", "not a list of labels"),
        ("endpoint = 'http://127.0.0.1:1'\ndiscover = {}\nshard_by = []", "needs a DNS name"),
        (
            "endpoints = ['http://a:1']\nshard_by = []\ntranslate_prometheus = true",
            "in the replicas",
        ),
    ] {
        let pipeline = "[pipelines.main]\nreceivers = ['otlp']\nexporters = ['otlp']";
        assert_checks(&format!("[receivers.otlp]\n[exporters.otlp]\n{keys}\n{pipeline}"), expected);
    }
}

#[test]
fn whatever_is_made_of_a_partial_result_keeps_its_replica() {
    let backend = Backend::start();
    let gpupipe = Gpupipe::run(&format!(
        "replica = 'r1'\n[receivers.in]\n{REMOTE_WRITE_IN}\n{}
        [processors]
        first = {{ type = 'aggregate', window = '1s', grace = '2s', rules = [
          {{ match = 'a', by = ['replica'], outputs = ['max'], partial = true }}] }}
        second = {{ type = 'aggregate', window = '1s', grace = '4s', rules = [
          {{ match = 'a:max', by = ['node'], outputs = ['max'] }}] }}
        budget = {{ max_series = 20, max_series_per_tenant = 1, tenant_label = 'team', fold_reserve = 0.5, fold_interval = '200ms', partial = true }}
        [pipelines.main]\nreceivers = ['in']\nsharded_by = ['node']
        processors = ['first', 'second', 'budget']\nexporters = ['out']",
        backend.remote_write()
    ));
    let samples =
        [("a node=n replica=theirs", 7.0), ("b team=t pod=p", 1.0), ("b team=t pod=q", 2.0)];
    prompb::write(
        &gpupipe.remote_write_url(),
        &samples.map(|(series, value)| Sample::new(series, now_millis(), value)),
    );
    for (selector, expected) in [
        ("a:max replica=r1 exported_replica=theirs", "7"),
        ("a:max:max replica=r1", "7"),
        ("b replica=r1 otel_metric_overflow=true", "3"),
    ] {
        becomes(
            || backend.samples().history(selector).split(' ').next().map(String::from),
            Some(expected.into()),
        );
    }
}
