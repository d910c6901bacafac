"""How each program is started.

Placeholders in a command line or config:
    {bin} {config} {data}   program, rendered config file, state directory (kept over restarts)
    {in_port} {aux_port}    the port to receive on; a spare one
    {sink_port}             the sink: any path, remote write 1.0 or OTLP/HTTP protobuf
    {gen}                   0, then 1 once a reload scenario rewrites the config and sends SIGHUP
    {cap}                   queue cap in bytes for `cap`, otherwise a cap too large to reach
The agg_* scenarios use `agg_cmd` and `agg_config`, which must count the samples of `fault_seq` in
4 s wall-clock windows, and send each count under another name that starts with `fault_seq`.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Profile:
    """The command line, config and limits with which one program is run."""

    cmd: str = ""
    config: str = ""
    rw_path: str = ""  # the stream uses remote write when this is set, otherwise OTLP
    otlp_path: str = ""
    agg_cmd: str = ""
    agg_config: str = ""
    cap_mib: int = 8
    bin: str = ""
    memory_mib: int = 1024


VMAGENT = (
    "{bin} -httpListenAddr=127.0.0.1:{in_port} -remoteWrite.tmpDataPath={data}"
    " -remoteWrite.url=http://127.0.0.1:{sink_port}/api/v1/write"
    " -remoteWrite.forcePromProto -remoteWrite.maxDiskUsagePerURL={cap}"
)
VMAGENT_RULE = """\
- {match: fault_seq, interval: 4s, by: [__name__], outputs: [count_samples]}
- {match: unrelated_{gen}, interval: 1m, outputs: [sum_samples]}
"""
OTELCOL = """\
receivers: {otlp: {protocols: {http: {endpoint: "127.0.0.1:{in_port}"}}}}
exporters:
  otlp_http:
    endpoint: "http://127.0.0.1:{sink_port}"
    headers: {x-gen: "{gen}"}
service:
  telemetry: {metrics: {level: none}}
  pipelines: {metrics: {receivers: [otlp], exporters: [otlp_http]}}
"""
GPUPIPE = """\
[service]
admin = "127.0.0.1:{aux_port}"
state_dir = "{data}"
[receivers.in]
%s
[processors.shape]
%s
[exporters.out]
%s
max_queue_size = {cap}
[pipelines.main]
receivers = ["in"]
processors = ["shape"]
exporters = ["out"]
"""
RW_IN = 'type = "remote_write"\nlisten = "127.0.0.1:{in_port}"'
RW_OUT = 'type = "remote_write"\nurl = "http://127.0.0.1:{sink_port}/api/v1/write"'
OTLP_IN = 'type = "otlp"\nhttp = "127.0.0.1:{in_port}"'
OTLP_OUT = 'type = "otlp"\nprotocol = "http"\nendpoint = "http://127.0.0.1:{sink_port}"'
RELABEL = 'type = "relabel"\nrules = [{ action = "labeldrop", regex = "unrelated_{gen}" }]'
AGGREGATE = """\
type = "aggregate"
window = "4s"
grace = "3s"
max_wait = "3s"
rules = [
  { match = "fault_seq", by = [], outputs = ["samples"] },
  { match = "unrelated_{gen}", by = [], outputs = ["sum"] },
]"""

PRESETS = {
    "gpupipe": Profile(
        cmd="{bin} run -c {config}",
        config=GPUPIPE % (RW_IN, RELABEL, RW_OUT),
        rw_path="/api/v1/write",
        agg_config=GPUPIPE % (RW_IN, AGGREGATE, RW_OUT),
    ),
    "gpupipe-otlp": Profile(
        cmd="{bin} run -c {config}",
        config=GPUPIPE % (OTLP_IN, RELABEL, OTLP_OUT),
        otlp_path="/v1/metrics",
    ),
    "vmagent": Profile(
        cmd=VMAGENT + " -remoteWrite.relabelConfig={config}",
        config="- {action: labeldrop, regex: unrelated_{gen}}\n",
        rw_path="/api/v1/write",
        otlp_path="/opentelemetry/v1/metrics",
        agg_cmd=VMAGENT + " -streamAggr.config={config}",
        agg_config=VMAGENT_RULE,
        cap_mib=513,  # its smallest cap is one chunk file, just over 512 MiB
    ),
    "prometheus-agent": Profile(
        cmd="{bin} --agent --config.file={config} --storage.agent.path={data}"
        " --web.listen-address=127.0.0.1:{in_port} --web.enable-remote-write-receiver",
        config='remote_write:\n- url: "http://127.0.0.1:{sink_port}/api/v1/write"\n'
        '  headers: {x-gen: "{gen}"}\n',
        rw_path="/api/v1/write",
    ),
    "otelcol": Profile(cmd="{bin} --config={config}", config=OTELCOL, otlp_path="/v1/metrics"),
}
