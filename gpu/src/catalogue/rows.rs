//! The catalogue's table of GPU metrics. A row starts from a kind of quantity, or from a family
//! whose rows differ in one label.

use serde::{Deserialize, Serialize};

use super::row::Fold::{Max, Mean, Sum, Union};
use super::row::Scale::{Base, Kibi, Mebi, Mega, Milli, Nano, Percent, ThousandKibi, Whole};
use super::row::{COUNTER, GAUGE, Row, UP_DOWN};

/// The largest valid reading of an unbounded quantity. It is below 2^47, which DCGM gives for a
/// missing floating-point value.
const MAX_READING: f64 = 1e14;

const RATIO: Row = Row::quantity("ratio", 0.0..=1.0, Mean);
const BYTES: Row = Row::quantity("bytes", 0.0..=MAX_READING, Sum);
const RATE: Row = Row::quantity("bytes_per_second", 0.0..=MAX_READING, Sum);
const WATTS: Row = Row::quantity("watts", 0.0..=10_000.0, Sum);
/// A temperature. The range excludes 0, which cards with no memory sensor report.
const CELSIUS: Row = Row::quantity("celsius", 1.0..=200.0, Max);
const HERTZ: Row = Row::quantity("hertz", 0.0..=1e11, Mean);
const EVENTS: Row = Row::quantity("", 0.0..=MAX_READING, Sum);
/// The starting row for a metric that is 0 or 1. Its series are combined by adding them, which
/// counts the cards that have the value 1.
const FLAG: Row = Row::quantity("", 0.0..=1.0, Sum);

/// A numeric code from 0 to `max`, such as an XID or a performance state.
const fn code(max: f64) -> Row {
    Row::quantity("", 0.0..=max, Max)
}

const THROTTLE: Row = Row::quantity("seconds", 0.0..=MAX_READING, Sum)
    .named("gpu_throttle_seconds_total", "Time for which clocks were held down, by reason.");
const ECC: Row = EVENTS
    .named("gpu_ecc_errors_total", "Memory errors since the driver was loaded, by type.")
    .health();
const LIFETIME_ECC: Row = EVENTS
    .named("gpu_ecc_lifetime_errors_total", "Memory errors in the life of the card, by type.")
    .health();
const RETIRED: Row = EVENTS
    .named("gpu_retired_pages_total", "Memory pages taken out of use, by type of error.")
    .health();
const REMAPPED: Row = EVENTS
    .named("gpu_remapped_rows_total", "Memory rows replaced by spares, by type of error.")
    .health();
const LINK_ERRORS: Row =
    EVENTS.named("gpu_link_errors_total", "NVLink errors on all links, by type.").health();
const RECOVERIES: Row =
    EVENTS.named("gpu_link_recoveries_total", "NVLink 5 recoveries, by result.").health();

macro_rules! catalogue {
    ($($field:ident = $row:expr;)*) => {
        /// Names a row of the catalogue. Saved state has a field by its variant's name, so a
        /// variant that is renamed needs an alias.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
        #[allow(missing_docs, reason = "each row has its help text")]
        pub enum Field {
            $($field,)*
        }

        impl Field {
            /// Every field of the catalogue, one for each row.
            pub const ALL: &[Self] = &[$(Self::$field,)*];
        }

        /// Every row, in the order of [`Field`].
        pub static ROWS: &[Row] = &[$($row,)*];
    };
}

impl Field {
    /// The field's row in the catalogue.
    pub fn row(self) -> &'static Row {
        &ROWS[self as usize]
    }

    /// The field of a series with this portable name. `label` gives its labels' values.
    pub fn of_series<'a>(name: &str, label: impl Fn(&str) -> &'a str) -> Option<Self> {
        let fits =
            |row: &Row| row.name == name && row.label.is_none_or(|(key, is)| label(key) == is);
        Self::ALL.iter().copied().find(|field| fits(field.row()))
    }

    /// The field that DCGM has under this classic id.
    pub(crate) fn of_dcgm_id(id: u16) -> Option<Self> {
        Self::ALL.iter().copied().find(|field| field.row().dcgm.is_some_and(|dcgm| dcgm.id == id))
    }
}

