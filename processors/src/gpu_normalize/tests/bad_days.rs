//! Tests that crashes, outages, reloads, repeats, reordering and wrong clocks change no result.

use std::collections::BTreeSet;

use proptest::prelude::*;

use super::scraper::{CARD, NONE, Scraper};
use crate::gpu_normalize::Config;
use crate::testing::{FakeBackend, Harness};

type Samples = Vec<(String, i64, f64)>;

/// The page of a card that `pods` share, each of which is a letter.
fn page(pods: &str, xid: u32) -> String {
    let lines = |owner: &str| {
        format!(
            "DEV_POWER_USAGE {owner} 400\nDEV_GPU_UTIL {owner} 80\nDEV_GPU_TEMP {owner} 60\n\
             DEV_TOTAL_ENERGY_CONSUMPTION {owner} 5000\nDEV_XID_ERRORS {owner} {xid}\n"
        )
    };
    if pods.is_empty() {
        return lines("");
    }
    pods.chars().map(|pod| lines(&format!("pod={pod}"))).collect()
}

/// The scrapes of these pages, at 10 s, 20 s and so on, with stale markers.
fn scrapes(pages: &[(&str, u32)]) -> Vec<Samples> {
    let mut scraper = Scraper::new();
    pages.iter().map(|&(pods, xid)| scraper.samples(CARD, &page(pods, xid))).collect()
}

/// One scrape of a page at `time`, with no stale markers.
fn scrape_at(time: i64, labels: &str, pods: &str, xid: u32) -> Samples {
    let mut scraper = Scraper::new();
    scraper.time = time - 10;
    scraper.samples(labels, &page(pods, xid))
}

/// The sorted output for scrapes that arrive whole and on time.
fn undisturbed(scrapes: &[Samples]) -> Vec<String> {
    let mut harness = Harness::new::<Config>("");
    sorted(scrapes.iter().flat_map(|scrape| harness.submit(scrape[0].1, true, scrape)).collect())
}

fn sorted(mut lines: Vec<String>) -> Vec<String> {
    lines.sort();
    lines
}

/// A backend that has stored `lines`, in whichever order they came. Panics at two points of one time.
fn stored(mut lines: Vec<String>) -> FakeBackend {
    let time = |line: &String| -> f64 {
        line.rsplit_once(" @").unwrap().1.split(' ').next().unwrap().parse().unwrap()
    };
    lines.sort_by(|a, b| time(a).total_cmp(&time(b)));
    let mut backend = FakeBackend::default();
    backend.add(lines);
    backend
}

/// The samples whose series a sender with this `seed` and two shards gives to `shard`.
fn of_shard(samples: &[(String, i64, f64)], seed: u64, shard: u64) -> Samples {
    let hasher = ahash::RandomState::with_seeds(seed, 0, 0, 0);
    samples.iter().filter(|sample| hasher.hash_one(&sample.0) % 2 == shard).cloned().collect()
}

fn pages() -> impl Strategy<Value = Vec<(&'static str, u32)>> {
    let pods = prop::sample::select(&["", "a", "a", "b", "ab", "abc"][..]);
    prop::collection::vec((pods, prop::sample::select(&[0, 0, 13, 79][..])), 4..10)
}

#[test]
fn a_holder_that_a_later_retry_brings_leaves_no_gap() {
    let scrapes = scrapes(&["a", "a", "a", "b", "c", "c"].map(|pods| (pods, 0)));
    let is_late = |sample: &(String, i64, f64)| sample.0.contains("pod=b");
    let (late, early): (Samples, Samples) = scrapes[2..].concat().into_iter().partition(is_late);
    let mut harness = Harness::new::<Config>("");
    let mut out = Vec::new();
    for scrape in &scrapes[..2] {
        for request in scrape.chunks(3) {
            out.extend(harness.submit(scrape[0].1, false, request));
        }
        out.extend(harness.tick(scrape[0].1 + 9));
    }
    for (now, request) in [(100, early), (150, late)] {
        out.extend(harness.submit(now, false, &request));
        out.extend(harness.tick(now + 40));
    }
    assert_eq!(sorted(out), undisturbed(&scrapes));
}

