// The TypeScript SDK's client, for clients.py: `client.mjs http|sse URL` or `client.mjs stdio COMMAND...`.
// Each line of input is `[action, params]`. Each line of output is `{"heard": ...}` or an action's `{"result": ...}`.
import { createInterface } from "node:readline";

import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { SSEClientTransport } from "@modelcontextprotocol/sdk/client/sse.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import { CreateMessageRequestSchema, ElicitRequestSchema } from "@modelcontextprotocol/sdk/types.js";

/** @import { CallToolRequest } from "@modelcontextprotocol/sdk/types.js" */

/** @param {{heard: unknown} | {result: unknown}} line */
const print = (line) => console.log(JSON.stringify(line));

/** @param {{progress: number}} report */
const onprogress = ({ progress }) => print({ heard: { progress } });

/** @param {string[]} argv */
function transport([kind, target, ...args]) {
  if (kind === "stdio") return new StdioClientTransport({ command: target, args });
  return new (kind === "sse" ? SSEClientTransport : StreamableHTTPClientTransport)(new URL(target));
}

const client = new Client({ name: "typescript", version: "1" }, { capabilities: { elicitation: {}, sampling: {} } });

/** @type {"accept" | "decline" | "cancel"} */
let formAction = "accept";

client.setRequestHandler(ElicitRequestSchema, ({ params }) => {
  print({ heard: { elicitation: params } });
  if (formAction !== "accept") return { action: formAction };
  const fields = "requestedSchema" in params ? Object.keys(params.requestedSchema.properties) : [];
  if (fields[0] === "allow") return { action: "accept", content: { allow: true, name: "Ada" } };
  return { action: "accept", content: { [fields[0]]: "Ada" } };
});

client.setRequestHandler(CreateMessageRequestSchema, ({ params }) => {
  print({ heard: { sampling: params.messages[0].content } });
  return { role: "assistant", model: "none", content: { type: "text", text: "Forty-two" } };
});

/** @param {CallToolRequest["params"]} params */
async function callAsTask(params) {
  // The SDK makes a task of the call only if the tool's listing and the server's capabilities both allow it.
  await client.listTools();
  for await (const message of client.experimental.tasks.callToolStream(params)) {
    if (message.type === "error") throw message.error;
    if (message.type === "result") return message.result;
    print({ heard: { task: message.task } });
  }
}

/** @type {Record<string, (params: any) => Promise<unknown>>} */
const actions = {
  list: () => client.listTools(),
  call: (params) => client.callTool(params, undefined, { onprogress }),
  read: (params) => client.readResource(params),
  task: callAsTask,
  answer: async (action) => (formAction = action),
};

await client.connect(transport(process.argv.slice(2)));
for await (const line of createInterface({ input: process.stdin })) {
  const [action, params] = JSON.parse(line);
  print({ result: await actions[action](params) });
}
await client.close();
