//! Tests reloads: a new config takes effect between two batches, and a bad config has no effect.

use std::os::unix::fs::symlink;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::durability::{StateDir, samples_at, samples_during, send, unreachable_exporter};
use crate::support::backend::{Backend, OTLP_IN, REMOTE_WRITE_IN, TEXT, relay};
use crate::support::process::{GPUPIPE, Gpupipe, Process, SERVICE};
use crate::support::prompb::write;
use crate::support::sample::{STALE, Sample};
use crate::support::{
    assert_contains, becomes, eventually, free_address, get, now_millis, nvidia, post,
};

/// A config that receives remote write, runs `processor` named `p`, and sends to `backend`.
fn through(backend: &Backend, processor: &str) -> String {
    let relay = relay(REMOTE_WRITE_IN, &backend.remote_write());
    format!("reload_on_change = false\n{relay}processors = ['p']\n[processors.p]\n{processor}")
}

/// The keys of a `relabel` processor that sets the label `tag`.
fn tagging(tag: &str) -> String {
    format!("type = 'relabel'\nrules = [{{ target_label = 'tag', replacement = '{tag}' }}]")
}

/// The keys of an `aggregate` processor on the metric `m`, with a rule for each output in `rules`.
fn rollup(window: &str, rules: &[&str]) -> String {
    let rules: Vec<_> =
        rules.iter().map(|output| format!("{{ match = 'm', outputs = ['{output}'] }}")).collect();
    format!("type = 'aggregate'\nwindow = '{window}'\ngrace = '3s'\nrules = [{}]", rules.join(", "))
}

#[test]
fn a_stream_goes_on_through_many_reloads_with_no_refusal_loss_or_repeat() {
    let state = StateDir::new();
    let backend = Backend::start();
    let is_done = AtomicBool::new(false);
    let config = |nth: u32| {
        let exporter = format!(
            "{}headers.nth = '{nth}'\nconcurrency = {}",
            backend.remote_write(),
            nth % 3 + 1
        );
        let rules = format!("rules = [{{ action = 'labeldrop', regex = 'x{nth}' }}]");
        format!(
            "reload_on_change = false\n{}processors = ['relabel']\n[processors.relabel]\n{rules}",
            state.config(&exporter)
        )
    };
    let gpupipe = Gpupipe::run(&config(0));
    let sent = std::thread::scope(|scope| {
        let sender = scope.spawn(|| {
            let all = (1..).take_while(|_| !is_done.load(SeqCst));
            all.inspect(|&nth| send(&gpupipe, nth..nth + 1, 5)).last().unwrap()
        });
        let applied = (1..=10).filter(|&nth| gpupipe.reload(&config(nth))).count();
        is_done.store(true, SeqCst);
        assert_eq!(applied, 10);
        sender.join().unwrap()
    });
    send(&gpupipe, sent + 1..sent + 2, 5);
    gpupipe.assert_drained();
    assert!(backend.samples().0 == samples_during(1..sent + 2, 5));
    assert_eq!(backend.requests().pop().unwrap().headers["nth"], "10");
}

#[test]
fn a_queue_in_memory_follows_its_exporter_to_another_url() {
    let (backend, gpupipe) =
        (Backend::start(), Gpupipe::run(&relay(REMOTE_WRITE_IN, &unreachable_exporter())));
    send(&gpupipe, 1..4, 2);
    becomes(|| gpupipe.self_metric("gpupipe_send_retries_total") > 0.0, true);
    assert!(gpupipe.reload(&relay(REMOTE_WRITE_IN, &backend.remote_write())));
    gpupipe.assert_drained();
    assert!(backend.samples().0 == samples_during(1..4, 2));
}

