//! Tests the status page in headless Chromium.

use serde_json::json;

use super::{ALL, config, send, send_history_and_flood};
use crate::support::browser::Browser;
use crate::support::process::Gpupipe;
use crate::support::sample::Sample;
use crate::support::{becomes, now_millis};

/// WebDriver's code for the right arrow key.
const RIGHT: &str = "\u{e014}";

/// The pixel at the middle of a card's cell on the fleet map, when the fleet has one node.
fn cell(index: i64) -> (i64, i64) {
    (78 + 46 * index + 20, 20)
}

/// Whether the top of card `index`'s cell has the style sheet's `colour`, on fleet map 0 or 1.
fn has_colour(browser: &Browser, map: usize, index: i64, colour: &str) -> bool {
    let pixel = format!(
        "document.querySelectorAll('canvas')[{map}].getContext('2d').getImageData({}, 6, 1, 1).data",
        cell(index).0
    );
    let hex = format!(
        "'#' + [...{pixel}].slice(0, 3).map((n) => n.toString(16).padStart(2, '0')).join('')"
    );
    browser.evaluate(&format!(
        "{hex} === getComputedStyle(document.documentElement).getPropertyValue('--{colour}')"
    )) == true
}

#[test]
fn an_operator_finds_the_waste_in_every_view() {
    let Some(browser) = Browser::start() else { return };
    let gpupipe = Gpupipe::run(&config("", ""));
    for (view, advice) in
        [("fleet", "gpu_normalize"), ("tenants", "gpu_accounting"), ("cardinality", "budget")]
    {
        browser.open(&format!("{}/#{view}", gpupipe.admin));
        browser.shows("main", &[&format!("[processors.{advice}]")]);
    }
    browser.click("nav a[href='#fleet']", (20, 20));
    assert!(gpupipe.reload(&config("prices = { H100 = 2 }\ncurrency = '€'", ALL)));
    browser.shows("main", &["No GPU has reported yet"]);
    send_history_and_flood(&gpupipe);
    browser.shows(
        "main",
        &["GPUs 7 1 node", "Held but idle 1.3 €1,460 a month", "Only looks busy 1 "],
    );
    browser.shows("main", &["1 of 7 GPUs give no SM activity"]);
    for _theme in 0..2 {
        assert!(has_colour(&browser, 0, 1, "looks_busy") && has_colour(&browser, 1, 1, "working"));
        assert!(has_colour(&browser, 0, 2, "idle") && has_colour(&browser, 1, 2, "free"));
        let page = || browser.evaluate("getComputedStyle(document.body).backgroundColor");
        let before = page();
        browser.click("#theme", (10, 10));
        assert_ne!(page(), before);
    }

    browser.click("canvas", cell(0));
    browser
        .shows("aside", &["research", "trainer", "SM activity 90%", "Occupancy 41%", "Tensor 62%"]);
    browser.press(RIGHT);
    browser.shows("aside", &["spinner", "Verdict: Looks busy", "look for a hung collective"]);
    browser.click("canvas", cell(4));
    browser.shows("aside", &["Down", "XID 79", "Restart the machine"]);
    browser.click("input", (30, 10));
    browser.press("sandbox");
    becomes(|| browser.evaluate("location.hash"), "#fleet?gpu=GPU-4&q=sandbox");
    becomes(
        || [has_colour(&browser, 0, 1, "looks_busy"), has_colour(&browser, 0, 2, "idle")],
        [false, true],
    );

    browser.click("nav a[href='#tenants']", (20, 20));
    browser.shows("main", &["batch 0.15 0.00 0.15 0%", "€0.30 €0.30", "models with no price"]);
    browser.click("nav a[href='#cardinality']", (20, 20));
    browser.shows("main", &["Over budget", "batch tokens session"]);
    browser.click("nav a[href='#pipeline']", (20, 20));
    browser.shows("main", &["receiver · remote_write in received 0/s", "folded as configured"]);
    browser.assert_no_errors();

    drop(gpupipe);
    browser.shows("header", &["does not answer"]);
}

