//! Property tests that `gpu_normalize` gives the same output however a sender splits or delays a page.

use proptest::prelude::*;

use super::scraper::{CARD, Scraper, shared};
use crate::testing::FakeBackend;

proptest! {
    #![proptest_config(ProptestConfig::with_cases(32))]

    /// Checks that no holder's allocation is interrupted when parts of each scrape arrive several
    /// scrapes late. That happens when Prometheus has a backlog, because each of its remote-write
    /// queues then goes at its own pace.
    #[test]
    fn shards_that_lag_take_no_holder_away(seed: u64, lags in prop::array::uniform4(0..5usize)) {
        let mut page = Scraper::new();
        let instance = |id, pod| format!("DEV_POWER_USAGE UUID=V GPU_I_ID={id} GPU_I_PROFILE=3g.40gb pod={pod} 300\n");
        let usage = "DEV_FB_USED 9\nDEV_FB_USED namespace=t0 pod=a container=c vgpu=0 1\n";
        let text = shared(&["a", "b", "c", "d"]) + usage + &instance(1, "e") + &instance(2, "f");
        let scrapes: Vec<_> = (0..40).map(|_| page.samples(CARD, &text)).collect();
        let hasher = ahash::RandomState::with_seeds(seed, 0, 0, 0);
        for step in 0..45usize {
            for (shard, lag) in lags.into_iter().enumerate() {
                let scrape = step.checked_sub(lag).and_then(|nth| scrapes.get(nth)).into_iter().flatten();
                let request: Vec<_> = scrape.filter(|sample| hasher.hash_one(&sample.0) as usize % 4 == shard).cloned().collect();
                page.out.add(page.harness.submit(500 + step as i64, false, &request));
            }
            page.out.add(page.harness.tick(500 + step as i64));
        }
        page.out.add(page.harness.flush(600));
        let from = |selector: &str| -> Vec<_> {
            let points = page.out.select(selector).flat_map(|(_, points)| points);
            points.map(|(_, value)| value.map(|value| (value * 1e3).round() / 1e3)).collect()
        };
        for (selector, value) in [("pod=a", 0.25), ("pod=b", 0.25), ("pod=d", 0.25), ("pod=e", 0.429), ("pod=f", 0.429)] {
            prop_assert_eq!(from(&format!("gpu_allocation_ratio {selector}")), [Some(value); 40], "{}", selector);
        }
        prop_assert_eq!(from("gpu_memory_used_bytes"), [Some(9437184.0); 40]);
    }

    /// Checks that the output is the same whether a page arrives whole or is spread over several
    /// requests in any order, as Prometheus sends it.
    #[test]
    fn how_a_page_is_split_changes_nothing(
        has_usage_lines: bool,
        scrapes in prop::collection::vec((0..16u8, any::<u64>(), 1..6usize), 1..8),
    ) {
        let (mut whole, mut split) = (Scraper::new(), Scraper::new());
        for (pods, seed, requests) in scrapes {
            let pods: Vec<_> = ["a", "b", "c", "d"].into_iter().enumerate().filter(|(bit, _)| pods >> bit & 1 == 1).collect();
            let lines = |(nth, pod): &(usize, &str)| {
                let util = if has_usage_lines { 10 * nth } else { 80 };
                format!("DEV_POWER_USAGE pod={pod} vgpu={nth} 400\nDEV_GPU_UTIL pod={pod} vgpu={nth} {util}\nPROF_SM_ACTIVE pod={pod} vgpu={nth} 0.5\n")
            };
            let free = if pods.is_empty() { "DEV_POWER_USAGE 400\nPROF_SM_ACTIVE 0.5\n" } else { "" };
            let device = if has_usage_lines || pods.is_empty() { "DEV_GPU_UTIL 80\n" } else { "" };
            let text = pods.iter().map(lines).collect::<String>() + free + device;
            whole.scrape(CARD, &text);

            let mut samples = split.samples(CARD, &text);
            let hasher = ahash::RandomState::with_seeds(seed, 0, 0, 0);
            samples.sort_by_key(|sample| hasher.hash_one(&sample.0));
            for request in samples.chunks(samples.len().div_ceil(requests)) {
                split.out.add(split.harness.submit(split.time, false, request));
            }
            split.out.add(split.harness.tick(split.time + 9));
            for name in ["gpu_power_watts", "gpu_kernel_active_ratio", "gpu_sm_active_ratio"] {
                prop_assert_eq!(split.out.history(name), whole.out.history(name));
            }
            prop_assert_eq!(whole.out.live("gpu_kernel_active_ratio", ""), ["0.8"]);
            prop_assert_eq!(whole.holders().len(), pods.len());
            prop_assert_eq!(split.holders(), whole.holders());
            let usage = |out: &FakeBackend| out.live("gpu_allocation_kernel_active_ratio", "pod");
            prop_assert_eq!(usage(&whole.out).len(), if has_usage_lines { pods.len() } else { 0 });
            prop_assert_eq!(usage(&split.out), usage(&whole.out));
        }
    }
}
