//! Tests how `gpupipe preview` reads its input: saved pages, recordings, URLs and damaged files.

use std::io::Write;
use std::process::Command;

use super::{Folder, START, lines, node, request};
use crate::support::backend::{Backend, TEXT};
use crate::support::process::{GPUPIPE, terminal};
use crate::support::{assert_contains, free_address, gzip, needs};

fn utf16(text: &str) -> Vec<u8> {
    "\u{feff}".encode_utf16().chain(text.encode_utf16()).flat_map(u16::to_le_bytes).collect()
}

#[test]
fn inputs_are_read_as_people_save_them() {
    let json = serde_json::to_string_pretty(&request(&[("a", START, 1.5), ("b", START, 25.0)]));
    for text in [node("n1", 0, 5), json.unwrap()] {
        let folder = Folder::with(&[("clean", &text)]);
        let expected = folder.text("--print clean");
        let crlf = text.replace('\n', "\r\n");
        let headers = "HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nAge: 0\r\n\r\n";
        let (head, tail) = text.as_bytes().split_at(50);
        for (form, bytes, skipped) in [
            ("crlf", crlf.clone().into_bytes(), 0),
            ("cr", text.replace('\n', "\r").into(), 0),
            ("bom", format!("\u{feff}{text}").into(), 0),
            ("gzip", gzip(text.as_bytes()), 0),
            ("two gzip members", [gzip(head), gzip(tail)].concat(), 0),
            ("no final newline", text.trim_end().into(), 0),
            ("utf-16", utf16(&crlf), 0),
            ("gzipped utf-16", gzip(&utf16(&crlf)), 0),
            ("curl", format!("$ curl -s localhost:9400/metrics\n{text}").into(), 1),
            ("curl -i", format!("{headers}{text}").into(), 3),
        ] {
            folder.write("saved", &bytes);
            for outcome in
                [folder.preview("--print saved"), folder.run(&["preview", "--print", "-"], &bytes)]
            {
                assert_eq!((outcome.code, &outcome.out), (Some(0), &expected), "{form}");
                assert_eq!(outcome.err.lines().count(), skipped, "{form}: {}", outcome.err);
            }
        }
    }
}

#[test]
fn each_skipped_line_is_named() {
    let folder = Folder::with(&[]);
    folder.write(
        "page",
        b"$ curl node:9400/metrics\na 1\nb{x=\"1\" 2\nc{x=1} 3\nd oops\na 9\ne{x=\"\xff\"} 1\nf 1 -5\ncurl 7",
    );
    let outcome = folder.preview("--print page");
    let mut notes: Vec<_> = outcome.err.lines().collect();
    notes.sort();
    assert_eq!(
        notes,
        [
            "page: skipped line 1: it is a shell command",
            "page: skipped line 3: a brace is not closed",
            "page: skipped line 4: a label's value has no quotes",
            "page: skipped line 5: the value is not a number",
            "page: skipped line 6: it repeats a series, whose first value stands",
            "page: skipped line 7: it is not UTF-8",
            "page: skipped line 8: the timestamp is out of range",
        ]
    );
    assert_eq!(folder.printed("page"), ["a 1", "curl 7"]);
    assert_eq!(folder.json("page")["input"]["skipped_lines"], 7);
}

#[test]
fn a_broken_request_costs_only_its_line() {
    let good = |host| request(&[(host, START, 1.0)]).to_string();
    let cut = &good("lost")[..90];
    let text = format!("{}\n{cut}\n{}{}\nnoise\n{cut}", good("a"), good("b"), good("c"));
    let folder = Folder::with(&[("r.jsonl", &text)]);
    let err = folder.preview("r.jsonl").err;
    assert_contains(
        &err,
        &["r.jsonl: skipped line 2: bad OTLP/JSON", "line 4: it is not", "line 5: bad"],
    );
    assert_eq!(
        folder.printed("r.jsonl"),
        ["a", "b", "c"].map(|host| format!("load{{host=\"{host}\"}} 1"))
    );
}

