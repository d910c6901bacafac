//! Counts allocations on the hot path. Once its series are known, a request's allocations do not
//! grow with its number of samples.
#![allow(unsafe_code, reason = "an allocator can be observed in no other way")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::path::Path;

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Timestamp};
use gpupipe_pipeline::component::{Config, Context, Processor};
use gpupipe_pipeline::engine::Chain;
use gpupipe_pipeline::metrics::{Registry, Role};
use gpupipe_processors::{
    aggregate, budget, gpu_accounting, gpu_diagnose, gpu_dialect, gpu_normalize, relabel,
};
use gpupipe_wire::Encoder;
use gpupipe_wire::compress::Compression;
use gpupipe_wire::otlp::{self, OtlpEncoder};
use gpupipe_wire::remote_write::{self, RemoteWriteEncoder};
use gpupipe_wire::text::{self, Format, TargetLabels};
use gpupipe_wire::translate::{Options, ResourceAttributes};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

// Counts the allocations that need more than the system allocator's default alignment.
thread_local!(static ALIGNED: Cell<usize> = const { Cell::new(0) });

/// The system allocator, with a count of each thread's allocations.
struct CountingAllocator;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        if layout.align() > 16 {
            ALIGNED.set(ALIGNED.get() + 1);
        }
        // SAFETY: the caller meets the requirements of `alloc`, and `layout` is passed on
        // unchanged.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `pointer` came from the system allocator, with this `layout`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn add<C: Config<dyn Processor>>(chain: &mut Chain, config: &str) {
    let meter = Registry::default().meter(Role::Processor, "test");
    let context = Context::new(meter, Path::new(""));
    chain.push(toml::from_str::<C>(config).unwrap().build(&context).unwrap(), &context.meter);
}

fn encode(encoder: &mut dyn Encoder, batch: &mut Batch, store: &Store) -> Vec<u8> {
    let mut bytes = Vec::new();
    encoder.encode(batch, store, &mut |chunk| bytes.extend(chunk.bytes));
    batch.clear();
    bytes
}

#[test]
fn known_cards_allocate_nothing_per_sample() {
    const CARDS: usize = 500;
    let names = [
        "DEV_GPU_UTIL",
        "PROF_SM_ACTIVE",
        "DEV_TOTAL_ENERGY_CONSUMPTION",
        "DEV_FB_USED",
        "DEV_XID_ERRORS",
    ];
    let line = |name, n| {
        format!(
            "DCGM_FI_{name}{{UUID=\"U{n}\",Hostname=\"n{}\",namespace=\"t\",pod=\"p{n}\"}} 1\n",
            n / 8
        )
    };
    // Add memory temperatures of 0, which a card without that sensor reports and which mean no
    // reading. `gpu_normalize` clears out unused state once a minute, and so before the last
    // scrape. It must keep these series then, or it would allocate for them again.
    let blanks = (0..CARDS).map(|n| line("DEV_MEMORY_TEMP", n).replace("} 1", "} 0"));
    let lines = names.into_iter().flat_map(|name| (0..CARDS).map(move |n| line(name, n)));
    let page: String = lines.chain(blanks).collect();
    let mut chain = Chain::default();
    add::<gpu_normalize::Config>(&mut chain, "");
    add::<gpu_accounting::Config>(&mut chain, "interval = '10s'");
    add::<gpu_diagnose::Config>(&mut chain, "window = '20s'");
    add::<gpu_dialect::Config>(&mut chain, "to = 'dcgm'");
    let mut batch = Batch::default();
    let mut store = Store::new(1 << 30);
    let mut scrape = |nth: i64| {
        let now = Timestamp::from_millis(1_800_000_000_000 + 10_000 * nth).unwrap();
        let before = ALLOCATIONS.get();
        let page = text::decode(page.as_bytes(), Format::Text, now, &mut batch).unwrap();
        page.intern(&TargetLabels::default(), &mut batch, &mut store);
        chain.process(&mut batch, &mut store, now);
        assert!(batch.len() > 20 * CARDS || nth == 0);
        batch.clear();
        chain.tick(&mut batch, &mut store, now);
        batch.clear();
        ALLOCATIONS.get() - before
    };
    let counts: Vec<_> = (0..8).map(&mut scrape).collect();
    assert!(counts[0] > CARDS && counts[7] < CARDS / 10, "{counts:?}");
}

/// Tests that a second scrape of the same page makes almost no allocations, while its samples pass
/// through the text, remote write and OTLP codecs, and `relabel`, `aggregate` and `budget`.
#[test]
fn known_series_allocate_nothing_per_sample() {
    const SAMPLES: usize = 20_000;
    let line = |n| format!("m{}{{gpu=\"{}\",pod=\"p-{}\"}} {n}\n", n / 500, n % 500, n % 50);
    let page: String = (0..SAMPLES).map(line).collect();
    let mut chain = Chain::default();
    add::<relabel::Config>(
        &mut chain,
        "rules = [{ source_labels = ['pod'], target_label = 'team' }]",
    );
    add::<aggregate::Config>(
        &mut chain,
        "rules = [{ match = '{gpu!=\"\"}', by = ['team'], outputs = ['sum'] }]",
    );
    add::<budget::Config>(&mut chain, "max_series = 15000");
    let options = Options {
        suffixes: true,
        scope_labels: false,
        resource_attributes: ResourceAttributes::Labels,
    };
    let mut to_remote_write = RemoteWriteEncoder::new(options);
    let mut to_otlp = OtlpEncoder::default();
    let mut batch = Batch::default();
    let mut store = Store::new(1 << 30);

    let mut scrape = |second: i64| {
        let now = Timestamp::from_millis(1_800_000_000_000 + 1000 * second).unwrap();
        let before = ALLOCATIONS.get();
        let page = text::decode(page.as_bytes(), Format::Text, now, &mut batch).unwrap();
        page.intern(&TargetLabels::default(), &mut batch, &mut store);
        let request = encode(&mut to_remote_write, &mut batch, &store);
        remote_write::decode(&request, &mut batch).unwrap().intern(&mut batch, &mut store);
        let request = encode(&mut to_otlp, &mut batch, &store);
        otlp::decode(&request, &mut batch).unwrap().intern(&mut batch, &mut store);
        chain.process(&mut batch, &mut store, now);
        assert_eq!(batch.len(), 13_500, "the rest are folded");
        to_remote_write.encode_snappy(&batch, &store, &mut |_, _| {}).unwrap();
        batch.clear();
        ALLOCATIONS.get() - before
    };

    assert!(scrape(1) > SAMPLES, "the first scrape plans every series");
    let steady = scrape(2);
    assert!(steady < SAMPLES / 50, "{steady} allocations");
}

/// Tests that gzip compressors are reused between batches. A compressor is an aligned allocation,
/// and making one for each batch fragments the heap: glibc does not reuse the hole that it leaves,
/// once a small allocation lies beside the hole.
#[test]
fn gzip_makes_no_compressor_for_each_batch() {
    let before = ALIGNED.get();
    drop(flate2::Compress::new(flate2::Compression::fast(), false));
    assert_eq!(ALIGNED.get() - before, 1, "a compressor is seen here");
    for _ in 0..100 {
        Compression::Gzip.compress(vec![7; 5000]).unwrap();
    }
    // Allow a few new compressors, since a test on another thread may have borrowed the idle one.
    assert!(ALIGNED.get() - before < 10);
}