#[test]
fn a_bad_config_says_why_and_leaves_the_old_one_running() {
    let (backend, address, page) = (Backend::start(), free_address(), free_address());
    let config = |listen: &str, page: &str, tag: &str| {
        through(&backend, &tagging(tag))
            .replace("127.0.0.1:0", listen)
            .replace("['out']", "['out', 'prometheus']")
            + &format!("\n[exporters.prometheus]\nlisten = '{page}'")
    };
    let gpupipe = Gpupipe::run(&config(&address, &page, "old"));
    // Try two reloads that must fail. The first config has a misspelt key. The second is valid but
    // uses a port that is taken, so it fails only after the old listeners have been closed.
    let taken = backend.url.trim_start_matches("http://");
    for (bad, why) in [
        (
            config(&address, &page, "new").replace("target_label", "target"),
            "did you mean `target_label`",
        ),
        (config(taken, &free_address(), "new"), "the port is already in use"),
    ] {
        assert!(!gpupipe.reload(&bad));
        gpupipe.process.logged(why);
        assert_eq!(gpupipe.self_metric("gpupipe_config_current"), 0.0);
    }
    eventually(|| std::net::TcpStream::connect(&address));
    send(&gpupipe, 1..2, 1);
    assert_contains(&get(&format!("http://{page}/metrics")).1, &["tag=\"old\""]);
    assert!(gpupipe.reload(&config(&address, &page, "new")));
    send(&gpupipe, 2..3, 1);
    becomes(|| ["tag=old", "tag=new"].map(|tag| backend.samples().history(tag)), ["1 stale", "2"]);
    assert_eq!(gpupipe.self_metric("gpupipe_config_current"), 1.0);
}

#[test]
fn a_refused_config_is_rolled_back_to_the_files_as_they_were() {
    let (backend, address) = (Backend::start(), free_address());
    let config = |listen: &str| {
        through(&backend, "type = 'relabel'\nfile = 'rules.yml'").replace("127.0.0.1:0", listen)
    };
    let rules = |tag: &str| format!("- {{target_label: tag, replacement: {tag}}}");
    let gpupipe = Gpupipe::run_with(&config(&address), &[("rules.yml", &rules("old"))]);
    gpupipe.process.write("rules.yml", &rules("new"));
    gpupipe.process.write("other.yml", &rules("other"));
    let taken = config(backend.url.trim_start_matches("http://"));
    assert!(!gpupipe.reload(&taken));
    eventually(|| std::net::TcpStream::connect(&address));
    std::fs::remove_file(gpupipe.process.path("rules.yml")).unwrap();
    assert!(!gpupipe.reload(&taken.replace("rules.yml", "other.yml")));
    eventually(|| std::net::TcpStream::connect(&address));
    send(&gpupipe, 1..2, 1);
    becomes(|| backend.samples().lines("m", "tag"), ["old 1"]);
}

#[test]
fn it_is_not_ready_while_a_component_cannot_come_back() {
    let (backend, address) = (Backend::start(), free_address());
    let config = |listen: &str, auth: &str| {
        let receiver = format!("type = 'remote_write'\nlisten = '{listen}'\n{auth}");
        format!("reload_on_change = false\n{}", relay(&receiver, &backend.remote_write()))
    };
    let old = config(&address, "auth.bearer_token_file = 'token'");
    let gpupipe = Gpupipe::run_with(&old, &[("token", "a-long-enough-token")]);
    let readiness = || get(&format!("{}/readyz", gpupipe.admin)).0;
    std::fs::remove_file(gpupipe.process.path("token")).unwrap();
    assert!(!gpupipe.reload(&config(backend.url.trim_start_matches("http://"), "")));
    becomes(readiness, 503);
    gpupipe.process.write("token", "a-long-enough-token");
    becomes(readiness, 200);
    std::net::TcpStream::connect(&address).unwrap();
}