#[test]
fn hostile_labels_stay_text() {
    let Some(browser) = Browser::start() else { return };
    let long = "W".repeat(5000);
    let texts = [
        "<img src=x onerror=alert(1)>",
        "</script><script>alert(1)</script>",
        "\"'&amp;${x}#?&gpu=%zz+ javascript:alert(1)",
        "__proto__",
        "constructor",
        "\u{202e}מימין\u{0}🙂",
        &long,
    ];
    let gpupipe = Gpupipe::run(&config("currency = '<b>'\nprices = { '*' = 1 }", ALL));
    let mut samples = Vec::new();
    for text in texts {
        let hostile = |series: &str, keys: &str, ago: i64, value| {
            let mut sample = Sample::new(series, now_millis() - ago, value);
            sample.labels.extend(keys.split(' ').map(|key| (key.into(), text.into())));
            sample
        };
        let card = "node gpu gpu_uuid model";
        for ago in [60_000, 0] {
            samples.extend([
                hostile("gpu_sm_active_ratio", card, ago, 0.0),
                hostile(
                    "gpu_allocation_ratio",
                    &format!("{card} namespace pod container sharing"),
                    ago,
                    1.0,
                ),
                hostile("gpu_verdict kind=health", &format!("{card} verdict action"), ago, 1.0),
                hostile("gpu_xid_errors_total", &format!("{card} xid severity"), ago, 1.0),
            ]);
        }
        samples.extend(
            (0..120).map(|n| hostile(&format!("x session={n}"), "__name__ namespace", 0, 1.0)),
        );
    }
    send(&gpupipe, &samples);

    let shown = texts.map(|text| &text[..text.len().min(100)]);
    let is_harmless = || {
        let foreign = "document.querySelectorAll('main img, main script, main b b').length";
        let overflow = "document.documentElement.scrollWidth > innerWidth";
        assert_eq!(browser.evaluate(&format!("[{foreign}, {overflow}]")), json!([0, false]));
    };
    for view in ["tenants", "cardinality", "fleet"] {
        browser.open(&format!("{}/#{view}", gpupipe.admin));
        browser.shows("main", &shown);
        is_harmless();
    }
    browser.click("canvas", cell(0));
    let gpus = super::api(&gpupipe, "fleet")["gpus"].take();
    for gpu in gpus.as_array().unwrap() {
        let text =
            shown.iter().find(|text| gpu["uuid"].as_str().unwrap().starts_with(**text)).unwrap();
        browser.shows("aside", &[&format!("GPU {text}"), &format!("XID {text}")]);
        is_harmless();
        browser.press(RIGHT);
    }
    browser.assert_no_errors();
}

#[test]
fn ten_thousand_gpus_fit_on_a_screen_and_each_can_be_chosen() {
    let Some(browser) = Browser::start() else { return };
    let gpupipe = Gpupipe::run(&config("", "'gpu_diagnose'"));
    let card = |n: u32| {
        let series =
            format!("gpu_sm_active_ratio node=node-{} gpu={} gpu_uuid=GPU-{n}", n / 8, n % 8);
        Sample::new(&series, now_millis(), f64::from(n % 100) / 100.0)
    };
    send(&gpupipe, &(0..10_000).map(card).collect::<Vec<_>>());
    browser.open(&gpupipe.admin);
    browser.shows("main", &["GPUs 10,000 1,250 nodes"]);
    assert_eq!(
        browser.evaluate(
            "document.querySelector('canvas').getBoundingClientRect().bottom < innerHeight"
        ),
        true
    );
    // Click GPU 3 of node 12 on the fleet map. Its cells are four pixels apart, with a row for each
    // node in the order of the nodes' numbers.
    browser.click("canvas", (4 * 3 + 2, 4 * 12 + 2));
    browser.shows("aside", &["node-12 · GPU 3", "SM activity 99%"]);
    browser.assert_no_errors();
}
