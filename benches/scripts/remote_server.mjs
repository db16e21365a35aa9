// The TypeScript SDK on Node's own server, for remote_calls.py: `remote_server.mjs HOST PORT CERTIFICATE KEY`.
// Both have their default settings. It logs each request, and so each probe.
import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { createServer } from "node:https";

import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { StreamableHTTPServerTransport } from "@modelcontextprotocol/sdk/server/streamableHttp.js";
import { z } from "zod";

const [host, port, certificate, key] = process.argv.slice(2);

/** @type {Map<unknown, StreamableHTTPServerTransport>} */
const sessions = new Map();

async function newSession() {
  const server = new McpServer({ name: "typescript", version: "1" });
  server.registerTool("echo", { inputSchema: { message: z.string() } }, ({ message }) => ({
    content: [{ type: "text", text: message }],
  }));
  /** @type {StreamableHTTPServerTransport} */
  const transport = new StreamableHTTPServerTransport({
    sessionIdGenerator: randomUUID,
    onsessioninitialized: (id) => void sessions.set(id, transport),
  });
  await server.connect(transport);
  return transport;
}

createServer({ cert: readFileSync(certificate), key: readFileSync(key) }, async (request, response) => {
  console.log(request.method, request.url);
  if (request.url !== "/mcp") return response.writeHead(404).end();
  const transport = sessions.get(request.headers["mcp-session-id"]) ?? (await newSession());
  await transport.handleRequest(request, response);
}).listen(Number(port), host);
