// The table of tools. There may be thousands, so the proxy searches them and sends one page.

import { request, withQuery } from "./api.js";
import { filledFields, formById, h } from "./dom.js";
import { itemsOf } from "./json.js";
import { openTrial } from "./trial.js";
import { PAGE_SIZE, button, clampOffset, empty, pager, table } from "./widgets.js";

/** @import { Tool } from "./api.js" */

const filters = formById("tools-filters");
let offset = 0;
/** @type {Tool[]} */
let tools = [];

/** @type {Record<string, (tool: Tool) => import("./dom.js").Child>} */
const COLUMNS = {
  Tool: (tool) => h("code", {}, tool.name),
  Server: (tool) => tool.server,
  Description: ({ definition: { description } }) => h("span.brief", {}, typeof description === "string" && description),
};

/** @returns {Promise<Node[]>} */
export async function toolsView() {
  const chosen = filledFields(filters);
  const start = offset;
  const response = await request("GET", withQuery("tools", { ...chosen, limit: PAGE_SIZE, offset: start }));
  const total = Number(response.headers.get("X-Total-Count"));
  if (start === offset && clampOffset(start, total) !== start) {
    offset = clampOffset(start, total);
    return toolsView();
  }
  tools = itemsOf(await response.text()).map((text) => ({ ...JSON.parse(text), text }));
  if (total === 0) return [empty(Object.keys(chosen).length > 0 ? "No tool matches." : "No tools are listed.")];
  /** @param {Tool} tool */
  const tryIt = (tool) => button("Try", "tryTool", tool.name);
  return [table(COLUMNS, tools, (tool) => tool.name, tryIt), pager("pageTools", start, total)];
}

/** @type {import("./actions.js").Actions} */
export const toolActions = {
  pageTools(to) {
    offset = Number(to);
  },
  tryTool(name) {
    const tool = tools.find((tool) => tool.name === name);
    if (tool) openTrial(tool);
  },
};

filters.addEventListener("input", () => (offset = 0));