#[test]
fn mending_a_file_that_a_refused_config_names_is_seen() {
    let backend = Backend::start();
    let watching = |processor| through(&backend, processor).replace("reload_on_change = false", "");
    let gpupipe = Gpupipe::run(&watching("type = 'relabel'\nrules = []"));
    let next = watching("type = 'relabel'\nfile = 'rules.yml'");
    gpupipe.process.write("config.toml", &format!("{SERVICE}{next}"));
    becomes(|| gpupipe.self_metric("gpupipe_config_current"), 0.0);
    gpupipe.process.write("rules.yml", "[]");
    becomes(|| gpupipe.self_metric("gpupipe_config_current"), 1.0);
}

#[test]
fn editing_a_scrape_ends_only_the_targets_that_it_removes() {
    let backend = Backend::start();
    let config = |paths: &[&str]| {
        let targets: Vec<_> = paths.iter().map(|path| format!("{}/{path}", backend.url)).collect();
        let receiver =
            format!("type = 'scrape'\ninterval = '100ms'\ntimeout = '30s'\ntargets = {targets:?}");
        format!("reload_on_change = false\n{}", relay(&receiver, &backend.remote_write()))
    };
    let names = ["a", "b", "c"];
    for name in names {
        backend.serve(&format!("/{name}"), TEXT, format!("{name} 1\n"));
    }
    let gpupipe = Gpupipe::run(&config(&["a", "b"]));
    let histories = || names.map(|name| backend.samples().history(name));
    becomes(histories, ["1", "1", ""]);
    assert!(gpupipe.reload(&config(&["a", "c"])));
    becomes(histories, ["1", "1 stale", "1"]);
    gpupipe.assert_points_add_up(None);
}

#[test]
fn a_target_that_is_slow_to_return_after_a_reload_is_not_ended() {
    let backend = Backend::start();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let target = Backend::start();
    target.serve("/metrics", TEXT, "m 1\n");
    // The reload keeps the target's `instance` label, but gives an address that never responds.
    let config = |url: &str| {
        let receiver =
            format!("type = 'scrape'\ntimeout = '2m'\ntargets = ['{url}']\nlabels.instance = 'i'");
        format!("reload_on_change = false\n{}", relay(&receiver, &backend.remote_write()))
    };
    let gpupipe = Gpupipe::run(&config(&target.url));
    becomes(|| backend.samples().history("m"), "1");
    assert!(gpupipe.reload(&config(&format!("http://{address}"))));
    std::thread::sleep(std::time::Duration::from_secs(17));
    assert_eq!(backend.samples().history("m"), "1");
}

