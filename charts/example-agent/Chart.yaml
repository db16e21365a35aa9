apiVersion: v2
name: example-agent
description: An example of a chart that adds mcp-sidecar to its own pod
version: 0.2.0
dependencies:
  - name: mcp-sidecar
    version: 0.2.0
    repository: file://../mcp-sidecar
