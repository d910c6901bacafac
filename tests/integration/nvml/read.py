"""Prints the GPU readings of NVIDIA's Python bindings, as lines of `name key=value... number`."""

import ctypes
import time

import pynvml as n

MIB = 2**20
FIELDS = {
    "memory_temperature_celsius": (n.NVML_FI_DEV_MEMORY_TEMP, 1),
    "power_instant_watts": (n.NVML_FI_DEV_POWER_INSTANT, 1e3),
    "throttle_seconds_total reason=power": (n.NVML_FI_DEV_PERF_POLICY_POWER, 1e9),
    "throttle_seconds_total reason=thermal": (n.NVML_FI_DEV_PERF_POLICY_THERMAL, 1e9),
    "throttle_seconds_total reason=sync_boost": (n.NVML_FI_DEV_PERF_POLICY_SYNC_BOOST, 1e9),
    "throttle_seconds_total reason=board_limit": (n.NVML_FI_DEV_PERF_POLICY_BOARD_LIMIT, 1e9),
    "throttle_seconds_total reason=low_utilization": (
        n.NVML_FI_DEV_PERF_POLICY_LOW_UTILIZATION,
        1e9,
    ),
    "throttle_seconds_total reason=reliability": (n.NVML_FI_DEV_PERF_POLICY_RELIABILITY, 1e9),
    "ecc_errors_total type=correctable": (n.NVML_FI_DEV_ECC_SBE_VOL_TOTAL, 1),
    "ecc_errors_total type=uncorrectable": (n.NVML_FI_DEV_ECC_DBE_VOL_TOTAL, 1),
    "ecc_lifetime_errors_total type=correctable": (n.NVML_FI_DEV_ECC_SBE_AGG_TOTAL, 1),
    "ecc_lifetime_errors_total type=uncorrectable": (n.NVML_FI_DEV_ECC_DBE_AGG_TOTAL, 1),
    "retired_pages_total type=correctable": (n.NVML_FI_DEV_RETIRED_SBE, 1),
    "retired_pages_total type=uncorrectable": (n.NVML_FI_DEV_RETIRED_DBE, 1),
    "page_retirement_pending": (n.NVML_FI_DEV_RETIRED_PENDING, 1),
    "remapped_rows_total type=correctable": (n.NVML_FI_DEV_REMAPPED_COR, 1),
    "remapped_rows_total type=uncorrectable": (n.NVML_FI_DEV_REMAPPED_UNC, 1),
    "row_remap_pending": (n.NVML_FI_DEV_REMAPPED_PENDING, 1),
    "row_remap_failed": (n.NVML_FI_DEV_REMAPPED_FAILURE, 1),
    "link_errors_total type=flit_crc": (n.NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL, 1),
    "link_errors_total type=dl_crc": (n.NVML_FI_DEV_NVLINK_ERROR_DL_CRC, 1),
    "link_errors_total type=dl_replay": (n.NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY, 1),
}
RATIOS = {
    "engine_active_ratio": n.NVML_GPM_METRIC_GRAPHICS_UTIL,
    "sm_active_ratio": n.NVML_GPM_METRIC_SM_UTIL,
    "sm_occupancy_ratio": n.NVML_GPM_METRIC_SM_OCCUPANCY,
    "tensor_active_ratio": n.NVML_GPM_METRIC_ANY_TENSOR_UTIL,
    "dram_active_ratio": n.NVML_GPM_METRIC_DRAM_BW_UTIL,
    "fp64_active_ratio": n.NVML_GPM_METRIC_FP64_UTIL,
    "fp32_active_ratio": n.NVML_GPM_METRIC_FP32_UTIL,
    "fp16_active_ratio": n.NVML_GPM_METRIC_FP16_UTIL,
}
RATES = {
    "pcie_transmit_bytes_per_second": n.NVML_GPM_METRIC_PCIE_TX_PER_SEC,
    "pcie_receive_bytes_per_second": n.NVML_GPM_METRIC_PCIE_RX_PER_SEC,
    "link_transmit_bytes_per_second": n.NVML_GPM_METRIC_NVLINK_TOTAL_TX_PER_SEC,
    "link_receive_bytes_per_second": n.NVML_GPM_METRIC_NVLINK_TOTAL_RX_PER_SEC,
}
CALLS = {
    "kernel_active_ratio": lambda d: n.nvmlDeviceGetUtilizationRates(d).gpu / 100,
    "memory_active_ratio": lambda d: n.nvmlDeviceGetUtilizationRates(d).memory / 100,
    "encoder_active_ratio": lambda d: n.nvmlDeviceGetEncoderUtilization(d)[0] / 100,
    "decoder_active_ratio": lambda d: n.nvmlDeviceGetDecoderUtilization(d)[0] / 100,
    "power_watts": lambda d: n.nvmlDeviceGetPowerUsage(d) / 1e3,
    "power_limit_watts": lambda d: n.nvmlDeviceGetEnforcedPowerLimit(d) / 1e3,
    "power_limit_requested_watts": lambda d: n.nvmlDeviceGetPowerManagementLimit(d) / 1e3,
    "energy_joules_total": lambda d: n.nvmlDeviceGetTotalEnergyConsumption(d) / 1e3,
    "temperature_celsius": lambda d: n.nvmlDeviceGetTemperature(d, n.NVML_TEMPERATURE_GPU),
    "fan_speed_ratio": lambda d: n.nvmlDeviceGetFanSpeed(d) / 100,
    "sm_clock_hertz": lambda d: n.nvmlDeviceGetClockInfo(d, n.NVML_CLOCK_SM) * 1e6,
    "memory_clock_hertz": lambda d: n.nvmlDeviceGetClockInfo(d, n.NVML_CLOCK_MEM) * 1e6,
    "performance_state": n.nvmlDeviceGetPerformanceState,
    "throttle_reasons": n.nvmlDeviceGetCurrentClocksEventReasons,
    "pcie_replays_total": n.nvmlDeviceGetPcieReplayCounter,
}


