// Puts numbers, times and callers into words.

/** @import { Scope } from "./api.js" */

/** @param {number} value */
export const number = (value) => value.toLocaleString("en");

/**
 * @param {number} value
 * @param {string} noun
 */
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

/** @param {number} bytes */
export function size(bytes) {
  if (bytes < 1000) return `${bytes} B`;
  return bytes < 1e6 ? `${(bytes / 1000).toFixed(1)} kB` : `${(bytes / 1e6).toFixed(1)} MB`;
}

/**
 * Memory is given in binary units, as a container's limit is.
 * @param {number} bytes
 */
export function memory(bytes) {
  const mebibytes = bytes / 2 ** 20;
  if (mebibytes >= 1024) return `${(mebibytes / 1024).toFixed(1)} GiB`;
  return `${mebibytes.toFixed(mebibytes < 10 ? 1 : 0)} MiB`;
}

/** @param {number} seconds */
export function duration(seconds) {
  const minutes = Math.floor(seconds / 60);
  if (minutes < 1) return `${seconds} s`;
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/** @param {number} ms */
export function shortDuration(ms) {
  if (ms < 1) return "<1 ms";
  if (ms < 1000) return `${Math.floor(ms)} ms`;
  return ms < 60_000 ? `${(ms / 1000).toFixed(1)} s` : duration(Math.floor(ms / 1000));
}

/**
 * The local time, with the date unless it is today's.
 * @param {string} timestamp
 */
export function time(timestamp) {
  const date = new Date(timestamp);
  const clock = date.toLocaleTimeString("en-GB");
  if (date.toDateString() === new Date().toDateString()) return clock;
  return `${date.toLocaleDateString("en", { month: "short", day: "numeric" })} ${clock}`;
}

/** @param {Scope} scope */
export const userOf = ({ tenant, user }) => (tenant === null ? user : `${user} (${tenant})`);

/**
 * Whether a code only tells the caller of a long call to ask again, which is no failure.
 * @param {unknown} code
 */
export const asksAgain = (code) => code === "MCP_STILL_RUNNING" || code === "MCP_EARLIER_CALL";

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));