catalogue! {
    // Metrics that say which GPUs exist, who holds them, and whether they and their sources work.
    Up = FLAG.named("gpu_up", "1 if the GPU answers, 0 if it is lost or hangs.").health()
        .otel("hw.status", "1", UP_DOWN, &[("hw.type", "gpu")]);
    SourceUp = FLAG.named("gpu_source_up", "1 if this source of GPU readings works.").health();
    ProfilingUp = FLAG.named("gpu_profiling_up", "1 if the profiling counters are read, else 0 with a reason.")
        .health();
    Info = FLAG.named("gpu_info", "Always 1. Its labels describe the GPU.");
    InstanceInfo = FLAG.named("gpu_instance_info", "Always 1. Its labels describe a MIG device.")
        .per_device();
    Allocation = Row::quantity("ratio", 0.0..=1.0, Sum)
        .named("gpu_allocation_ratio", "The share of the card that this holder has.").per_device();
    AllocationMemory = BYTES.named("gpu_allocation_memory_bytes",
            "Memory that this holder's processes have allocated on a shared device.").per_device();
    AllocationKernelActive = Row::quantity("ratio", 0.0..=1.0, Sum).named("gpu_allocation_kernel_active_ratio",
            "Share of time in which a kernel of this holder ran on a time-sliced card.").per_device();
    Unresolved = FLAG.named("gpu_allocation_unresolved", "Always 1. This holder has a device that could not be identified.");
    Verdict = FLAG.named("gpu_verdict", "Always 1, for as long as the verdict holds.").per_device().health();

    // Metrics of how busy a GPU is, which need no profiling counters.
    KernelActive = RATIO.named("gpu_kernel_active_ratio",
            "Share of time in which any kernel ran. Says little about how much of the GPU was used.")
        .dcgm_rebased(203, Percent, "DEV_GPU_UTIL", "DEV_GPU_UTIL_RATIO")
        .otel("hw.gpu.utilization", "1", GAUGE, &[("hw.gpu.task", "general")]);
    MemoryActive = RATIO.named("gpu_memory_active_ratio", "Share of time in which memory was read or written.")
        .dcgm_rebased(204, Percent, "DEV_MEM_COPY_UTIL", "DEV_MEMORY_UTIL_RATIO");
    EncoderActive = RATIO.named("gpu_encoder_active_ratio", "Share of the video encoders in use.")
        .dcgm_rebased(206, Percent, "DEV_ENC_UTIL", "DEV_ENC_UTIL_RATIO")
        .otel("hw.gpu.utilization", "1", GAUGE, &[("hw.gpu.task", "encoder")]);
    DecoderActive = RATIO.named("gpu_decoder_active_ratio", "Share of the video decoders in use.")
        .dcgm_rebased(207, Percent, "DEV_DEC_UTIL", "DEV_DEC_UTIL_RATIO")
        .otel("hw.gpu.utilization", "1", GAUGE, &[("hw.gpu.task", "decoder")]);

    // Metrics that come from the GPU's profiling counters.
    EngineActive = RATIO.named("gpu_engine_active_ratio",
            "Share of time in which the graphics or compute engine was active.").per_device()
        .dcgm(1001, Base, "PROF_GR_ENGINE_ACTIVE", "PROF_GR_ENGINE_UTIL_RATIO");
    SmActive = RATIO.named("gpu_sm_active_ratio",
            "Share of time in which an SM had work, averaged over all SMs.").per_device()
        .dcgm(1002, Base, "PROF_SM_ACTIVE", "PROF_SM_UTIL_RATIO");
    SmOccupancy = RATIO.named("gpu_sm_occupancy_ratio",
            "Resident warps, as a share of the most that the SMs can hold.").per_device()
        .dcgm(1003, Base, "PROF_SM_OCCUPANCY", "PROF_SM_OCCUPANCY_RATIO");
    TensorActive = RATIO.named("gpu_tensor_active_ratio",
            "Share of cycles in which a tensor core was active.").per_device()
        .dcgm(1004, Base, "PROF_PIPE_TENSOR_ACTIVE", "PROF_TENSOR_UTIL_RATIO");
    DramActive = RATIO.named("gpu_dram_active_ratio", "Share of the memory bandwidth in use.").per_device()
        .dcgm(1005, Base, "PROF_DRAM_ACTIVE", "PROF_DRAM_UTIL_RATIO");
    Fp64Active = RATIO.named("gpu_fp64_active_ratio",
            "Share of cycles in which the FP64 units were active.").per_device()
        .dcgm(1006, Base, "PROF_PIPE_FP64_ACTIVE", "PROF_FP64_UTIL_RATIO");
    Fp32Active = RATIO.named("gpu_fp32_active_ratio",
            "Share of cycles in which the FP32 units were active.").per_device()
        .dcgm(1007, Base, "PROF_PIPE_FP32_ACTIVE", "PROF_FP32_UTIL_RATIO");
    Fp16Active = RATIO.named("gpu_fp16_active_ratio",
            "Share of cycles in which the FP16 units were active.").per_device()
        .dcgm(1008, Base, "PROF_PIPE_FP16_ACTIVE", "PROF_FP16_UTIL_RATIO");
    PcieTransmit = RATE.named("gpu_pcie_transmit_bytes_per_second", "PCIe traffic from the GPU.")
        .dcgm(1009, Whole, "PROF_PCIE_TX_BYTES", "PROF_PCIE_TX_BYTES");
    PcieReceive = RATE.named("gpu_pcie_receive_bytes_per_second", "PCIe traffic to the GPU.")
        .dcgm(1010, Whole, "PROF_PCIE_RX_BYTES", "PROF_PCIE_RX_BYTES");
    LinkTransmit = RATE.named("gpu_link_transmit_bytes_per_second", "NVLink or XGMI traffic from the GPU.")
        .dcgm(1011, Whole, "PROF_NVLINK_TX_BYTES", "PROF_NVLINK_TX_BYTES");
    LinkReceive = RATE.named("gpu_link_receive_bytes_per_second", "NVLink or XGMI traffic to the GPU.")
        .dcgm(1012, Whole, "PROF_NVLINK_RX_BYTES", "PROF_NVLINK_RX_BYTES");

    // Metrics of NVLink and PCIe traffic that need no profiling counters.
    Link = RATE.named("gpu_link_bytes_per_second", "NVLink or XGMI traffic, both ways on all links.")
        .dcgm_rebased(449, ThousandKibi, "DEV_NVLINK_BANDWIDTH_TOTAL", "DEV_NVLINK_THROUGHPUT_BYTES_PER_SECOND");
    FirstLink = RATE.named("gpu_link_port_bytes_per_second", "NVLink traffic, both ways on one link.")
        .labelled("link", "0")
        .dcgm_rebased(440, ThousandKibi, "DEV_NVLINK_BANDWIDTH_L0", "DEV_NVLINK_THROUGHPUT_L0_BYTES_PER_SECOND");
    PcieTransmitSampled = RATE.named("gpu_pcie_sampled_transmit_bytes_per_second",
            "PCIe traffic from the GPU, in a sample of 20 ms.")
        .dcgm(200, Kibi, "DEV_PCIE_TX_THROUGHPUT", "DEV_PCIE_TX_THROUGHPUT");
    PcieReceiveSampled = RATE.named("gpu_pcie_sampled_receive_bytes_per_second",
            "PCIe traffic to the GPU, in a sample of 20 ms.")
        .dcgm(201, Kibi, "DEV_PCIE_RX_THROUGHPUT", "DEV_PCIE_RX_THROUGHPUT");

    // Metrics of how much GPU memory is in use.
    MemoryUsed = BYTES.named("gpu_memory_used_bytes", "Memory allocated.").per_device()
        .dcgm_rebased(252, Mebi, "DEV_FB_USED", "DEV_FB_USED_BYTES")
        .otel("hw.gpu.memory.usage", "By", UP_DOWN, &[]);
    MemoryFree = BYTES.named("gpu_memory_free_bytes", "Memory not allocated or reserved.").per_device()
        .dcgm_rebased(251, Mebi, "DEV_FB_FREE", "DEV_FB_FREE_BYTES");
    MemoryReserved = BYTES.named("gpu_memory_reserved_bytes",
            "Memory that the driver and firmware keep.").per_device()
        .dcgm_rebased(253, Mebi, "DEV_FB_RESERVED", "DEV_FB_RESERVED_BYTES");
    MemoryTotal = BYTES.named("gpu_memory_total_bytes", "Memory installed.").per_device()
        .dcgm_rebased(250, Mebi, "DEV_FB_TOTAL", "DEV_FB_CAPACITY_BYTES")
        .otel("hw.gpu.memory.limit", "By", UP_DOWN, &[]);
    MemoryUsedRatio = RATIO.named("gpu_memory_used_ratio",
            "Memory allocated, as a share of what is not reserved.").per_device()
        .dcgm(254, Base, "DEV_FB_USED_PERCENT", "DEV_FB_USED_RATIO")
        .otel("hw.gpu.memory.utilization", "1", GAUGE, &[]);

    // Metrics of a GPU's power, temperatures and clocks.
    Power = WATTS.named("gpu_power_watts", "Power drawn by the card.")
        .dcgm(155, Base, "DEV_POWER_USAGE", "DEV_BOARD_POWER_WATTS")
        .otel("hw.power", "W", GAUGE, &[("hw.type", "gpu")]);
    PowerInstant = WATTS.named("gpu_power_instant_watts", "Power drawn by the card, not averaged.")
        .dcgm(157, Base, "DEV_POWER_USAGE_INSTANT", "DEV_BOARD_POWER_RAW_WATTS");
    PowerLimit = WATTS.named("gpu_power_limit_watts", "The power limit in force.")
        .dcgm(164, Base, "DEV_ENFORCED_POWER_LIMIT", "DEV_BOARD_POWER_LIMIT_ENFORCED_WATTS");
    PowerLimitRequested = WATTS.named("gpu_power_limit_requested_watts", "The power limit that was set.")
        .dcgm(160, Base, "DEV_POWER_MGMT_LIMIT", "DEV_BOARD_POWER_LIMIT_REQUESTED_WATTS");
    Energy = Row::quantity("joules", 0.0..=MAX_READING, Sum)
        .named("gpu_energy_joules_total", "Energy drawn by the card since the driver was loaded.")
        .dcgm_rebased(156, Milli, "DEV_TOTAL_ENERGY_CONSUMPTION", "DEV_GPU_ENERGY_JOULES_TOTAL")
        .otel("hw.energy", "J", COUNTER, &[("hw.type", "gpu")]);
    Temperature = CELSIUS.named("gpu_temperature_celsius", "Temperature of the GPU.")
        .dcgm(150, Whole, "DEV_GPU_TEMP", "DEV_GPU_TEMP_CELSIUS")
        .otel("hw.temperature", "Cel", GAUGE, &[("hw.sensor_location", "gpu")]);
    MemoryTemperature = CELSIUS.named("gpu_memory_temperature_celsius", "Temperature of the memory.")
        .dcgm(140, Whole, "DEV_MEMORY_TEMP", "DEV_MEMORY_TEMP_CELSIUS")
        .otel("hw.temperature", "Cel", GAUGE, &[("hw.sensor_location", "memory")]);
    HotspotTemperature = CELSIUS.named("gpu_hotspot_temperature_celsius",
            "Temperature of the hottest point of the GPU.")
        .otel("hw.temperature", "Cel", GAUGE, &[("hw.sensor_location", "hotspot")]);
    FanSpeed = Row::quantity("ratio", 0.0..=2.0, Mean)
        .named("gpu_fan_speed_ratio", "Fan speed, as a share of its rated most. It can pass 1.")
        .dcgm_rebased(191, Percent, "DEV_FAN_SPEED", "DEV_FAN_SPEED_RATIO");
    SmClock = HERTZ.named("gpu_sm_clock_hertz", "Clock of the SMs.")
        .dcgm_rebased(100, Mega, "DEV_SM_CLOCK", "DEV_SM_CLOCK_HERTZ");
    MemoryClock = HERTZ.named("gpu_memory_clock_hertz", "Clock of the memory.")
        .dcgm_rebased(101, Mega, "DEV_MEM_CLOCK", "DEV_MEMORY_CLOCK_HERTZ");
    PerformanceState = code(15.0).named("gpu_performance_state", "From 0, the fastest, to 15.")
        .dcgm(190, Whole, "DEV_PSTATE", "DEV_GPU_PSTATE");

    // Metrics of why, and for how long, a GPU's clocks are held down.
    ThrottleReasons = Row::quantity("", 0.0..=1e9, Union)
        .named("gpu_throttle_reasons", "Why clocks are held down now, as a bit mask.")
        .dcgm(112, Whole, "DEV_CLOCK_THROTTLE_REASONS", "DEV_CLOCKS_EVENT_REASONS");
    ThrottlePower = THROTTLE.labelled("reason", "power")
        .dcgm_rebased(240, Nano, "DEV_POWER_VIOLATION", "DEV_GPU_POWER_THROTTLE_SECONDS_TOTAL");
    ThrottleThermal = THROTTLE.labelled("reason", "thermal")
        .dcgm_rebased(241, Nano, "DEV_THERMAL_VIOLATION", "DEV_GPU_THERMAL_THROTTLE_SECONDS_TOTAL");
    ThrottleSyncBoost = THROTTLE.labelled("reason", "sync_boost")
        .dcgm_rebased(242, Nano, "DEV_SYNC_BOOST_VIOLATION", "DEV_GPU_SYNC_BOOST_THROTTLE_SECONDS_TOTAL");
    ThrottleBoardLimit = THROTTLE.labelled("reason", "board_limit")
        .dcgm_rebased(243, Nano, "DEV_BOARD_LIMIT_VIOLATION", "DEV_GPU_LIMIT_THROTTLE_SECONDS_TOTAL");
    ThrottleLowUtilization = THROTTLE.labelled("reason", "low_utilization")
        .dcgm_rebased(244, Nano, "DEV_LOW_UTIL_VIOLATION", "DEV_GPU_LOW_UTIL_THROTTLE_SECONDS_TOTAL");
    ThrottleReliability = THROTTLE.labelled("reason", "reliability")
        .dcgm_rebased(245, Nano, "DEV_RELIABILITY_VIOLATION", "DEV_GPU_RELIABILITY_THROTTLE_SECONDS_TOTAL");

    // Metrics of a GPU's errors and health.
    XidErrors = EVENTS.named("gpu_xid_errors_total", "XID errors since gpupipe started, by code.").health();
    LastXid = code(65_535.0).named("gpu_last_xid", "The code of the last XID error.").health()
        .dcgm(230, Whole, "DEV_XID_ERRORS", "DEV_XID_ERROR");
    HealthStatus = code(2.0).named("gpu_health_status",
            "The result of a DCGM health watch: 0 pass, 1 warning, 2 failure.").health();
    EccCorrectable = ECC.labelled("type", "correctable")
        .dcgm(310, Whole, "DEV_ECC_SBE_VOL_TOTAL", "DEV_ECC_SBE_VOL_TOTAL")
        .otel("hw.errors", "{error}", COUNTER, &[("hw.type", "gpu"), ("error.type", "corrected")]);
    EccUncorrectable = ECC.labelled("type", "uncorrectable")
        .dcgm(311, Whole, "DEV_ECC_DBE_VOL_TOTAL", "DEV_ECC_DBE_VOL_TOTAL")
        .otel("hw.errors", "{error}", COUNTER, &[("hw.type", "gpu"), ("error.type", "uncorrected")]);
    LifetimeEccCorrectable = LIFETIME_ECC.labelled("type", "correctable")
        .dcgm(312, Whole, "DEV_ECC_SBE_AGG_TOTAL", "DEV_ECC_SBE_AGG_TOTAL");
    LifetimeEccUncorrectable = LIFETIME_ECC.labelled("type", "uncorrectable")
        .dcgm(313, Whole, "DEV_ECC_DBE_AGG_TOTAL", "DEV_ECC_DBE_AGG_TOTAL");
    RetiredCorrectable = RETIRED.labelled("type", "correctable")
        .dcgm(390, Whole, "DEV_RETIRED_SBE", "DEV_PAGE_RETIRED_SBE_TOTAL");
    RetiredUncorrectable = RETIRED.labelled("type", "uncorrectable")
        .dcgm(391, Whole, "DEV_RETIRED_DBE", "DEV_PAGE_RETIRED_DBE_TOTAL");
    RetirementPending = FLAG.named("gpu_page_retirement_pending",
            "1 if a page will be retired when the driver is next loaded.").health()
        .dcgm(392, Whole, "DEV_RETIRED_PENDING", "DEV_PAGE_RETIRED_PENDING");
    RemappedCorrectable = REMAPPED.labelled("type", "correctable")
        .dcgm(394, Whole, "DEV_CORRECTABLE_REMAPPED_ROWS", "DEV_ROW_REMAP_CORRECTABLE_TOTAL");
    RemappedUncorrectable = REMAPPED.labelled("type", "uncorrectable")
        .dcgm(393, Whole, "DEV_UNCORRECTABLE_REMAPPED_ROWS", "DEV_ROW_REMAP_UNCORRECTABLE_TOTAL");
    RemapFailed = FLAG.named("gpu_row_remap_failed", "1 if a row could not be remapped.").health()
        .dcgm(395, Whole, "DEV_ROW_REMAP_FAILURE", "DEV_ROW_REMAP_FAILED");
    RemapPending = FLAG.named("gpu_row_remap_pending", "1 if a row will be remapped at the next reset.").health()
        .dcgm(396, Whole, "DEV_ROW_REMAP_PENDING", "DEV_ROW_REMAP_PENDING");
    PcieReplays = EVENTS.named("gpu_pcie_replays_total", "PCIe packets sent again.")
        .dcgm(202, Whole, "DEV_PCIE_REPLAY_COUNTER", "DEV_PCIE_REPLAY_TOTAL");

    // NVLink error counters. GPUs before Hopper report four types of error, Hopper reports three,
    // and Blackwell and later report link recoveries.
    LinkFlitCrc = LINK_ERRORS.labelled("type", "flit_crc")
        .dcgm(409, Whole, "DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL", "DEV_NVLINK_CRC_FLIT_ERROR_TOTAL");
    LinkDataCrc = LINK_ERRORS.labelled("type", "data_crc")
        .dcgm(419, Whole, "DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL", "DEV_NVLINK_CRC_DATA_ERROR_TOTAL");
    LinkReplay = LINK_ERRORS.labelled("type", "replay")
        .dcgm(429, Whole, "DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL", "DEV_NVLINK_REPLAY_ERROR_TOTAL");
    LinkRecovery = LINK_ERRORS.labelled("type", "recovery")
        .dcgm(439, Whole, "DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL", "DEV_NVLINK_RECOVERY_ERROR_TOTAL");
    LinkDlCrc = LINK_ERRORS.labelled("type", "dl_crc")
        .dcgm(497, Whole, "DEV_NVLINK_ERROR_DL_CRC", "DEV_NVLINK_CRC_ERROR_TOTAL");
    LinkDlRecovery = LINK_ERRORS.labelled("type", "dl_recovery")
        .dcgm(498, Whole, "DEV_NVLINK_ERROR_DL_RECOVERY", "DEV_NVLINK_RECOVERY_TOTAL");
    LinkDlReplay = LINK_ERRORS.labelled("type", "dl_replay")
        .dcgm(499, Whole, "DEV_NVLINK_ERROR_DL_REPLAY", "DEV_NVLINK_REPLAY_TOTAL");
    LinkRecovered = RECOVERIES.labelled("result", "succeeded")
        .dcgm(1211, Whole, "DEV_NVLINK_COUNT_LINK_RECOVERY_SUCCESSFUL_EVENTS", "DEV_NVLINK_RECOVERY_SUCCESSFUL_TOTAL");
    LinkNotRecovered = RECOVERIES.labelled("result", "failed")
        .dcgm(1212, Whole, "DEV_NVLINK_COUNT_LINK_RECOVERY_FAILED_EVENTS", "DEV_NVLINK_RECOVERY_FAILED_TOTAL");
    LinkRecoveryEvents = EVENTS.named("gpu_link_recovery_attempts_total", "NVLink 5 recoveries begun.").health()
        .dcgm(1213, Whole, "DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS", "DEV_NVLINK_RECOVERY_EVENT_TOTAL");
    PeerStatus = code(6.0).named("gpu_link_peer_status",
            "0 if the GPU can reach this peer over NVLink, else NVML's code for why not.");

    VgpuLicensed = FLAG.named("gpu_vgpu_licensed", "1 if the GPU holds a vGPU licence.")
        .dcgm(526, Whole, "DEV_VGPU_LICENSE_STATUS", "DEV_VGPU_LICENSE_STATUS");

    // Metrics of each process that uses a GPU.
    ProcessMemory = BYTES.named("gpu_process_memory_bytes", "Memory that this process has allocated.")
        .per_device();
    ProcessKernelActive = Row::quantity("ratio", 0.0..=1.0, Sum).named("gpu_process_kernel_active_ratio",
            "Share of time in which a kernel of this process ran.");
    ProcessMemoryActive = Row::quantity("ratio", 0.0..=1.0, Sum).named("gpu_process_memory_active_ratio",
            "Share of time in which this process read or wrote memory.");
    ProcessEncoderActive = Row::quantity("ratio", 0.0..=1.0, Sum).named("gpu_process_encoder_active_ratio",
            "Share of the video encoders that this process uses.");
    ProcessDecoderActive = Row::quantity("ratio", 0.0..=1.0, Sum).named("gpu_process_decoder_active_ratio",
            "Share of the video decoders that this process uses.");
}
