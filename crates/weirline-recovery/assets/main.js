// Chooses the page by the address, and handles the keyboard and the theme.

import { ask } from "./api.js";
import { button, dialog, failure, html, link, put, table, visible } from "./dom.js";
import { holdsPage } from "./holds.js";
import { letterPage } from "./letter.js";
import { listPage } from "./list.js";
import { overviewPage } from "./overview.js";

const SHORTCUTS = [
  ["o, l, h", "Go to the overview, the list, or the held keys"],
  ["/", "Search"],
  ["j, k", "Move down or up a table; Enter opens the row"],
  ["x", "Select the row"],
  ["r, d", "Replay or discard, after a preview"],
  ["e", "Edit the value; Ctrl+Enter saves it"],
  ["b", "Go back"],
  ["t", "Switch between light and dark"],
];

/** @param {string} selector */
const find = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));

let leaving = new AbortController();

function address() {
  const [path = "", query] = location.hash.slice(1).split("?");
  return { path, parameters: new URLSearchParams(query) };
}

async function showPage() {
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  const { path, parameters } = address();
  const [, section, id] = path.split("/");
  for (const tab of document.querySelectorAll("nav a"))
    tab.ariaCurrent = tab.getAttribute("href") === `#/${section ?? ""}` ? "page" : null;
  /** @type {HTMLInputElement} */ (find("#search input")).value = parameters.get("search") ?? "";
  const pageOf = section === "holds" ? holdsPage : section ? listPage : overviewPage;
  const page = id ? letterPage(Number(id), signal) : pageOf(parameters, signal);
  const content = await page.catch(failure);
  if (!signal.aborted) put(find("main"), content).focus({ preventScroll: true });
}

/** @param {number} step */
function moveInTable(step) {
  const rows = [...document.querySelectorAll("a.open")];
  const at = rows.findIndex((row) => row.closest("tr")?.contains(document.activeElement));
  const next = rows[Math.max(0, Math.min(rows.length - 1, at + step))];
  if (next instanceof HTMLElement) next.focus();
}

/** @param {KeyboardEvent} event */
function handleKey(event) {
  const focused = /** @type {HTMLElement} */ (event.target);
  if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog")) return;
  if (focused.matches("textarea, select, input:not([type=checkbox])")) {
    if (event.key === "Escape") find("main").focus({ preventScroll: true });
    return;
  }
  // A row's own control comes before the page's.
  const selector = `[data-key="${CSS.escape(event.key)}"]`;
  const control =
    focused.closest("tr")?.querySelector(selector) ?? document.querySelector(`${selector}:not(tr *)`);
  if (event.key === "j" || event.key === "k") moveInTable(event.key === "j" ? 1 : -1);
  else if (control instanceof HTMLInputElement && control.type === "search") control.select();
  else if (control instanceof HTMLElement) control.click();
  else return;
  event.preventDefault();
}

document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
find("#theme").addEventListener("click", () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (document.documentElement.dataset.theme || system) === "dark" ? "light" : "dark";
  localStorage.setItem("theme", (document.documentElement.dataset.theme = theme));
});

find("#help").addEventListener("click", () => {
  const rows = SHORTCUTS.map((cells) => html("tr", {}, ...cells.map((cell) => html("td", {}, cell))));
  const close = html(
    "div",
    { class: "actions" },
    button("Close", undefined, () => box.close()),
  );
  const box = dialog("Keyboard shortcuts", table(["Key", "Does"], html("tbody", {}, ...rows)), close);
});

find("#search").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = /** @type {HTMLInputElement} */ (find("#search input")).value.trim();
  const filters = Object.fromEntries(address().parameters);
  location.hash = /^#\d+$/.test(text)
    ? `/letters/${text.slice(1)}`
    : link("/letters", { ...filters, search: text || undefined });
});

window.addEventListener("hashchange", showPage);
document.addEventListener("keydown", handleKey);
void showPage();

/** @type {Promise<{ name: string, holds_keys: boolean }>} */
const group = ask("group");
void group.then(({ name, holds_keys }) => {
  find("nav a:last-child").hidden = !holds_keys;
  find("#group").textContent = visible(name);
  document.title = `${visible(name)} · Weirline`;
});
