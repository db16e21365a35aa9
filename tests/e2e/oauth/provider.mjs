// The real `oidc-provider`, with its own sign-in pages: `provider.mjs SETTINGS`, where the settings are JSON.
// It appends a line to `exchanges.jsonl` for each request to its token endpoint, before it answers.
import { appendFileSync } from "node:fs";

// @ts-expect-error The package comes without types.
import Provider, { errors } from "oidc-provider";

const { port, resource, scope, firstTokenSeconds, needsOfflineAccess, configuration } = JSON.parse(process.argv[2]);

/** @type {(context: any, indicator: string) => unknown} */
function getResourceServerInfo(context, indicator) {
  if (indicator !== resource) throw new errors.InvalidTarget();
  return { scope, accessTokenTTL: context.oidc.params.grant_type === "authorization_code" ? firstTokenSeconds : 3600 };
}

configuration.features.resourceIndicators = { getResourceServerInfo };
if (!needsOfflineAccess) configuration.issueRefreshToken = () => true;
const provider = new Provider(`http://127.0.0.1:${port}`, configuration);

/** @type {(context: any, next: () => Promise<void>) => Promise<void>} */
async function record(context, next) {
  await next();
  if (context.path !== "/token") return;
  const exchange = { headers: context.headers, form: context.oidc?.body, reply: context.body };
  appendFileSync("exchanges.jsonl", `${JSON.stringify(exchange)}\n`);
}

provider.use(record);
provider.listen(port, "127.0.0.1");
