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
              summary: The server git is down, or refuses calls, for at least one proxy.
              description: >-
                It can't be connected to or listed, or its last three calls were refused (401, 403) or got no reply. The
                status page says which. After a mend, refresh it there, or wait for a call to get a reply.

  - name: calls that all fail alert until one gets a result, whatever is cancelled meanwhile
    interval: 1m
    input_series:
      - series: 'mcp_sidecar_tool_calls_total{job="mcp-sidecar", server="git", outcome="ok"}'
        values: 0+5x10 50x19 51x5
      - series: 'mcp_sidecar_tool_calls_total{job="mcp-sidecar", server="git", outcome="rpc_error"}'
        values: 0+0.5x40
      - series: 'mcp_sidecar_tool_calls_total{job="mcp-sidecar", server="git", outcome="not_sent"}'
        values: 0+0.4x40
      - series: 'mcp_sidecar_tool_calls_total{job="mcp-sidecar", server="git", outcome="unknown"}'
        values: 0+0.3x40
      - series: 'mcp_sidecar_tool_calls_total{job="mcp-sidecar", server="git", outcome="cancelled"}'
        values: 0+1x40
    alert_rule_test:
      - {eval_time: 24m, alertname: McpSidecarCallsFailing}
      - eval_time: 25m
        alertname: McpSidecarCallsFailing
        exp_alerts: &failing
          - exp_labels: {severity: warning, job: mcp-sidecar, server: git}
            exp_annotations:
              summary: Every recent call to git has failed.
              description: The status page's Calls tab has each call's error. Calls that the proxy refused count too.
      - {eval_time: 31m, alertname: McpSidecarCallsFailing}

  - name: a server that never gave a result alerts, and a few failures, a tool's own errors or a first result do not
    interval: 1m
    input_series:
      - series: 'mcp_sidecar_tool_calls_total{job="mcp-sidecar", server="git", outcome="not_sent"}'
        values: 0+5x20
      - series: 'mcp_sidecar_tool_calls_total{job="mcp-sidecar", server="quiet", outcome="rpc_error"}'
        values: 0+0.5x20
      - series: 'mcp_sidecar_tool_calls_total{job="mcp-sidecar", server="strict", outcome="rpc_error"}'
        values: 0+5x20
      - series: 'mcp_sidecar_tool_calls_total{job="mcp-sidecar", server="strict", outcome="tool_error"}'
        values: 0+1x20
      - series: 'mcp_sidecar_tool_calls_total{job="mcp-sidecar", server="mended", outcome="rpc_error"}'
        values: 0+5x20
      - series: 'mcp_sidecar_tool_calls_total{job="mcp-sidecar", server="mended", outcome="ok"}'
        values: _x15 1x5
    alert_rule_test:
      - {eval_time: 20m, alertname: McpSidecarCallsFailing, exp_alerts: *failing}

  - name: an install that stays failed on one replica alerts, and one that a retry mends does not
    interval: 1m
    input_series:
      - {series: 'mcp_sidecar_server_install_failed{job="mcp-sidecar", instance="a", server="git"}', values: 1x20}
      - {series: 'mcp_sidecar_server_install_failed{job="mcp-sidecar", instance="b", server="git"}', values: 0x20}
      - {series: 'mcp_sidecar_server_install_failed{job="mcp-sidecar", instance="a", server="web"}', values: 1x9 0x10}
    alert_rule_test:
      - {eval_time: 9m, alertname: McpSidecarInstallFailed}
      - eval_time: 15m
        alertname: McpSidecarInstallFailed
        exp_alerts:
          - exp_labels: {severity: warning, job: mcp-sidecar, server: git}
            exp_annotations:
              summary: The package of git can't be installed or updated.
              description: An earlier version goes on serving, if there is one. The status page has the reason.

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

  - name: evictions for capacity or memory are churn, and idle ones are not
    interval: 1m
    input_series:
      - {series: 'mcp_sidecar_evictions_total{job="mcp-sidecar", server="git", reason="capacity"}', values: 0+2x20}
      - {series: 'mcp_sidecar_evictions_total{job="mcp-sidecar", server="web", reason="memory"}', values: 0+2x20}
      - {series: 'mcp_sidecar_evictions_total{job="mcp-sidecar", server="git", reason="idle"}', values: 0+50x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: McpSidecarEvictionChurn}
      - eval_time: 20m
        alertname: McpSidecarEvictionChurn
        exp_alerts:
          - exp_labels: {severity: warning, job: mcp-sidecar, server: git, reason: capacity}
            exp_annotations:
              summary: Sessions of git keep being closed as capacity.
              description: &churn >-
                For capacity, raise maxSessions or widen isolation. For memory, raise the container's limit or
                maxMemoryBytes. Otherwise the server is crashing or hanging.
          - exp_labels: {severity: warning, job: mcp-sidecar, server: web, reason: memory}
            exp_annotations:
              summary: Sessions of web keep being closed as memory.
              description: *churn

  - name: memory that stays near the limit alerts, and a peak, room to spare or no limit does not
    interval: 1m
    input_series:
      - {series: 'mcp_sidecar_memory_bytes{job="mcp-sidecar", instance="full"}', values: 950x10 800x5}
      - {series: 'mcp_sidecar_max_memory_bytes{job="mcp-sidecar", instance="full"}', values: 1000x16}
      - {series: 'mcp_sidecar_memory_bytes{job="mcp-sidecar", instance="peak"}', values: 500x7 990x2 500x5}
      - {series: 'mcp_sidecar_max_memory_bytes{job="mcp-sidecar", instance="peak"}', values: 1000x16}
      - {series: 'mcp_sidecar_memory_bytes{job="mcp-sidecar", instance="roomy"}', values: 890x16}
      - {series: 'mcp_sidecar_max_memory_bytes{job="mcp-sidecar", instance="roomy"}', values: 1000x16}
      - {series: 'mcp_sidecar_memory_bytes{job="mcp-sidecar", instance="unlimited"}', values: 950x16}
      - {series: 'mcp_sidecar_max_memory_bytes{job="mcp-sidecar", instance="unlimited"}', values: 0x16}
    alert_rule_test:
      - {eval_time: 4m, alertname: McpSidecarMemoryShort}
      - eval_time: 10m
        alertname: McpSidecarMemoryShort
        exp_alerts:
          - exp_labels: {severity: warning, job: mcp-sidecar, instance: full}
            exp_annotations:
              summary: The proxy at full holds 95% of its memory limit.
              description: >-
                New processes wait, and the largest server may be ended. Raise the container's limit or
                sidecar.maxMemoryBytes, or mark servers that keep no state as stateless.
      - {eval_time: 11m, alertname: McpSidecarMemoryShort}

  - name: steady resets alert, and a few, a small share of many calls or one burst does not
    interval: 1m
    input_series:
      - {series: 'mcp_sidecar_session_resets_total{job="mcp-sidecar", server="shell"}', values: 0+3x30 90x15}
      - {series: 'mcp_sidecar_tool_call_duration_seconds_count{job="mcp-sidecar", server="shell"}', values: 0+20x45}
      - {series: 'mcp_sidecar_session_resets_total{job="mcp-sidecar", server="quiet"}', values: 0+0.5x45}
      - {series: 'mcp_sidecar_tool_call_duration_seconds_count{job="mcp-sidecar", server="quiet"}', values: 0+1x45}
      - {series: 'mcp_sidecar_session_resets_total{job="mcp-sidecar", server="busy"}', values: 0+3x45}
      - {series: 'mcp_sidecar_tool_call_duration_seconds_count{job="mcp-sidecar", server="busy"}', values: 0+100x45}
      - {series: 'mcp_sidecar_session_resets_total{job="mcp-sidecar", server="burst"}', values: 0x21 100x23}
      - {series: 'mcp_sidecar_tool_call_duration_seconds_count{job="mcp-sidecar", server="burst"}', values: 0+20x45}
    alert_rule_test:
      - {eval_time: 15m, alertname: McpSidecarSessionResets}
      - eval_time: 30m
        alertname: McpSidecarSessionResets
        exp_alerts:
          - exp_labels: {severity: warning, job: mcp-sidecar, server: shell}
            exp_annotations:
              summary: Callers of shell keep losing their sessions' state.
              description: >-
                Its evictions by reason say why. Raise idleTimeout or the limit that closes its sessions, or mark it as
                stateless if it keeps no state.
      - {eval_time: 40m, alertname: McpSidecarSessionResets}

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

  - name: a store that stays down alerts, and a failover does not
    interval: 1m
    input_series:
      - {series: 'mcp_sidecar_store_up{job="mcp-sidecar", instance="a"}', values: 1 0x4 1x5}
      - {series: 'mcp_sidecar_store_up{job="mcp-sidecar", instance="b"}', values: 1 1 0 0 1x5}
    alert_rule_test:
      - eval_time: 3m
        alertname: McpSidecarStoreDown
        exp_alerts:
          - exp_labels: {severity: critical, job: mcp-sidecar, instance: a}
            exp_annotations:
              summary: The proxy at a can't use its state store.
              description: >-
                What needs the state fails, such as sign-ins, users' secrets and idempotency keys. The status page has
                the error. Check the database, or that the state volume is writable.
      - {eval_time: 6m, alertname: McpSidecarStoreDown}

  - name: one lost audit line alerts for ten minutes
    interval: 1m
    input_series:
      - {series: 'mcp_sidecar_audit_dropped_total{job="mcp-sidecar", instance="a"}', values: 0x4 1x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: McpSidecarAuditDropped}
      - eval_time: 5m
        alertname: McpSidecarAuditDropped
        exp_alerts:
          - exp_labels: {severity: warning, job: mcp-sidecar, instance: a}
            exp_annotations:
              summary: The proxy at a has lost lines of its audit log.
              description: Calls go on without a record. Check that the disk of sidecar.auditLog has room and keeps up.
      - {eval_time: 16m, alertname: McpSidecarAuditDropped}

  - name: a workspace volume that stays full alerts, and a peak, room to spare or no workspaces does not
    interval: 1m
    input_series:
      - {series: 'mcp_sidecar_workspace_used_ratio{job="mcp-sidecar", instance="full"}', values: 0.95x10 0.5x5}
      - {series: 'mcp_sidecar_workspace_used_ratio{job="mcp-sidecar", instance="peak"}', values: 0.5x7 1x2 0.5x5}
      - {series: 'mcp_sidecar_workspace_used_ratio{job="mcp-sidecar", instance="roomy"}', values: 0.94x16}
      - {series: 'mcp_sidecar_workspace_used_ratio{job="mcp-sidecar", instance="none"}', values: 0x16}
    alert_rule_test:
      - eval_time: 10m
        alertname: McpSidecarWorkspacesFull
        exp_alerts:
          - exp_labels: {severity: warning, job: mcp-sidecar, instance: full}
            exp_annotations:
              summary: The workspace volume of full is 95% full.
              description: It is short of bytes or inodes. The proxy never deletes a workspace, so remove old ones or grow it.
      - {eval_time: 11m, alertname: McpSidecarWorkspacesFull}