#[test]
fn an_input_with_no_samples_is_an_error() {
    let folder = Folder::with(&[("good", "a 1\n")]);
    let mut random = fastrand::Rng::with_seed(1);
    let noise: Vec<_> = (0..20_000).map(|_| random.u8(..)).collect();
    for bytes in [
        &b""[..],
        b"# HELP a b\n# TYPE a gauge\n",
        b"<html><body>Not found</body></html>\n",
        b"{\"resourceMetrics\":[]}",
        b"{\"status\":\"success\"}",
        &noise,
    ] {
        folder.write("bad", bytes);
        let outcome = folder.preview("good bad");
        assert_eq!((outcome.code, &*outcome.out), (Some(1), ""));
        assert_contains(&outcome.err, &["error: bad has no samples"]);
        assert!(outcome.err.lines().count() < 10, "{}", outcome.err);
    }
    folder.write("cut.gz", &gzip(node("n1", 0, 5).as_bytes())[..200]);
    for name in ["missing", "cut.gz", "."] {
        let outcome = folder.preview(name);
        assert_eq!(outcome.code, Some(1));
        assert_contains(&outcome.err, &[&format!("error: cannot read {name}: ")]);
    }
}

#[test]
fn damage_never_causes_a_panic() {
    let requests = (0..4).map(|nth| request(&[("a", START + nth * 30_000, 1.0)]));
    let samples = [node("n1", 0, 5).replace("} 60", "} 60 1700000000000"), lines(requests)];
    let pieces = ["\"", "\\", "{", "}", "\n", "9999999", "e308", "-", "é", "\0", "# EOF\n", "NaN"];
    let config = concat!(env!("CARGO_MANIFEST_DIR"), "/configs/gateway.toml");
    let folder = Folder::with(&[]);
    let mut random = fastrand::Rng::with_seed(7);
    for attempt in 0..40 {
        let mut bytes = samples[attempt % 2].clone().into_bytes();
        for _ in 0..bytes.len() / 200 {
            let at = random.usize(..bytes.len());
            bytes.splice(at..at + 1, pieces[random.usize(..pieces.len())].bytes());
        }
        folder.write("damaged", bytes);
        let outcome = folder.run(&["preview", "-c", config, "--fleet", "9", "damaged"], b"");
        assert!(matches!(outcome.code, Some(0 | 1)), "{}", outcome.err);
    }
}

#[test]
fn a_url_is_scraped_once() {
    let (backend, folder) = (Backend::start(), Folder::with(&[("page", &node("n1", 0, 5))]));
    let zipped = [TEXT[0], ("content-encoding", "gzip")];
    backend.serve("/metrics", &zipped, gzip(node("n1", 0, 5).as_bytes()));
    assert_eq!(folder.printed(&backend.url), folder.printed("page"));
    let outcome = folder.preview(&format!("http://user:secret@{}/metrics", free_address()));
    assert_eq!(outcome.code, Some(1));
    assert!(outcome.err.contains("cannot read http://") && !outcome.err.contains("secret"));
}

