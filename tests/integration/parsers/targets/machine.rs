//! What the kernel, drivers, device plugins and schedulers write.

use gpupipe_receivers::Checks;

use super::{Parser, texts, two_texts};

pub(super) const PARSERS: &[Parser] = &[
    Parser(Checks::kernel_log, || {
        texts(&[
            "4,901,55,-;NVRM: Xid (PCI:0000:9b:00.0 GPU-I:05): 145, RLW_RX Nonfatal\nother\n",
            "kernel: message repeated 2 times: [ NVRM: Xid (0000:9B:00): 154, 0x0 to 0x1 (Reset)\r\n",
        ])
    }),
    Parser(Checks::amd_table, amd_tables),
    Parser(Checks::device_id, || {
        texts(&[
            "GPU-2c48913c-b29f-11e7-9350-020968147796",
            "GPU-2c48913c-b29f-11e7-9350-020968147796-3",
            "MIG-GPU-2c48913c/1/0::2",
            "nvidia0/gi3/vgpu1",
            "0000:9B:00.0",
            "amdgpu_xcp_7",
            "3.1",
        ])
    }),
    Parser(Checks::job_file, || texts(&["4711 user=ann account=é\r\n# note\nmy job gpu=1 a=\n"])),
    Parser(Checks::cgroups, || {
        let id = "c0ffee0123456789".repeat(4);
        texts(&[&format!("3:pids:/kubepods/pod2c48/{id}\n0::/../cri-containerd-{id}.scope\n")])
    }),
    Parser(partition, || {
        texts(&["1c.3g.40gb\nNVIDIA RTX PRO 6000", "cpx\nMI300A", "2g.12gb\nA30"])
    }),
];

fn amd_tables() -> Vec<Vec<u8>> {
    let table = |(version, size): (u8, u16)| {
        let head = size.to_le_bytes().into_iter().chain([1, version]);
        head.chain((0..=255).cycle()).take(size.into()).collect()
    };
    (1..).zip([96, 104, 120, 288, 360, 1664, 2208, 3872]).map(table).collect()
}

/// A partition is some of its card, and never more than all.
fn partition(bytes: &[u8]) -> bool {
    let (profile, model) = two_texts(bytes);
    let Some(share) = gpupipe_gpu::partition::share(&model, &profile) else { return false };
    assert!(share > 0.0 && share <= 1.0);
    true
}
