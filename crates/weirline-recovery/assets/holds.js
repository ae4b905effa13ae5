// The held keys: what each waits for, and what waits behind that.

import { ask } from "./api.js";
import { age, badge, html, number, table, visible } from "./dom.js";

/**
 * @import { State } from "./api.js"
 * @typedef {{ offset: number, id: number | null, state: State | null, error_class: string | null, error_message: string | null, failed_at: string | null }} Waiter
 * @typedef {{ topic: string, partition: number, key: string, first: Waiter, waiting: number, behind: Waiter[] }} Hold
 */

/** @type {(waiter: Waiter, label: string, kind?: string) => HTMLElement} */
const linkTo = ({ id, offset }, label, kind) =>
  id === null
    ? html("span", { class: "faint" }, `offset ${offset}`)
    : html("a", { class: kind, href: `#/letters/${id}` }, label);

/** @param {Hold} hold */
function holdRow({ topic, partition, key, first, waiting, behind }) {
  const followers = behind.flatMap((waiter) => [linkTo(waiter, `#${waiter.id}`), " "]);
  return html(
    "tr",
    {},
    html(
      "td",
      { class: "name key" },
      visible(key),
      html("div", { class: "faint" }, visible(`${topic}[${partition}]`)),
    ),
    html(
      "td",
      { class: "wide" },
      linkTo(first, visible(`#${first.id} ${first.error_class}`), "open"),
      html("small", {}, visible(first.error_message ?? "")),
    ),
    html("td", {}, first.state && badge(first.state)),
    html("td", { class: "number" }, first.failed_at && age(first.failed_at)),
    html("td", { class: "number" }, number(waiting)),
    html("td", { class: "followers" }, ...followers, waiting > behind.length && "…"),
  );
}

export async function holdsPage() {
  /** @type {{ keys: number, waiting: number, holds: Hold[] }} */
  const { keys, waiting, holds } = await ask("holds");
  if (keys === 0) return html("section", { class: "card empty" }, "No key is held.");
  return html(
    "section",
    { class: "card" },
    html("h2", {}, `Held keys: ${number(keys)}, with ${number(waiting)} waiting`),
    table(
      ["Key", "Waits for", "State", ">Since", ">Waiting", "Behind it"],
      html("tbody", {}, ...holds.map(holdRow)),
    ),
    html(
      "p",
      { class: "foot" },
      keys > holds.length && `These ${holds.length} have the most waiting. `,
      "Replay or discard the letter that a key waits for, and the rest run in order.",
    ),
  );
}
