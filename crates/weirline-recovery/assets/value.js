// Shows a record's bytes: JSON with its failing field marked, other text, a hex dump, or a difference.

import { html, number, visible } from "./dom.js";

/** @typedef {{ text: string, path: string }} Line */

const [LONGEST_TEXT, MOST_LINES, MOST_BYTES] = [200000, 3000, 4096];
const TOKENS = /"[^"\\]*(?:\\.[^"\\]*)*"|[{}[\],:]|[^\s{}[\],:"]+/g;

/** @param {string} text */
export function isJson(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}

/**
 * JSON on one line. It goes by tokens, as parsing would round its numbers.
 * @param {string} json
 */
export const compact = (json) => json.match(TOKENS)?.join("") ?? json;

/**
 * JSON with a line for each value, each with its path. Other text keeps its own lines.
 * @param {string} text
 * @returns {Line[]}
 */
export function layOut(text) {
  if (text.length > LONGEST_TEXT || !isJson(text))
    return text.split("\n").map((text) => ({ text, path: "" }));
  const tokens = text.match(TOKENS) ?? [];
  /** @type {Line[]} */
  const lines = [];
  /** @type {(string | number)[]} */
  const path = [];
  tokens.forEach((token, at) => {
    const before = tokens[at - 1] ?? ",";
    const [opens, closes] = ["{[".includes(before), "}]".includes(token)];
    if (closes) path.pop();
    if (tokens[at + 1] === ":") path[path.length - 1] = JSON.parse(token);
    if (before === "," || opens !== closes) {
      const steps = path.slice(0, 40);
      lines.push({ text: "  ".repeat(steps.length), path: steps.join(".") });
    }
    const [line, last] = [lines.at(-1), path.at(-1)];
    if (line) line.text += token === ":" ? ": " : token;
    if (token === "," && typeof last === "number") path[path.length - 1] = last + 1;
    if ("{[".includes(token)) path.push(token === "[" ? 0 : "");
  });
  return lines;
}

/** @type {(rows: HTMLElement[], isCut: boolean) => HTMLElement} */
const listing = (rows, isCut) =>
  html(
    "pre",
    { class: "value" },
    ...rows,
    isCut && html("div", { class: "faint" }, "… weirline dlq show --value has the rest"),
  );

/** @type {(line: string) => (string | Node)[]} */
function withName(line) {
  const [, name = "", rest = line] = /^(\s*"[^"]*":)(.*)$/s.exec(line) ?? [];
  return [html("b", {}, visible(name)), visible(rest)];
}

/**
 * Messages start with their field's path, or name a line and a column in bytes.
 * @param {string} text
 * @param {string} error
 */
export function showText(text, error = "") {
  const lines = layOut(text.slice(0, LONGEST_TEXT + 1));
  const [, brokenLine, column] = (!isJson(text) && / at line (\d+) column (\d+)/.exec(error)) || [];
  let isMarked = false;
  const rows = lines.slice(0, MOST_LINES).map(({ text, path }, at) => {
    if (at + 1 === Number(brokenLine)) {
      const split = new TextEncoder().encodeInto(text, new Uint8Array(Math.max(0, Number(column) - 1))).read;
      const mark = html("mark", {}, visible(text.slice(split, split + 1)) || " ");
      return html(
        "div",
        { class: "failing" },
        visible(text.slice(0, split)),
        mark,
        visible(text.slice(split + 1)),
      );
    }
    if (isMarked || !path || !error.startsWith(`${path}: `)) return html("div", {}, ...withName(text));
    isMarked = true;
    return html(
      "div",
      { class: "failing" },
      ...withName(text),
      html("em", {}, visible(error.slice(path.length + 2))),
    );
  });
  if (!isMarked && /^\S+: .*missing/.test(error))
    rows.push(html("div", { class: "failing" }, html("em", {}, visible(error))));
  return listing(rows, lines.length > MOST_LINES || text.length > LONGEST_TEXT);
}

/** @param {Uint8Array} bytes */
export const hex = (bytes) => [...bytes].map((byte) => byte.toString(16).padStart(2, "0")).join(" ");

/** @param {string} base64 */
export const decode = (base64) => Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));

/** @param {Uint8Array} bytes */
export function showBytes(bytes) {
  const rows = [html("div", { class: "faint" }, `${number(bytes.length)} bytes that are not text`)];
  for (let at = 0; at < Math.min(bytes.length, MOST_BYTES); at += 16) {
    const some = bytes.subarray(at, at + 16);
    const text = String.fromCharCode(...some.map((byte) => (byte >= 32 && byte < 127 ? byte : 46)));
    rows.push(
      html("div", {}, html("b", {}, at.toString(16).padStart(4, "0")), `  ${hex(some).padEnd(47)}  ${text}`),
    );
  }
  return listing(rows, bytes.length > MOST_BYTES);
}

/** @type {(before: string, after: string) => HTMLElement} */
export function showDifference(before, after) {
  const linesOf = (/** @type {string} */ text) =>
    layOut(text.slice(0, LONGEST_TEXT + 1)).map((line) => line.text);
  const [all, now] = [linesOf(before), linesOf(after)];
  const [old, fresh] = [all.slice(0, MOST_LINES), now.slice(0, MOST_LINES)];
  // The longest run of common lines from each pair of places on.
  const width = fresh.length + 1;
  const common = new Uint16Array((old.length + 1) * width);
  const from = (/** @type {number} */ i, /** @type {number} */ j) => common[i * width + j] ?? 0;
  for (let i = old.length - 1; i >= 0; i--) {
    for (let j = fresh.length - 1; j >= 0; j--) {
      common[i * width + j] =
        old[i] === fresh[j] ? from(i + 1, j + 1) + 1 : Math.max(from(i + 1, j), from(i, j + 1));
    }
  }
  const rows = [];
  for (let [i, j] = [0, 0]; i < old.length || j < fresh.length;) {
    if (old[i] === fresh[j]) {
      rows.push(html("div", {}, `  ${visible(old[i++] ?? "")}`));
      j++;
    } else if (i < old.length && (j === fresh.length || from(i + 1, j) >= from(i, j + 1))) {
      rows.push(html("del", {}, `− ${visible(old[i++] ?? "")}`));
    } else rows.push(html("ins", {}, `+ ${visible(fresh[j++] ?? "")}`));
  }
  return listing(
    rows,
    Math.max(all.length, now.length) > MOST_LINES || Math.max(before.length, after.length) > LONGEST_TEXT,
  );
}