#[test]
fn scrapes_out_of_order_give_the_same_points() {
    let scrapes = scrapes(&[("ab", 79); 10]);
    for order in [[0, 1, 6, 7, 8, 9, 2, 3, 4, 5], [0, 9, 4, 2, 7, 1, 8, 3, 6, 5]] {
        let mut harness = Harness::new::<Config>("");
        let mut out = Vec::new();
        for (step, nth) in (0..).zip(order) {
            out.extend(harness.submit(200 + 10 * step, false, &scrapes[nth]));
            out.extend(harness.tick(209 + 10 * step));
        }
        assert_eq!(sorted(out), undisturbed(&scrapes), "{order:?}");
    }
}

#[test]
fn a_late_scrape_has_its_own_holders_and_changes_none_of_the_present() {
    let pods = ["a", "a", "a", "a", "c", "c", "b", "b", "b", "b"];
    let mut pages = pods.map(|pods| (pods, 13));
    pages[4].1 = 79;
    let scrapes = scrapes(&pages);
    let mut harness = Harness::new::<Config>("");
    let mut out = Vec::new();
    for (step, nth) in (0..).zip([0, 1, 2, 7, 8, 3, 4, 5, 6, 9]) {
        out.extend(harness.submit(200 + 10 * step, false, &scrapes[nth]));
        out.extend(harness.tick(209 + 10 * step));
    }
    let out = stored(out);
    assert_eq!(out.history("pod=a"), "1@10 1@20 1@30 1@40 stale@50 stale@80");
    assert_eq!(out.history("pod=c"), "1@50 1@60 stale@70");
    assert_eq!(out.history("pod=b"), "1@70 1@80 1@90 1@100");
    assert_eq!((out.increase("xid=79"), out.increase("xid=13")), (1.0, 0.0));
}

#[test]
fn the_first_half_of_a_scrape_may_come_long_after_later_scrapes() {
    let scrapes = scrapes(&[("a", 0); 7]);
    let (first, second) = scrapes[4].split_at(2);
    let mut harness = Harness::new::<Config>("");
    let mut out = Vec::new();
    let requests = [&scrapes[..3].concat(), second, &scrapes[5], &scrapes[6], &scrapes[3], first];
    for (step, request) in (0..).zip(requests) {
        out.extend(harness.submit(200 + 10 * step, false, request));
        out.extend(harness.tick(209 + 10 * step));
    }
    assert_eq!(sorted(out), undisturbed(&scrapes));
}

#[test]
fn an_outage_in_a_split_scrape_closes_and_forgets_nothing() {
    let scrapes = scrapes(&[("ab", 79); 4]);
    let (first, second) = scrapes[2].split_at(5);
    let mut harness = Harness::new::<Config>("");
    let mut out = Vec::new();
    for request in [&scrapes[0], &scrapes[1], first] {
        out.extend(harness.submit(request[0].1, false, request));
    }
    assert_eq!(harness.suspend(30), NONE);
    harness.recover();
    harness.pause(3600);
    assert_eq!(harness.tick(3630), NONE);
    out.extend(harness.submit(3630, false, second));
    out.extend(harness.submit(3630, false, &scrapes[3]));
    assert_eq!(sorted(out), undisturbed(&scrapes));
}

#[test]
fn a_clean_stop_sends_a_backlog_of_entire_pages() {
    let scrapes = scrapes(&[("a", 0), ("a", 0), ("b", 79)]);
    let mut harness = Harness::new::<Config>("");
    assert_eq!(harness.submit(500, false, &scrapes.concat()), NONE);
    assert_eq!(sorted(harness.suspend(500)), undisturbed(&scrapes));
}

