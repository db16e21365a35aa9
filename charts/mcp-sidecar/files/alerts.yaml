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
          summary: The server {{ $labels.server }} is down, or refuses calls, for at least one proxy.
          description: >-
            It can't be connected to or listed, or its last three calls were refused (401, 403) or got no reply. The
            status page says which. After a mend, refresh it there, or wait for a call to get a reply.

      # The second half is any result in the same time. increase() would miss a series' first one.
      - alert: McpSidecarCallsFailing
        expr: |
          sum by (namespace, job, server) (
            increase(mcp_sidecar_tool_calls_total{job="mcp-sidecar", outcome=~"rpc_error|not_sent|unknown"}[10m])
          ) >= 10
          unless
          count by (namespace, job, server) (
            mcp_sidecar_tool_calls_total{job="mcp-sidecar", outcome=~"ok|tool_error"}
            unless
            mcp_sidecar_tool_calls_total{job="mcp-sidecar"} == mcp_sidecar_tool_calls_total{job="mcp-sidecar"} offset 10m
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Every recent call to {{ $labels.server }} has failed.
          description: The status page's Calls tab has each call's error. Calls that the proxy refused count too.

      - alert: McpSidecarInstallFailed
        expr: max by (namespace, job, server) (mcp_sidecar_server_install_failed{job="mcp-sidecar"}) == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The package of {{ $labels.server }} can't be installed or updated.
          description: An earlier version goes on serving, if there is one. The status page has the reason.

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
            increase(
              mcp_sidecar_evictions_total{job="mcp-sidecar", reason=~"capacity|memory|disconnected|unresponsive"}[10m]
            )
          ) > 10
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Sessions of {{ $labels.server }} keep being closed as {{ $labels.reason }}.
          description: >-
            For capacity, raise maxSessions or widen isolation. For memory, raise the container's limit or
            maxMemoryBytes. Otherwise the server is crashing or hanging.

      # Idle sessions give way from 90% of the limit, so a proxy that stays there has none left to close.
      - alert: McpSidecarMemoryShort
        expr: mcp_sidecar_memory_bytes{job="mcp-sidecar"} / (mcp_sidecar_max_memory_bytes{job="mcp-sidecar"} > 0) >= 0.9
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The proxy at {{ $labels.instance }} holds {{ $value | humanizePercentage }} of its memory limit.
          description: >-
            New processes wait, and the largest server may be ended. Raise the container's limit or
            sidecar.maxMemoryBytes, or mark servers that keep no state as stateless.

      # Some callers always come back after idleTimeout, so resets are weighed against calls.
      # The wait is longer than the range, so that one burst, as after a rollout, doesn't alert.
      - alert: McpSidecarSessionResets
        expr: |
          sum by (namespace, job, server) (increase(mcp_sidecar_session_resets_total{job="mcp-sidecar"}[10m]))
          > 10
          > 0.05 * sum by (namespace, job, server) (
            increase(mcp_sidecar_tool_call_duration_seconds_count{job="mcp-sidecar"}[10m])
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Callers of {{ $labels.server }} keep losing their sessions' state.
          description: >-
            Its evictions by reason say why. Raise idleTimeout or the limit that closes its sessions, or mark it as
            stateless if it keeps no state.

      - alert: McpSidecarReloadFailed
        expr: min by (namespace, job) (mcp_sidecar_config_last_reload_successful{job="mcp-sidecar"}) == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: A changed config was refused.
          description: The last good one is still serving, but a new pod would not start. The log has the line and the mend.

      # The chart always mounts a state folder. A proxy that runs without a writable one raises this too.
      - alert: McpSidecarStoreDown
        expr: mcp_sidecar_store_up{job="mcp-sidecar"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The proxy at {{ $labels.instance }} can't use its state store.
          description: >-
            What needs the state fails, such as sign-ins, users' secrets and idempotency keys. The status page has the
            error. Check the database, or that the state volume is writable.

      - alert: McpSidecarAuditDropped
        expr: increase(mcp_sidecar_audit_dropped_total{job="mcp-sidecar"}[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: The proxy at {{ $labels.instance }} has lost lines of its audit log.
          description: Calls go on without a record. Check that the disk of sidecar.auditLog has room and keeps up.

      - alert: McpSidecarWorkspacesFull
        expr: mcp_sidecar_workspace_used_ratio{job="mcp-sidecar"} >= 0.95
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The workspace volume of {{ $labels.instance }} is {{ $value | humanizePercentage }} full.
          description: It is short of bytes or inodes. The proxy never deletes a workspace, so remove old ones or grow it.
