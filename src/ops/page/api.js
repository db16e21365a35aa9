// The admin API's client, and the token that it sends.

/**
 * The API's shapes, as far as this page reads them. docs/openapi.json has them in full.
 * @typedef {Record<string, any>} Entry
 * @typedef {{
 *   version: string, configError: string | null, storeError: string | null, captureCalls: boolean,
 *   sessions: number, maxSessions: number, memoryBytes: number | null, maxMemoryBytes: number | null,
 *   workspaceUsedRatio: number | null, workspaceFreeBytes: number | null, configWarnings: string[],
 * }} Status
 * @typedef {{
 *   name: string, displayName: string, enabled: boolean, source: "file" | "api" | "window", state: string,
 *   era: string | null, type: string | null, command: string | null, args: string[], urls: string[],
 *   headerNames: string[], envNames: string[], oauth: boolean, required: boolean, paused: boolean,
 *   toolCount: number, toolBytes: number, sessions: number, maxSessions: number | null, callsInFlight: number,
 *   queued: number, startMs: number | null, lastError: string | null, retryAfterMs: number | null,
 *   stderr: string[], warnings: string[], leftOut: {name: string, reason: string}[],
 *   awaitingApproval: string[], perCaller: boolean, stateless: boolean, memoryBytes: number, settings?: Entry,
 *   version: string | null, install: {package: string, nextVersion: string | null, progress: string | null} | null,
 *   checked: boolean, pendingChanges: number,
 * }} Server
 * @typedef {{name: string, server: string, definition: Entry, text: string}} Tool `text` is the JSON of all of it.
 * @typedef {{tenant: string | null, profile: string, user: string, thread: string}} Scope
 * @typedef {Scope & {
 *   id: string, server: string, state: string, era: string | null, pid: number | null, calls: number,
 *   ageSeconds: number, idleSeconds: number, stateless: boolean, shared: boolean, memoryBytes: number | null,
 * }} Session
 * @typedef {Scope & {
 *   id: string, startedAt: string, server: string | null, tool: string, session: string | null,
 *   outcome: string | null, code: string | number | null, error: string | null, newSession: boolean,
 *   replay: boolean, traceId: string | null, durationMs: number, hookMs: number, queueMs: number,
 *   connectMs: number, serverMs: number, arguments?: string | null, result?: string | null,
 *   confirmMs?: number, confirmedBy?: "client" | "operator", confirmerName?: string, sent: boolean, answered: boolean,
 *   rpcCode: string | null, tried: boolean, joined: string | null, listMs: number, startQueueMs: number,
 * }} Call
 * @typedef {Scope & {
 *   id: string, server: string, tool: string, arguments: string, argumentsCut: boolean, argumentsBytes: number,
 *   startedAt: string, expiresAt: string,
 * }} Confirmation
 * @typedef {Confirmation & {msLeft: number}} WaitingCall The page works out `msLeft` when it fetches the call.
 * @typedef {{
 *   ok: boolean, checked: boolean, toolCount: number, error: string | null, stderr: string[], warnings: string[],
 * }} Listing
 */

export const READ_TIMEOUT_MS = 10_000;
const TOKEN_KEY = "mcp-sidecar-admin-token";

export const hasToken = () => Boolean(sessionStorage.getItem(TOKEN_KEY));
export const forgetToken = () => sessionStorage.removeItem(TOKEN_KEY);

/** @param {string} token It is kept until the tab closes. */
export const keepToken = (token) => sessionStorage.setItem(TOKEN_KEY, token);

class ApiError extends Error {
  /**
   * @param {number} status 0 if the proxy's answer did not arrive.
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** @param {unknown} error */
export const statusOf = (error) => (error instanceof ApiError ? error.status : null);

const noAnswer = () => Promise.reject(new ApiError(0, "The proxy does not answer."));

/**
 * Sends a request, and throws unless it succeeds.
 * @param {string} method
 * @param {string} path
 * @param {Entry | string} [body] A string is JSON text already.
 * @param {AbortSignal} [signal] It replaces a read's time limit.
 */
export async function request(method, path, body, signal) {
  const response = await fetch(`api/v1/${path}`, {
    method,
    headers: { Authorization: `Bearer ${sessionStorage.getItem(TOKEN_KEY) ?? ""}`, "Content-Type": "application/json" },
    body: typeof body === "object" ? JSON.stringify(body) : body,
    signal: signal ?? (method === "GET" ? AbortSignal.timeout(READ_TIMEOUT_MS) : null),
  }).catch(noAnswer);
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  if (typeof refusal?.error === "string") throw new ApiError(response.status, refusal.error);
  // This is not the API's kind of error, so a gateway may have given up while the proxy went on.
  if (response.status >= 500) throw new ApiError(0, `The proxy does not answer (status ${response.status}).`);
  throw new ApiError(response.status, `The proxy answered with status ${response.status}.`);
}

/**
 * Sends a request, and returns the text of its answer. What is shown of a server's JSON must be cut from this.
 * @param {Parameters<typeof request>} parts
 */
export const apiText = async (...parts) => (await request(...parts)).text().catch(noAnswer);

/**
 * Sends a request, and returns the JSON of its answer.
 * @param {Parameters<typeof request>} parts
 * @returns {Promise<any>}
 */
export const api = async (...parts) => JSON.parse((await apiText(...parts)) || "null");

/**
 * The API refuses an empty parameter, so those are left out.
 * @param {string} path
 * @param {Record<string, string | number>} parameters
 */
export function withQuery(path, parameters) {
  const given = Object.entries(parameters).filter(([, value]) => value !== "");
  return `${path}?${given.map(([name, value]) => `${name}=${encodeURIComponent(value)}`).join("&")}`;
}

/** @param {string} name */
export const serverPath = (name) => `servers/${encodeURIComponent(name)}`;
