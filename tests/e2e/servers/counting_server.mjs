// The same as counting_server.py, on the TypeScript SDK: `counting_server.mjs NAME ADDRESS PORT`.
import { randomUUID } from "node:crypto";
import { appendFileSync } from "node:fs";
import { createServer } from "node:http";
import { setTimeout as sleep } from "node:timers/promises";

import { Server } from "@modelcontextprotocol/sdk/server/index.js";
import { StreamableHTTPServerTransport } from "@modelcontextprotocol/sdk/server/streamableHttp.js";
import { CallToolRequestSchema, ListToolsRequestSchema } from "@modelcontextprotocol/sdk/types.js";

const [name, address, port] = process.argv.slice(2);

/** @type {Map<string, StreamableHTTPServerTransport>} */
const sessions = new Map();

async function openSession() {
  const server = new Server({ name: "counting", version: "1" }, { capabilities: { tools: {} } });
  let count = 0;
  server.setRequestHandler(ListToolsRequestSchema, () => ({
    tools: [{ name: "count", inputSchema: { type: "object" } }],
  }));
  server.setRequestHandler(CallToolRequestSchema, async ({ params }, { sessionId }) => {
    appendFileSync("journal", `${params.arguments?.id} ${name} ${sessionId}\n`);
    count += 1;
    await sleep(30);
    return { content: [{ type: "text", text: String(count) }] };
  });
  /** @type {StreamableHTTPServerTransport} */
  const transport = new StreamableHTTPServerTransport({
    sessionIdGenerator: randomUUID,
    onsessioninitialized: (id) => void sessions.set(id, transport),
    onsessionclosed: (id) => void sessions.delete(id),
  });
  await server.connect(transport);
  return transport;
}

const listener = createServer(async (request, response) => {
  const id = request.headers["mcp-session-id"];
  const transport = id ? sessions.get(String(id)) : await openSession();
  if (transport) await transport.handleRequest(request, response);
  else response.writeHead(404).end();
}).listen(Number(port), address);

// Standing streams never end, so calls in flight get a moment and the rest is cut off.
process.on("SIGTERM", () => {
  listener.close();
  setTimeout(() => process.exit(), 200);
});
