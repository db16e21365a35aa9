# promtool test rules charts/mcp-sidecar/tests/alerts_test.yaml
rule_files: [../files/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a proxy is unreachable after five minutes, and another job's is not ours
    interval: 1m
    input_series:
      - {series: 'up{job="mcp-sidecar", instance="a"}', values: 1 0x10}
      - {series: 'up{job="other", instance="b"}', values: 0x11}
    alert_rule_test:
      - {eval_time: 5m, alertname: McpSidecarUnreachable}
      - eval_time: 6m
        alertname: McpSidecarUnreachable
        exp_alerts:
          - exp_labels: {severity: critical, job: mcp-sidecar, instance: a}
            exp_annotations:
              summary: The proxy at a can't be scraped.
              description: Look at its pod's events and logs. A bad config stops the start with exit status 2.

  - name: a server that stays down on one replica alerts, and a blip does not
    interval: 1m
    input_series:
      - {series: 'mcp_sidecar_server_up{job="mcp-sidecar", instance="a", server="git"}', values: 0x10}
      - {series: 'mcp_sidecar_server_up{job="mcp-sidecar", instance="b", server="git"}', values: 1x10}
      - {series: 'mcp_sidecar_server_up{job="mcp-sidecar", instance="a", server="docs"}', values: 1x7 0x2}
    alert_rule_test:
      - eval_time: 10m
        alertname: McpSidecarServerDown
        exp_alerts:
          - exp_labels: {severity: warning, job: mcp-sidecar, server: git}
            exp_annotations:
              summary: The server git is down for at least one proxy.
              description: The status page has its last error and the tail of its stderr.

  - name: repeated timeouts alert until they stop, and a single one does not
    interval: 1m
    input_series:
      - {series: 'mcp_sidecar_timeouts_total{job="mcp-sidecar", server="git", phase="call"}', values: 0+1x10 10x15}
      - {series: 'mcp_sidecar_timeouts_total{job="mcp-sidecar", server="docs", phase="call"}', values: 0x4 1x20}
    alert_rule_test:
      - eval_time: 10m
        alertname: McpSidecarTimeouts
        exp_alerts:
          - exp_labels: {severity: warning, job: mcp-sidecar, server: git, phase: call}
            exp_annotations:
              summary: The server git keeps timing out in the phase call.
              description: The limits are connectTimeout (connect, list), queueTimeout (queue) and callTimeout (call).
      - {eval_time: 25m, alertname: McpSidecarTimeouts}

  - name: the first unknown outcome alerts, a gap in scraping does not, and the second one does
    interval: 1m
    input_series:
      - series: 'mcp_sidecar_tool_calls_total{job="mcp-sidecar", server="git", tool="push", outcome="unknown"}'
        values: _x20 1x19 stale _x9 1x19 2x20
      - series: 'mcp_sidecar_tool_calls_total{job="mcp-sidecar", server="git", tool="log", outcome="ok"}'
        values: 1+1x90
    alert_rule_test:
      - {eval_time: 19m, alertname: McpSidecarUnknownOutcomes}
      - eval_time: 20m
        alertname: McpSidecarUnknownOutcomes
        exp_alerts: &unknown
          - exp_labels: {severity: warning, job: mcp-sidecar, server: git, tool: push}
            exp_annotations:
              summary: A call to push on git was sent and never answered.
              description: It may have had side effects, and was not sent again. The audit log says whose call it was.
      - {eval_time: 35m, alertname: McpSidecarUnknownOutcomes}
      - {eval_time: 55m, alertname: McpSidecarUnknownOutcomes}
      - {eval_time: 72m, alertname: McpSidecarUnknownOutcomes, exp_alerts: *unknown}
      - {eval_time: 85m, alertname: McpSidecarUnknownOutcomes}

  - name: evictions for capacity are churn, and idle ones are not
    interval: 1m
    input_series:
      - {series: 'mcp_sidecar_evictions_total{job="mcp-sidecar", server="git", reason="capacity"}', values: 0+2x20}
      - {series: 'mcp_sidecar_evictions_total{job="mcp-sidecar", server="git", reason="idle"}', values: 0+50x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: McpSidecarEvictionChurn}
      - eval_time: 20m
        alertname: McpSidecarEvictionChurn
        exp_alerts:
          - exp_labels: {severity: warning, job: mcp-sidecar, server: git, reason: capacity}
            exp_annotations:
              summary: Sessions of git keep being closed as capacity.
              description: For capacity, raise maxSessions or widen isolation. Otherwise the server is crashing or hanging.

  - name: a failed reload alerts for as long as the config stays broken
    interval: 1m
    input_series:
      - {series: 'mcp_sidecar_config_last_reload_successful{job="mcp-sidecar"}', values: 1x4 0x119 1x5}
    alert_rule_test:
      - {eval_time: 6m, alertname: McpSidecarReloadFailed}
      - eval_time: 2h
        alertname: McpSidecarReloadFailed
        exp_alerts:
          - exp_labels: {severity: warning, job: mcp-sidecar}
            exp_annotations:
              summary: A changed config was refused.
              description: The last good one is still serving, but a new pod would not start. The log has the line and the mend.
      - {eval_time: 2h6m, alertname: McpSidecarReloadFailed}
