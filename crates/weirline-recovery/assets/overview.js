// The first page: how many dead letters there are, since when, and why.

import { ask } from "./api.js";
import { bulkButtons } from "./bulk.js";
import { STATES, age, failure, html, link, number, pause, put, table, visible } from "./dom.js";
import { colours, plot } from "./plot.js";

/** @import { Group, Overview, State } from "./api.js" */

/** @type {(counts: Record<State, number>, shown: State) => HTMLElement} */
function tiles(counts, shown) {
  const tile = (/** @type {State} */ state) =>
    html(
      "a",
      { class: `tile ${state}`, href: link("/", { state }), "aria-current": state === shown && "true" },
      html("span", {}, STATES[state]),
      html("strong", {}, number(counts[state])),
    );
  return html("div", { class: "tiles" }, .../** @type {State[]} */ (Object.keys(STATES)).map(tile));
}

/** @type {(group: Group, largest: number, colour: string) => HTMLElement} */
function groupRow({ state, error_class, partner_id, count, oldest, error_message }, largest, colour) {
  const filters = { class: error_class, partner: partner_id ?? "" };
  const share = html("i", { class: colour });
  share.style.width = `${Math.max(2, (100 * count) / largest)}%`;
  const open = html(
    "a",
    { class: "open", href: link("/letters", { state, ...filters }) },
    visible(error_class),
  );
  return html(
    "tr",
    {},
    html("td", { class: "wide" }, open, html("small", {}, visible(error_message ?? ""))),
    html("td", { class: partner_id === null ? "faint" : "name" }, visible(partner_id ?? "none")),
    html("td", { class: "number" }, number(count)),
    html("td", {}, html("div", { class: "share" }, share)),
    html("td", { class: "number" }, oldest && age(oldest)),
    html("td", { class: "row-actions" }, ...bulkButtons(() => ({ states: [state], ...filters }), state)),
  );
}

/** @type {(overview: Overview, state: State) => HTMLElement[]} */
function draw({ summary, timeline }, state) {
  const colourOf = colours(timeline);
  const rows = summary.groups.map((group) =>
    groupRow(group, summary.groups[0]?.count ?? 1, colourOf(group.error_class)),
  );
  if (rows.length === 0) {
    const words =
      state === "PENDING_REVIEW" ? "Nothing waits for review." : "No dead letter is in this state.";
    return [tiles(summary.states, state), html("section", { class: "card empty" }, words)];
  }
  const more =
    summary.more_groups > 0 &&
    html("p", { class: "foot" }, `and ${number(summary.more_groups)} smaller groups`);
  return [
    tiles(summary.states, state),
    html(
      "section",
      { class: "card" },
      html("h2", {}, `${STATES[state]}, by the time of failure`),
      ...plot(timeline, colourOf),
    ),
    html(
      "section",
      { class: "card" },
      html("h2", {}, "By error and partner"),
      table(["Error", "Partner", ">Count", "", ">Oldest", ""], html("tbody", {}, ...rows)),
      more,
    ),
  ];
}

/** @type {(parameters: URLSearchParams, signal: AbortSignal) => Promise<HTMLElement>} */
export async function overviewPage(parameters, signal) {
  const state = /** @type {State} */ (parameters.get("state") ?? "PENDING_REVIEW");
  const [trouble, content] = [html("div"), html("div", { class: "stack" })];
  let drawn = "";
  async function update() {
    /** @type {Overview} */
    const overview = await ask(`overview?${new URLSearchParams({ state })}`);
    // Ages change by the minute. Someone who is moving through the table keeps their place.
    const latest = JSON.stringify([overview, Math.floor(Date.now() / 60000)]);
    if (latest !== drawn && !content.querySelector("tr:focus-within") && !document.querySelector("dialog")) {
      put(content, ...draw(overview, state));
      drawn = latest;
    }
    put(trouble);
  }
  async function keepFresh() {
    for (await pause(2000); !signal.aborted; await pause(2000)) {
      if (!document.hidden) await update().catch((error) => put(trouble, failure(error)));
    }
  }
  await update();
  void keepFresh();
  return html("div", {}, trouble, content);
}