#[test]
fn a_clock_that_jumps_ahead_costs_one_scrape() {
    for jumped in [1, 4] {
        let mut harness = Harness::new::<Config>("");
        let mut out = Vec::new();
        for nth in 1..=12 {
            let ahead = if (4..4 + jumped).contains(&nth) { 540 } else { 0 };
            let (pods, xid) = if nth < 10 { ("a", 13) } else { ("b", 79) };
            let request = scrape_at(10 * nth + ahead, CARD, pods, xid);
            out.extend(harness.submit(10 * nth, false, &request));
            out.extend(harness.tick(10 * nth + 2));
        }
        let out = stored(out);
        assert_eq!(out.history("gpu_power_watts").split(' ').count(), 11);
        assert_eq!(out.history("pod=b"), "1@100 1@110 1@120");
        assert!(out.history("pod=a").contains("1@80 1@90 stale@100"));
        assert!(out.history("xid=79").contains("0@90 1@100 1@110 1@120"));
        assert!(!out.history("xid=13").contains("2@"));
    }
}

#[test]
fn a_failover_that_shifts_the_phase_ends_nothing() {
    let mut harness = Harness::new::<Config>("");
    let mut out = Vec::new();
    for time in [10, 20, 30, 33, 43, 41, 77, 87] {
        out.extend(harness.submit(time + 3, false, &scrape_at(time, CARD, "ab", 79)));
        out.extend(harness.tick(time + 5));
    }
    assert!(out.iter().all(|line| !line.ends_with("stale")), "{out:#?}");
    let out = stored(out);
    assert_eq!(out.history("pod=a").split(' ').count(), 8);
    assert_eq!((out.sum("xid=79"), out.increase("xid=79")), (1.0, 0.0));
}

#[test]
fn a_reload_keeps_xid_counts_and_holders() {
    let mut harness = Harness::new::<Config>("");
    let mut out = FakeBackend::default();
    let labels = format!("{CARD} app=x");
    let mut time = 0;
    for (keys, xid, count, card) in [
        ("", 79, 1.0, "x 400"),
        ("'team'", 0, 1.0, "x 400"),
        ("", 79, 2.0, "x 400"),
        ("'app'", 79, 2.0, "400"),
        ("", 79, 2.0, "x 400"),
    ] {
        assert_eq!(harness.reload::<Config>(&format!("owner_labels = [{keys}]"), time), NONE);
        harness.recover();
        time += 10;
        out.add(harness.submit(time, true, &scrape_at(time, &labels, "a", xid)));
        assert_eq!(out.sum("xid=79"), count);
        assert_eq!(out.live("gpu_power_watts", "app"), [card]);
        assert_eq!(out.history("pod=a").matches("1@").count() as i64, time / 10);
    }
    assert!(!out.history("pod=a").contains("stale"));
}