def if_supported(call, *arguments):
    """Returns the result of an NVML call, or None if the device does not support it."""
    try:
        return call(*arguments)
    except (n.NVMLError_NotSupported, n.NVMLError_NotFound):
        return None


def show(series, labels, value):
    if value is not None:
        print(f"gpu_{series} {labels} {value}")


def gpm(take_sample, metrics):
    """Returns (name, value) for each GPU Performance Monitoring metric, over two samples."""
    request = n.c_nvmlGpmMetricsGet_t(
        version=n.NVML_GPM_METRICS_GET_VERSION, numMetrics=len(metrics)
    )
    request.sample1 = take_sample(n.nvmlGpmSampleAlloc())
    time.sleep(0.11)
    request.sample2 = take_sample(n.nvmlGpmSampleAlloc())
    for slot, metric in zip(request.metrics, metrics.values(), strict=False):
        slot.metricId = metric
    results = zip(metrics, n.nvmlGpmMetricsGet(request).metrics, strict=False)
    return [(name, result.value) for name, result in results if result.nvmlReturn == 0]


def show_device(device, labels, take_sample):
    memory = n.nvmlDeviceGetMemoryInfo(device, n.nvmlMemory_v2)
    for part in ["used", "free", "reserved", "total"]:
        show(f"memory_{part}_bytes", labels, getattr(memory, part))
    for process in n.nvmlDeviceGetComputeRunningProcesses(device):
        show(f"process_memory_bytes pid={process.pid}", labels, process.usedGpuMemory)
    for name, percent in if_supported(gpm, take_sample, RATIOS) or []:
        show(name, labels, percent / 100)


def show_instance(gpu, mig, labels):
    instance = n.nvmlDeviceGetGpuInstanceId(mig)
    labels += f" gpu_instance={instance} mig_profile={n.nvmlDeviceGetName(mig).split()[-1]}"
    show(f"instance_info mig_uuid={n.nvmlDeviceGetUUID(mig)}", labels, 1)
    show_device(mig, labels, lambda sample: n.nvmlGpmMigSampleGet(gpu, instance, sample))


def show_gpu(gpu, labels):
    show(f"info pci_bus_id={n.nvmlDeviceGetPciInfo(gpu).busId}", labels, 1)
    for name, call in CALLS.items():
        show(name, labels, if_supported(call, gpu))
    values = n.nvmlDeviceGetFieldValues(gpu, [field for field, _ in FIELDS.values()])
    for (name, (_, divisor)), value in zip(FIELDS.items(), values, strict=True):
        show(name, labels, value.value.ullVal / divisor if value.nvmlReturn == 0 else None)
    for name, mib in if_supported(gpm, lambda sample: n.nvmlGpmSampleGet(gpu, sample), RATES) or []:
        show(name, labels, mib * MIB)
    if (if_supported(n.nvmlDeviceGetMigMode, gpu) or [0])[0] != n.NVML_DEVICE_MIG_ENABLE:
        return show_device(gpu, labels, lambda sample: n.nvmlGpmSampleGet(gpu, sample))
    for slot in range(n.nvmlDeviceGetMaxMigDeviceCount(gpu)):
        if mig := if_supported(n.nvmlDeviceGetMigDeviceHandleByIndex, gpu, slot):
            show_instance(gpu, mig, labels)


def check_refusals():
    """Checks that the test library rejects structs with a wrong version field.

    If the library accepted them, a wrong version in gpupipe would go unnoticed.
    """
    memory, library = n.c_nvmlMemory_v2_t(version=1), ctypes.CDLL("libnvidia-ml.so.1")
    status = library.nvmlDeviceGetMemoryInfo_v2(
        n.nvmlDeviceGetHandleByIndex(0), ctypes.byref(memory)
    )
    assert status == n.NVML_ERROR_ARGUMENT_VERSION_MISMATCH
    unversioned = ctypes.create_string_buffer(2**20)
    assert library.dcgmConnect_v2(b"engine", unversioned, unversioned) == -12
    for call in ["GetGpuInstanceHierarchy", "ProfGetSupportedMetricGroups", "GetNvLinkP2PStatus"]:
        assert getattr(library, f"dcgm{call}")(None, unversioned) == -12


n.nvmlInit()
check_refusals()
for index in range(n.nvmlDeviceGetCount()):
    handle = n.nvmlDeviceGetHandleByIndex(index)
    show_gpu(handle, f"gpu={index} gpu_uuid={n.nvmlDeviceGetUUID(handle)}")