#[test]
fn totals_of_deltas_go_on_when_their_exporter_is_edited() {
    let (backend, now) = (Backend::start(), now_millis() * 1_000_000);
    let config = |timeout: &str| {
        let exporter = format!("{}timeout = '{timeout}'", backend.remote_write());
        format!("reload_on_change = false\n{}", relay(OTLP_IN, &exporter))
    };
    let gpupipe = Gpupipe::run(&config("20s"));
    for (nth, timeout) in [(1, "21s"), (2, "22s")] {
        let (start, time) = (now + (nth - 1) * 1_000_000_000, now + nth * 1_000_000_000);
        let point =
            format!(r#"{{"startTimeUnixNano":"{start}","timeUnixNano":"{time}","asInt":"{nth}"}}"#);
        let sum =
            format!(r#"{{"aggregationTemporality":1,"isMonotonic":true,"dataPoints":[{point}]}}"#);
        let json = format!(
            r#"{{"resourceMetrics":[{{"scopeMetrics":[{{"metrics":[{{"name":"d","sum":{sum}}}]}}]}}]}}"#
        );
        post(&gpupipe.otlp_http_url(), &[("content-type", "application/json")], json.as_bytes());
        assert!(gpupipe.reload(&config(timeout)));
    }
    becomes(|| backend.samples().history("d_total"), "0 1 3");
}

/// Tests that gpupipe reloads when its config or a rules file is updated as the kubelet updates a
/// ConfigMap: the files are symlinks through `..data`, and that link is replaced in one step.
#[test]
fn a_config_map_swap_of_the_config_or_of_a_file_that_it_names_is_seen() {
    let (backend, folder) = (Backend::start(), tempfile::tempdir().unwrap());
    let mut version = 0;
    let mut publish = |processor: &str, tag: &str| {
        version += 1;
        let root = folder.path();
        let version_folder = root.join(format!("..{version}"));
        let config = through(&backend, processor).replace("reload_on_change = false\n", SERVICE);
        std::fs::create_dir(&version_folder).unwrap();
        std::fs::write(version_folder.join("config.toml"), config).unwrap();
        std::fs::write(
            version_folder.join("rules.yml"),
            format!("- {{target_label: tag, replacement: {tag}}}"),
        )
        .unwrap();
        symlink(&version_folder, root.join("..next")).unwrap();
        std::fs::rename(root.join("..next"), root.join("..data")).unwrap();
        for name in ["config.toml", "rules.yml"] {
            // After the first version the links already exist, so an error is expected.
            symlink(format!("..data/{name}"), root.join(name)).ok();
        }
    };
    publish(&tagging("a"), "unused");
    let mut command = Command::new(GPUPIPE);
    command.args(["run", "-c"]).arg(folder.path().join("config.toml"));
    let gpupipe = Gpupipe::once_ready(Process::start(&mut command, &[]));
    for (nth, tag) in [(1, "b"), (2, "c")] {
        publish("type = 'relabel'\nfile = 'rules.yml'", tag);
        becomes(|| gpupipe.self_metric("gpupipe_config_reloads_total result=applied"), nth as f64);
        send(&gpupipe, nth..nth + 1, 1);
        becomes(|| backend.samples().history(&format!("tag={tag}")), nth.to_string());
    }
}

#[test]
fn series_that_relabelling_no_longer_gives_are_ended() {
    let backend = Backend::start();
    let plain =
        format!("reload_on_change = false\n{}", relay(REMOTE_WRITE_IN, &backend.remote_write()));
    let gpupipe = Gpupipe::run(&plain);
    let dropping =
        "type = 'relabel'\nrules = [{ action = 'drop', source_labels = ['n'], regex = '0' }]";
    let configs = [
        plain.clone(),
        through(&backend, &tagging("a")),
        through(&backend, &tagging("b")),
        plain,
        through(&backend, dropping),
    ];
    let live_series: [&[&str]; 5] = [&["1"], &["a 2"], &["b 3"], &["4"], &[]];
    for (nth, (config, live)) in (1..).zip(configs.iter().zip(live_series)) {
        assert!(gpupipe.reload(config));
        write(&gpupipe.remote_write_url(), &samples_at(nth, 1));
        gpupipe.assert_drained();
        assert_eq!(backend.samples().lines("m", "tag"), live);
    }
}

#[test]
fn an_untouched_rule_keeps_its_window_a_new_one_says_that_it_is_short_and_a_removed_one_ends() {
    let backend = Backend::start();
    let gpupipe = Gpupipe::run(&through(&backend, &rollup("1s", &["samples", "min"])));
    let url = gpupipe.remote_write_url();
    // The samples are evenly spaced however slowly the test runs, since a gap makes a window short.
    let (start, mut sent) = (now_millis(), 0);
    let time_of = |nth: i64| start + nth * 50;
    let mut feed_until = |name: &str| {
        eventually(|| {
            while time_of(sent) <= now_millis() {
                write(&url, &[Sample::new("m", time_of(sent), 1.0)]);
                sent += 1;
            }
            backend.samples().select(name).next().map(drop).ok_or("no result")
        });
    };
    feed_until("m:min");
    assert!(gpupipe.reload(&through(&backend, &rollup("1s", &["samples", "max"]))));
    feed_until("m:max");
    // Without a marker, the last window would wait for the next sample.
    write(&url, &[Sample::new("m", time_of(sent), STALE)]);
    becomes(
        || {
            backend
                .samples()
                .select("m:samples")
                .map(|sample| sample.value)
                .filter(|value| *value > 0.0)
                .sum::<f64>()
        },
        sent as f64,
    );
    assert_eq!(backend.samples().history("m:min"), "1 stale");
    let all = backend.samples();
    let is_short = |rule| {
        all.select(&format!("gpupipe_aggregate_completeness_ratio rule={rule}"))
            .any(|sample| 0.0 < sample.value && sample.value < 1.0)
    };
    assert_eq!([1, 2].map(is_short), [false, true]);
    assert!(gpupipe.self_metric("gpupipe_aggregate_series") <= 1.0);
}

#[test]
fn an_open_window_keeps_its_samples_and_takes_the_end_of_a_new_length() {
    let (state, backend) = (StateDir::new(), Backend::start());
    let config = |window| {
        format!(
            "{}processors = ['p']\n[processors.p]\n{}",
            state.config(&backend.remote_write()),
            rollup(window, &["samples"])
        )
    };
    let (gpupipe, now) = (Gpupipe::run(&config("4m")), now_millis());
    let markers = samples_at(now + 1, 7).into_iter().map(|last| Sample { value: STALE, ..last });
    write(&gpupipe.remote_write_url(), &samples_at(now, 7));
    write(&gpupipe.remote_write_url(), &Vec::from_iter(markers));
    assert!(gpupipe.reload(&config("1s")));
    becomes(|| backend.samples().history("m:samples"), "7 stale");
    assert!(backend.samples().select("m:samples").all(|result| result.millis % 1000 == 0));
}

#[test]
fn a_changed_budget_keeps_its_slots() {
    let backend = Backend::start();
    let config = |limit| {
        through(&backend, &format!("type = 'budget'\noverflow = 'drop'\nmax_series = {limit}"))
    };
    let (gpupipe, now) = (Gpupipe::run(&config(2)), now_millis());
    write(&gpupipe.remote_write_url(), &samples_at(now, 5));
    assert!(gpupipe.reload(&config(3)));
    write(
        &gpupipe.remote_write_url(),
        &samples_at(now + 1, 5).into_iter().rev().collect::<Vec<_>>(),
    );
    gpupipe.assert_drained();
    assert_eq!(
        backend.samples().select("m").map(|sample| &*sample.labels["n"]).collect::<String>(),
        "01410"
    );
    assert_eq!(gpupipe.self_metric("gpupipe_budget_series"), 3.0);
}

#[test]
fn a_removed_receivers_series_end_and_an_untouched_one_goes_on() {
    let backend = Backend::start();
    backend.serve("/metrics", TEXT, "m 1\n");
    let config = |receivers: &str| {
        format!(
            "reload_on_change = false\n[receivers.scrape]\ninterval = '100ms'\ntimeout = '30s'\ntargets = ['{}']\n\
             [receivers.nvml]\n{}\n[receivers.remote_write]\nlisten = '127.0.0.1:0'\n{}\
             [pipelines.main]\nreceivers = [{receivers}]\nexporters = ['out']",
            backend.url,
            nvidia::nvml(),
            backend.remote_write()
        )
    };
    let scenario = nvidia::node([nvidia::h100(0)]);
    let gpupipe = Gpupipe::run_with(&config("'scrape', 'nvml'"), &[(nvidia::FILE, &scenario)]);
    let histories = || ["m", "gpu_up"].map(|name| backend.samples().history(name));
    becomes(histories, ["1", "1"]);
    assert!(gpupipe.reload(&config("'nvml', 'remote_write'")));
    becomes(histories, ["1 stale", "1"]);
    assert_eq!(gpupipe.process.log().matches("reading 1 GPU").count(), 1);
    assert!(gpupipe.reload(&config("'remote_write'")));
    becomes(|| backend.samples().current("").len(), 0);
    assert!(gpupipe.reload(&config("'nvml'")));
    becomes(histories, ["1 stale", "1 stale 1"]);
    gpupipe.assert_points_add_up(None);
}