#[test]
fn a_full_config_starts_nothing() {
    let config = "[service]\nstate_dir = 'state'\n\
        [receivers.nvml]\nlibrary = 'none.so'\n\
        [exporters.file]\npath = 'out'\n[exporters.remote_write]\nurl = '${NOT_SET}'\n\
        [processors.gpu_accounting]\n\
        [processors.relabel]\nrules = [{ target_label = 'b', replacement = 'c' }]\n\
        [pipelines.one]\nreceivers = ['nvml']\nexporters = ['file']\n\
        [pipelines.two]\nreceivers = ['nvml']\nprocessors = ['gpu_accounting', 'relabel']\n\
        exporters = ['remote_write']";
    let folder = Folder::with(&[("c", config), ("page", "a 1\n"), ("typo", "[procesors.x]")]);
    assert_eq!(folder.printed("-c c --pipeline one page"), ["a 1"]);
    assert_eq!(folder.printed("-c c --pipeline two page"), ["a{b=\"c\"} 1"]);
    assert_eq!(std::fs::read_dir(&folder.0).unwrap().count(), 3);
    for (arguments, message) in [
        ("-c c page", "give --pipeline one of `one`, `two`"),
        ("-c c --pipeline three page", "has no pipeline `three`"),
        ("-c typo page", "did you mean `processors`?"),
        ("--print --json page", "cannot be used with"),
        ("--churn 2 page", "--fleet"),
        ("- -", "only once"),
    ] {
        let outcome = folder.preview(arguments);
        assert_eq!(outcome.code, Some(2), "{arguments}");
        assert_contains(&outcome.err, &[message]);
    }
}

#[test]
fn processors_alone_run_in_the_order_written() {
    let step = |name| {
        format!(
            "[processors.{name}]\ntype = 'relabel'\n\
             rules = [{{ source_labels = ['path'], target_label = 'path', replacement = '${{1}}{name}' }}]\n"
        )
    };
    let folder = Folder::with(&[("c", &["z", "a", "m"].map(step).concat()), ("page", "x 1\n")]);
    assert_eq!(folder.printed("-c c page"), ["x{path=\"zam\"} 1"]);
}

fn long_page() -> String {
    (0..12_000).map(|nth| format!("a{{b=\"{nth:0100}\"}} 1\n")).collect()
}

#[test]
fn a_closed_pipe_is_no_error() {
    let folder = Folder::with(&[]);
    let mut child = folder.command(&["preview", "--print", "-"]).spawn().unwrap();
    drop(child.stdout.take());
    drop(child.stderr.take());
    child.stdin.take().unwrap().write_all((long_page() + "broken{").as_bytes()).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(0));
}

#[test]
fn a_long_input_gets_a_progress_bar_on_a_terminal_only() {
    let folder = Folder::with(&[("page", &long_page())]);
    assert_eq!(folder.preview("page").err, "");
    let (terminal, screen) = terminal();
    let mut command = Command::new(GPUPIPE);
    command.args(["preview", "page"]).current_dir(&folder.0).env("TERM", "xterm").stderr(terminal);
    let output = command.output().unwrap();
    drop(command);
    assert_contains(&String::from_utf8(output.stdout).unwrap(), &["12,000 before"]);
    assert_contains(&screen.join().unwrap(), &["reading", "of 1.26 MiB"]);
}

#[test]
fn real_pages_are_read_whole_and_printed_as_valid_text() {
    let Some(pages) = needs::data("data/dcgm-exporter") else { return };
    let Some(promtool) = needs::program("promtool") else { return };
    let folder = Folder::with(&[("none", "")]);
    for page in std::fs::read_dir(pages).unwrap().map(|entry| entry.unwrap().path()) {
        let text = std::fs::read_to_string(&page).unwrap();
        let samples = text.lines().filter(|line| line.starts_with("DCGM_")).count();
        let outcome = folder.run(&["preview", "--json", "-"], text.as_bytes());
        let report: serde_json::Value = serde_json::from_str(&outcome.out).unwrap();
        assert_eq!(report["series"]["before"], samples, "{page:?}: {}", outcome.err);

        folder.write("printed", folder.run(&["preview", "--print", "-"], text.as_bytes()).out);
        assert_eq!(folder.json("-c none printed")["series"]["before"], report["series"]["after"]);
        let printed = std::fs::File::open(folder.0.path().join("printed")).unwrap();
        let check =
            Command::new(&promtool).args(["check", "metrics"]).stdin(printed).output().unwrap();
        // Accept promtool's exit code 3, which only criticises metric names. Those names come from
        // the input page, and are not gpupipe's choice.
        assert!(matches!(check.status.code(), Some(0 | 3)), "{page:?}: {check:?}");
    }
}
