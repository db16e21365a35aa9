// The TypeScript SDK's client on its defaults, for remote_calls.py: `remote_client.mjs URL`.
// For each line of input, it has the server echo that line, and prints the milliseconds that the call took.
import assert from "node:assert/strict";
import { createInterface } from "node:readline";

import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const client = new Client({ name: "typescript", version: "1" });
await client.connect(new StreamableHTTPClientTransport(new URL(process.argv[2])));
const [{ name }] = (await client.listTools()).tools.filter((tool) => tool.name.endsWith("echo"));
console.log("ready");

for await (const message of createInterface({ input: process.stdin })) {
  const began = performance.now();
  const result = await client.callTool({ name, arguments: { message } });
  const took = performance.now() - began;
  assert.deepEqual(result.content, [{ type: "text", text: message }]);
  console.log(String(took));
}
await client.close();
