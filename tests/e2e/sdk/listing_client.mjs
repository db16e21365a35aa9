// Reads all four lists with the TypeScript SDK: `listing_client.mjs URL`. For each, it prints the items as they were
// `sent`, the items that the SDK `read` or else its `error`, and in that case the items that it `refused` on their own.
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import * as types from "@modelcontextprotocol/sdk/types.js";
import { AjvJsonSchemaValidator } from "@modelcontextprotocol/sdk/validation/ajv";

const client = new Client({ name: "typescript", version: "1" });

/** @param {any} tool */
function checkTool(tool) {
  types.ToolSchema.parse(tool);
  if (tool.outputSchema) new AjvJsonSchemaValidator().getValidator(tool.outputSchema);
}

/** @type {[string, string, () => Promise<any>, (item: unknown) => unknown][]} */
const lists = [
  ["tools", "tools/list", () => client.listTools(), checkTool],
  ["prompts", "prompts/list", () => client.listPrompts(), types.PromptSchema.parse],
  ["resources", "resources/list", () => client.listResources(), types.ResourceSchema.parse],
  ["resourceTemplates", "resources/templates/list", () => client.listResourceTemplates(), types.ResourceTemplateSchema.parse],
];

await client.connect(new StreamableHTTPClientTransport(new URL(process.argv[2])));
/** @type {Record<string, unknown>} */
const report = {};
for (const [field, method, list, check] of lists) {
  const sent = /** @type {unknown[]} */ ((await client.request({ method }, types.ResultSchema))[field]);
  try {
    report[field] = { sent, read: (await list())[field] };
  } catch (error) {
    const refused = sent.flatMap((item) => {
      try {
        check(item);
        return [];
      } catch (reason) {
        return [{ item, reason: String(reason) }];
      }
    });
    report[field] = { sent, error: String(error), refused };
  }
}
console.log(JSON.stringify(report));
await client.close();
