// Builds elements, and words for numbers and times. Text never passes through markup.

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {Record<string, string | number | boolean | undefined | ((event: Event) => unknown)>} Attributes */

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes Functions are listeners, under names such as `onclick`.
 * @param {Child[]} children
 */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value !== false && value !== undefined)
      element.setAttribute(name, value === true ? "" : `${value}`);
  }
  return put(element, ...children);
}

/**
 * Replaces an element's children.
 * @template {Element} E
 * @param {E} element
 * @param {Child[]} children
 */
export function put(element, ...children) {
  element.replaceChildren(...children.flatMap((child) => (child ? [child] : [])));
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

/** @type {(tag: string, attributes?: Attributes, ...children: Child[]) => SVGElement} */
export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/**
 * Spells out characters that are invisible, or that would turn the text around them.
 * @param {string} text
 */
export const visible = (text) =>
  text.replace(/(?![\t\n]|\r\n)[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (character) => {
    return `‹U+${character.codePointAt(0)?.toString(16).toUpperCase().padStart(4, "0")}›`;
  });

/** @param {number} count */
export const number = (count) => count.toLocaleString("en");

/** @param {number} count */
export const letters = (count) => `${number(count)} dead letter${count === 1 ? "" : "s"}`;

/** @param {string | number} time */
export const utc = (time) => `${new Date(time).toISOString().slice(0, 19).replace("T", " ")} UTC`;

/** @type {[number, string][]} */
const UNITS = [
  [86400, "d"],
  [3600, "h"],
  [60, "min"],
];

/** @param {string} time */
export function age(time) {
  const seconds = Math.max(0, (Date.now() - Date.parse(time)) / 1000);
  const [size, unit] = UNITS.find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return html("time", { datetime: time, title: utc(time) }, `${Math.floor(seconds / size)} ${unit} ago`);
}

export const STATES = {
  PENDING_REVIEW: "Pending review",
  REPLAYING: "Replaying",
  RESOLVED: "Resolved",
  SUPERSEDED: "Superseded",
  DISCARDED: "Discarded",
};

/** @param {keyof typeof STATES} state */
export const badge = (state) => html("span", { class: `badge ${state}` }, STATES[state]);

/** @type {(kind: "good" | "warn" | "bad", ...children: Child[]) => HTMLElement} */
export const notice = (kind, ...children) =>
  html("p", { class: `notice ${kind}`, role: kind === "bad" ? "alert" : "status" }, ...children);

/** @param {unknown} error */
export const failure = (error) => notice("bad", visible(error instanceof Error ? error.message : `${error}`));

/** @type {(label: string, key: string | undefined, onclick: () => unknown, kind?: string) => HTMLButtonElement} */
export const button = (label, key, onclick, kind) =>
  html(
    "button",
    { type: "button", class: kind, "data-key": key, onclick },
    label,
    key && html("kbd", {}, key),
  );

/** @type {(label: string, control: HTMLElement) => HTMLElement} */
export const field = (label, control) => html("label", { class: "field" }, html("span", {}, label), control);

/**
 * A column whose name starts with `>` is aligned to the right.
 * @param {(string | Node)[]} columns
 * @param {HTMLElement} body
 */
export function table(columns, body) {
  const heads = columns.map((name) => {
    const isNumber = typeof name === "string" && name.startsWith(">");
    return html("th", { scope: "col", class: isNumber && "number" }, isNumber ? name.slice(1) : name);
  });
  return html(
    "div",
    { class: "scroller" },
    html("table", {}, html("thead", {}, html("tr", {}, ...heads)), body),
  );
}

/** @type {(title: string, ...children: Child[]) => HTMLDialogElement} */
export function dialog(title, ...children) {
  /** @type {HTMLDialogElement} */
  const box = html(
    "dialog",
    { "aria-label": title, onclose: () => box.remove() },
    html("h2", {}, title),
    ...children,
  );
  document.body.append(box);
  box.showModal();
  return box;
}

/** @type {(path: string, parameters: Record<string, string | undefined>) => string} */
export function link(path, parameters) {
  const given = Object.entries(parameters).flatMap(([name, value]) =>
    value === undefined ? [] : [[name, value]],
  );
  return `#${path}?${new URLSearchParams(given)}`;
}

/** @param {number} milliseconds */
export const pause = (milliseconds) => new Promise((wake) => setTimeout(wake, milliseconds));

/** Draws the current page again. */
export const refresh = () => window.dispatchEvent(new HashChangeEvent("hashchange"));
