"""Checks a run's result against what gpupipe guarantees under each fault."""

from collections.abc import Iterator

from run import Result
from stream import SERIES

MAX_BODY_MIB = 100
DAMAGED_BYTES = {"queue_flip": 1, "queue_truncate": 100, "queue_zero": 4096}


def broken_guarantees(preset: str, name: str, result: Result) -> list[str]:
    return [guarantee for guarantee, is_kept in guarantees(preset, name, result) if not is_kept]


def guarantees(preset: str, name: str, result: Result) -> Iterator[tuple[str, bool]]:
    """Yields the description of each guarantee that applies to a scenario, and whether it held."""
    yield "it starts", "failed_to_start" not in result
    if name == "bodies":
        for case, outcome in result.items():
            is_small = outcome["rss_mib"][1] <= MAX_BODY_MIB
            yield f"{case} costs little", is_small and outcome["serves_after"]
        return
    yield "it takes samples", result["acked"] > 0
    yield "the ledger adds up", result.get("unplaced") == 0
    lost, drops = result["lost"], result.get("drops", {})
    if name.startswith("agg_"):
        yield "no window has two values", result["same_timestamp_twice"] == 0
        yield "each sample counts once", lost == 0
        return
    for fault in ("altered", "out_of_order", "bad_bodies"):
        yield f"no {fault}", result[fault] == 0
    yield "what is lost is counted", lost == sum(drops.values())
    # Samples may be lost when the status forbids a retry: 400 in both protocols, and 500 in OTLP.
    is_final = name == "http400" or name == "http500" and preset == "gpupipe-otlp"
    if name in DAMAGED_BYTES:
        record_bytes = result["file_bytes"] / (result["acked_before"] / SERIES)
        touched = 2 + DAMAGED_BYTES[name] // record_bytes if name != "queue_flip" else 1
        yield "damage costs only its records", lost <= touched * SERIES
    elif not is_final:
        yield "nothing is lost", lost == 0
    if name == "cap":
        yield "the cap holds", result["disk_mib"] <= result["cap_mib"]