#[test]
fn a_snapshot_of_a_card_with_forty_lines_is_small() {
    const CARDS: usize = 64;
    let known = "DEV_POWER_USAGE DEV_GPU_UTIL DEV_GPU_TEMP DEV_MEMORY_TEMP DEV_SM_CLOCK DEV_MEM_CLOCK \
                 DEV_FB_USED DEV_FB_FREE DEV_MEM_COPY_UTIL DEV_TOTAL_ENERGY_CONSUMPTION DEV_XID_ERRORS \
                 DEV_PCIE_REPLAY_COUNTER PROF_SM_ACTIVE PROF_GR_ENGINE_ACTIVE PROF_DRAM_ACTIVE \
                 PROF_PIPE_TENSOR_ACTIVE PROF_PCIE_TX_BYTES PROF_PCIE_RX_BYTES DEV_ENC_UTIL DEV_DEC_UTIL";
    let names = known.split(' ').map(String::from).chain((0..20).map(|n| format!("DEV_OTHER_{n}")));
    let lines = |name| (0..CARDS).map(move |n| format!("{name} gpu={n} UUID=U{n} pod=p{n} 1\n"));
    let text: String = names.flat_map(lines).collect();
    let mut page = Scraper::new();
    for _ in 0..3 {
        let samples = page.samples("Hostname=n", &text);
        page.harness.submit(page.time, true, &samples);
    }
    page.harness.tick(page.time);
    // A snapshot ends with the offset at which its labels begin.
    let offset = |saved: Vec<u8>| u64::from_le_bytes(*saved.last_chunk().unwrap()) as usize;
    let bytes = offset(page.harness.save()) / CARDS;
    assert!(bytes < 1800, "{bytes}");
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(32))]

    #[test]
    fn a_backlog_from_interleaved_shards_gives_the_same_as_real_time(
        pages in pages(),
        seed: u64,
        known in 0..3_usize,
        turns in prop::collection::vec(0..3_usize, 0..20),
    ) {
        let scrapes = scrapes(&pages);
        let mut harness = Harness::new::<Config>("");
        let mut out = Vec::new();
        // The shards go by metric, since a new holder that only the last shard has is added late.
        let split = |samples: &[(String, i64, f64)]| [0, 1, 2].map(|shard| -> Samples {
            let hasher = ahash::RandomState::with_seeds(seed, 0, 0, 0);
            let is_in_shard = |series: &str| hasher.hash_one(series.split(' ').next()) % 3 == shard;
            samples.iter().filter(|sample| is_in_shard(&sample.0)).cloned().collect()
        });
        for scrape in &scrapes[..known] {
            for request in split(scrape) {
                out.extend(harness.submit(scrape[0].1, false, &request));
            }
            out.extend(harness.tick(scrape[0].1 + 9));
        }
        let shards = split(&scrapes[known..].concat());
        let mut requests = shards.each_ref().map(|samples| samples.chunks(7));
        for shard in turns.into_iter().chain((0..3).flat_map(|shard| [shard; 40])) {
            out.extend(harness.submit(500, false, requests[shard].next().unwrap_or_default()));
        }
        out.extend(harness.tick(510));
        prop_assert_eq!(sorted(out), undisturbed(&scrapes));
    }

    #[test]
    fn a_repeated_request_gives_nothing(
        pages in pages(),
        repeats in prop::collection::vec(any::<prop::sample::Index>(), 10),
    ) {
        let scrapes = scrapes(&pages);
        let mut harness = Harness::new::<Config>("");
        let mut out = Vec::new();
        for (nth, scrape) in scrapes.iter().enumerate() {
            let now = 100 * scrape[0].1;
            out.extend(harness.submit(now, true, scrape));
            harness.pause(900);
            out.extend(harness.tick(now + 950));
            out.extend(harness.submit(now + 950, false, &scrapes[repeats[nth].index(nth + 1)]));
        }
        out.extend(harness.flush(20_000));
        prop_assert_eq!(sorted(out), undisturbed(&scrapes));
    }

    /// Checks too that parts of scrapes in any order never give an output two points of one time.
    #[test]
    fn a_crash_changes_no_output(
        pages in pages(),
        seed: u64,
        steps in prop::collection::vec((0..10_usize, 0..2_u64, 0..4_usize, 0..6_u8), 1..30),
    ) {
        let scrapes = scrapes(&pages);
        let [mut steady, mut crashing] = [(); 2].map(|()| Harness::new::<Config>(""));
        let mut points = BTreeSet::new();
        let mut sent = BTreeSet::new();
        let mut has_repeats = false;
        let mut now = 100;
        for (nth, shard, delay, event) in steps {
            let nth = nth % scrapes.len();
            let request = of_shard(&scrapes[nth], seed, shard);
            has_repeats |= !sent.insert((nth, shard));
            now += [0, 1, 7, 20][delay];
            if event < 2 {
                crashing.recover();
            }
            let [expected, out] = [&mut steady, &mut crashing].map(|harness| {
                let mut out = harness.tick(now);
                out.extend(harness.submit(now, false, &request));
                if event == 2 {
                    out.extend(harness.suspend(now));
                }
                out
            });
            prop_assert_eq!(&out, &expected);
            for line in out {
                let is_new = points.insert(line.rsplit_once(' ').unwrap().0.to_owned());
                prop_assert!(is_new || has_repeats || now > 175, "{}", line);
            }
        }
        prop_assert_eq!(crashing.flush(now), steady.flush(now));
    }
}
