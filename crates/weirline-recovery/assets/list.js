// Dead letters that match some filters, the newest first.

import { ask } from "./api.js";
import { bulkButtons } from "./bulk.js";
import {
  STATES,
  age,
  badge,
  button,
  failure,
  field,
  html,
  link,
  number,
  put,
  table,
  utc,
  visible,
} from "./dom.js";

/** @import { Letter, Selection, State } from "./api.js" */

const PAGE = 100;
const PERIODS = { "": "Any time", 1: "Last hour", 24: "Last day", 168: "Last week", 720: "Last 30 days" };

/** @type {(parameters: URLSearchParams) => Selection} */
function selectionOf(parameters) {
  const get = (/** @type {string} */ name) => parameters.get(name) ?? undefined;
  const [state = "PENDING_REVIEW", hours] = [get("state"), Number(get("hours"))];
  return {
    states: /** @type {State[]} */ (state === "all" ? Object.keys(STATES) : [state]),
    class: get("class"),
    partner: get("partner"),
    search: get("search"),
    since: hours > 0 ? new Date(Date.now() - hours * 3600000).toISOString() : undefined,
  };
}

/** @param {URLSearchParams} parameters */
function filters(parameters) {
  const change = (/** @type {string} */ name, /** @type {string} */ value) => {
    location.hash = link("/letters", { ...Object.fromEntries(parameters), [name]: value || undefined });
  };
  /** @type {(name: string, choices: Record<string, string>) => HTMLElement} */
  function choice(name, choices) {
    const options = Object.entries(choices).map(([value, words]) => {
      return html("option", { value, selected: value === (parameters.get(name) ?? "") }, words);
    });
    /** @type {HTMLSelectElement} */
    const select = html("select", { name, onchange: () => change(name, select.value) }, ...options);
    return select;
  }
  /** @param {string} name */
  function text(name) {
    const value = parameters.get(name);
    const attributes = { name, value: value ?? "", placeholder: value === "" ? "none" : "any" };
    /** @type {HTMLInputElement} */
    const input = html("input", { ...attributes, onchange: () => change(name, input.value) });
    return input;
  }
  return html(
    "div",
    { class: "filters" },
    field("State", choice("state", { ...STATES, all: "Any state" })),
    field("Error", text("class")),
    field("Partner", text("partner")),
    field("Failed", choice("hours", PERIODS)),
    parameters.size > 0 && html("a", { href: "#/letters" }, "Clear filters"),
  );
}

/** @param {Letter} letter */
function row({ id, state, error_class, error_message, partner_id, key, failed_at, is_corrected }) {
  const tick = html("input", { type: "checkbox", value: id, "data-key": "x", "aria-label": `Select ${id}` });
  const open = html("a", { class: "open", href: `#/letters/${id}` }, visible(error_class));
  return html(
    "tr",
    {},
    html("td", { class: "tick" }, tick),
    html("td", { class: "number faint" }, `#${id}`),
    html(
      "td",
      { class: "wide" },
      open,
      is_corrected && html("span", { class: "chip" }, "edited"),
      html("small", {}, visible(error_message)),
    ),
    html("td", { class: partner_id === null ? "faint" : "name" }, visible(partner_id ?? "none")),
    html("td", { class: "name code" }, visible(key ?? "")),
    html("td", {}, badge(state)),
    html("td", { class: "number" }, age(failed_at)),
  );
}

/** @type {(parameters: URLSearchParams, signal: AbortSignal) => Promise<HTMLElement>} */
export async function listPage(parameters, signal) {
  const selection = selectionOf(parameters);
  const [body, foot, scope] = [
    html("tbody"),
    html("div", { class: "foot" }),
    html("span", { class: "faint" }),
  ];
  const ticks = () => [...body.querySelectorAll("input")];
  const ticked = () => ticks().flatMap((tick) => (tick.checked ? [Number(tick.value)] : []));
  const showScope = () =>
    put(scope, ticked().length > 0 ? `${number(ticked().length)} selected` : "All that match");
  const all = html("input", { type: "checkbox", "aria-label": "Select all that are shown" });
  all.addEventListener("change", () => ticks().forEach((tick) => (tick.checked = all.checked)));

  /**
   * A search comes back before it has read every letter, and is continued from here.
   * @param {[string, number] | null} after
   */
  async function more(after, wanted = body.rows.length + PAGE) {
    /** @type {{ letters: Letter[], next: [string, number] | null }} */
    const { letters, next } = await ask("letters", { selection, after });
    body.append(...letters.map(row));
    /** @param {number} [until] */
    const goOn = (until) => more(next, until).catch((error) => put(foot, failure(error)));
    if (!next) {
      put(
        foot,
        body.rows.length === 0 ? "No dead letters match." : `That is all ${number(body.rows.length)}.`,
      );
    } else if (body.rows.length >= wanted) {
      put(
        foot,
        button("Show more", "m", () => put(foot, "Loading…") && goOn()),
      );
    } else if (!signal.aborted) {
      put(foot, `Searching, back to ${utc(next[0])}…`);
      void goOn(wanted);
    }
  }

  await more(null);
  showScope();
  const chosen = () => (ticked().length > 0 ? { ids: ticked(), states: selection.states } : selection);
  const actions = bulkButtons(
    chosen,
    selection.states?.length === 1 ? selection.states[0] : "PENDING_REVIEW",
  );
  return html(
    "div",
    { class: "stack", onchange: showScope },
    html(
      "div",
      { class: "toolbar" },
      filters(parameters),
      actions.length > 0 && html("div", { class: "actions" }, scope, ...actions),
    ),
    html(
      "section",
      { class: "card" },
      table([all, ">Id", "Error", "Partner", "Key", "State", ">Failed"], body),
      foot,
    ),
  );
}
