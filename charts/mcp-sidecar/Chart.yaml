apiVersion: v2
name: mcp-sidecar
description: A pooling MCP proxy, as a sidecar beside your agent or as a shared gateway
type: application
version: 0.2.0
appVersion: 0.2.0
# Native sidecars came with 1.29, and the preStop sleep that needs no shell with 1.30.
kubeVersion: ">=1.30.0-0"
keywords: [mcp, proxy, sidecar, gateway, agents]
