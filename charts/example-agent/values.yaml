image: example/agent:1.0

# Everything in the mcp-sidecar chart's values.yaml can be set here.
mcp-sidecar:
  mode: embedded
  config:
    mcpServers:
      demo: {command: "${self}", args: [demo-server]}
  workspaces:
    enabled: true
