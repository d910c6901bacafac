//! Checks the parsers of what the kernel, drivers, device plugins and schedulers write.

use gpupipe_receivers::Checks;

use crate::parser::{Parser, split_first_line, text_seeds};

pub(crate) const PARSERS: &[Parser] = &[
    Parser::new(Checks::kernel_log, || {
        text_seeds(&[
            "4,901,55,-;NVRM: Xid (PCI:0000:9b:00.0 GPU-I:05): 145, RLW_RX Nonfatal\nother\n",
            "kernel: message repeated 2 times: [ NVRM: Xid (0000:9B:00): 154, 0x0 to 0x1 (Reset)\r\n",
        ])
    }),
    Parser::new(Checks::amd_table, amd_tables),
    Parser::new(Checks::device_id, || {
        text_seeds(&[
            "GPU-2c48913c-b29f-11e7-9350-020968147796",
            "GPU-2c48913c-b29f-11e7-9350-020968147796-3",
            "MIG-GPU-2c48913c/1/0::2",
            "nvidia0/gi3/vgpu1",
            "0000:9B:00.0",
            "amdgpu_xcp_7",
            "3.1",
        ])
    }),
    Parser::new(Checks::job_file, || {
        text_seeds(&["4711 user=ann account=é\r\n# note\nmy job gpu=1 a=\n"])
    }),
    Parser::new(Checks::cgroups, || {
        let id = "c0ffee0123456789".repeat(4);
        text_seeds(&[&format!("3:pids:/kubepods/pod2c48/{id}\n0::/../cri-containerd-{id}.scope\n")])
    }),
    Parser::new(partition, || {
        text_seeds(&["1c.3g.40gb\nNVIDIA RTX PRO 6000", "cpx\nMI300A", "2g.12gb\nA30"])
    }),
];

/// One of amdgpu's `gpu_metrics` tables for each version, with the right header and size.
fn amd_tables() -> Vec<Vec<u8>> {
    let table = |(version, size): (u8, u16)| {
        let head = size.to_le_bytes().into_iter().chain([1, version]);
        head.chain((0..=255).cycle()).take(size.into()).collect()
    };
    (1..).zip([96, 104, 120, 288, 360, 1664, 2208, 3872]).map(table).collect()
}

/// A partition's share of its card is above 0, and at most 1.
fn partition(bytes: &[u8]) -> bool {
    let (profile, model) = split_first_line(bytes);
    let Some(share) = gpupipe_gpu::partition::share(&model, &profile) else { return false };
    assert!(share > 0.0 && share <= 1.0);
    true
}
