# A plain Prometheus rule file for a scrape job named mcp-sidecar. The chart puts in its own job's name.
groups:
  - name: mcp-sidecar
    rules:
      - alert: McpSidecarUnreachable
        expr: up{job="mcp-sidecar"} == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The proxy at {{ $labels.instance }} can't be scraped.
          description: Look at its pod's events and logs. A bad config stops the start with exit status 2.

      - alert: McpSidecarServerDown
        expr: min by (namespace, job, server) (mcp_sidecar_server_up{job="mcp-sidecar"}) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The server {{ $labels.server }} is down for at least one proxy.
          description: The status page has its last error and the tail of its stderr.

      - alert: McpSidecarTimeouts
        expr: sum by (namespace, job, server, phase) (increase(mcp_sidecar_timeouts_total{job="mcp-sidecar"}[10m])) > 3
        labels:
          severity: warning
        annotations:
          summary: The server {{ $labels.server }} keeps timing out in the phase {{ $labels.phase }}.
          description: The limits are connectTimeout (connect, list), queueTimeout (queue) and callTimeout (call).

      # A series appears at 1 with its first call, which increase() can't see: the second half catches that.
      # It looks back over a range so that a missed scrape doesn't make an old series look new.
      - alert: McpSidecarUnknownOutcomes
        expr: |
          sum by (namespace, job, server, tool) (
            increase(mcp_sidecar_tool_calls_total{job="mcp-sidecar", outcome="unknown"}[10m]) > 0
            or
            (
              mcp_sidecar_tool_calls_total{job="mcp-sidecar", outcome="unknown"}
              unless
              last_over_time(mcp_sidecar_tool_calls_total{job="mcp-sidecar", outcome="unknown"}[6h] offset 10m)
            )
          )
        labels:
          severity: warning
        annotations:
          summary: A call to {{ $labels.tool }} on {{ $labels.server }} was sent and never answered.
          description: It may have had side effects, and was not sent again. The audit log says whose call it was.

      # Idle sessions, config changes and an operator's requests are evictions that nobody needs to hear of.
      - alert: McpSidecarEvictionChurn
        expr: |
          sum by (namespace, job, server, reason) (
            increase(mcp_sidecar_evictions_total{job="mcp-sidecar", reason=~"capacity|disconnected|unresponsive"}[10m])
          ) > 10
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Sessions of {{ $labels.server }} keep being closed as {{ $labels.reason }}.
          description: For capacity, raise maxSessions or widen isolation. Otherwise the server is crashing or hanging.

      - alert: McpSidecarReloadFailed
        expr: min by (namespace, job) (mcp_sidecar_config_last_reload_successful{job="mcp-sidecar"}) == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: A changed config was refused.
          description: The last good one is still serving, but a new pod would not start. The log has the line and the mend.
