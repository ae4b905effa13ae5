// One dead letter: why it failed, what it holds, and what has been done about it.

import { ask } from "./api.js";
import { bulkButtons } from "./bulk.js";
import { age, badge, button, failure, html, link, notice, pause, put, refresh, utc, visible } from "./dom.js";
import { editor, showVerdict } from "./editor.js";
import { decode, hex, showBytes, showDifference, showText } from "./value.js";

/** @import { Letter, Step } from "./api.js" */
/** @import { Child } from "./dom.js" */
/** @typedef {{ letter: Letter, history: Step[], schema_id: number | null }} Answer */

const MOST_HEADERS = 200;
const LONGEST_INLINE = 2000;

/** @type {(text: string | null | undefined, base64: string | undefined) => HTMLElement} */
function inline(text, base64) {
  const shown = base64 ? `bytes ${hex(decode(base64).subarray(0, LONGEST_INLINE))}` : text;
  if (!shown) return html("span", { class: "faint" }, shown === "" ? "empty" : "null");
  return html("code", {}, visible(shown.slice(0, LONGEST_INLINE)), shown.length > LONGEST_INLINE && "…");
}

/** @type {(text: string | null | undefined, base64: string | undefined, error: string) => HTMLElement} */
function block(text, base64, error) {
  if (base64) return showBytes(decode(base64));
  if (text?.includes("\0")) return showBytes(new TextEncoder().encode(text));
  return text
    ? showText(text, error)
    : html("p", { class: "faint" }, text === "" ? "It is empty." : "It is a tombstone.");
}

/** @type {(title: string, ...children: Child[]) => HTMLElement} */
const card = (title, ...children) => html("section", { class: "card" }, html("h2", {}, title), ...children);

/** @type {(pairs: [string | Node, Child][]) => HTMLElement} */
const definitions = (pairs) =>
  html(
    "dl",
    {},
    ...pairs.flatMap(([name, value]) => (value ? [html("dt", {}, name), html("dd", {}, value)] : [])),
  );

/** @param {Answer} answer */
function values({ letter, schema_id }) {
  const {
    payload,
    payload_base64,
    correction,
    correction_base64,
    error_message,
    is_corrected,
    replay_count,
  } = letter;
  const reference = html(
    "p",
    { class: "faint" },
    "The dead letter is a reference. A replay fetches the record from its topic.",
  );
  const original = letter.is_reference
    ? reference
    : block(payload, payload_base64, is_corrected && replay_count > 0 ? "" : error_message);
  const title = `${is_corrected ? "Original value" : "Value"}${schema_id === null ? "" : `, behind the frame of schema ${schema_id}`}`;
  const changed =
    payload && correction ? showDifference(payload, correction) : block(correction, correction_base64, "");
  return [is_corrected && card("Correction, which a replay sends", changed), card(title, original)];
}

/** @param {Letter} letter */
function facts(letter) {
  const { partner_id: partner, headers = [] } = letter;
  const record = definitions([
    ["Topic", visible(letter.original_topic)],
    ["Position", `partition ${letter.original_partition}, offset ${letter.original_offset}`],
    ["Key", !letter.is_reference && inline(letter.key, letter.key_base64)],
    ["Partner", partner && html("a", { href: link("/letters", { partner }) }, visible(partner))],
    ["Failed", utc(letter.failed_at)],
    ["Attempts", letter.attempts > 0 && `${letter.attempts}`],
    ["Trace", letter.trace_id && html("code", {}, visible(letter.trace_id))],
    ["Handler", letter.handler_version && visible(letter.handler_version)],
  ]);
  const shown = headers.slice(0, MOST_HEADERS);
  const pairs = definitions(
    shown.map((it) => [inline(it.name, it.name_base64), inline(it.value, it.value_base64)]),
  );
  return [
    card("Record", record),
    shown.length > 0 &&
      card(shown.length < headers.length ? `First ${MOST_HEADERS} headers` : "Headers", pairs),
  ];
}

/** @param {Step} step */
function historyItem({ at, action, who, why, class: name, forced }) {
  const what = html("strong", {}, action, forced && " by force");
  const words = [name, why].filter(Boolean).join(": ");
  return html(
    "li",
    { class: action },
    what,
    who && ` by ${visible(who)}`,
    " ",
    age(at),
    words && html("small", {}, visible(words)),
  );
}

/** @type {(id: number, signal: AbortSignal) => Promise<HTMLElement>} */
export async function letterPage(id, signal) {
  /** @type {() => Promise<Answer>} */
  const load = () => ask(`letters/${id}`);
  const answer = await load();
  const { letter, history: steps } = answer;
  const isOpen = letter.state === "PENDING_REVIEW" || letter.state === "DISCARDED";

  const verdict = html("div");
  if (isOpen && (!letter.is_reference || letter.is_corrected)) {
    void ask(`letters/${id}/check`, {})
      .then(showVerdict, failure)
      .then((said) => put(verdict, said));
  }
  async function watchReplay() {
    do await pause(1000);
    while (!signal.aborted && (await load().catch(() => answer)).letter.state === "REPLAYING");
    if (!signal.aborted) refresh();
  }
  if (letter.state === "REPLAYING") void watchReplay();

  const columns = html(
    "div",
    { class: "columns" },
    html("div", { class: "stack" }, ...values(answer), verdict),
    html(
      "div",
      { class: "stack" },
      ...facts(letter),
      card("History", html("ol", { class: "history" }, ...steps.map(historyItem))),
    ),
  );
  const edit = () => {
    actions.remove();
    columns.replaceWith(editor(letter));
  };
  const actions = html(
    "div",
    { class: "actions" },
    isOpen && button("Edit", "e", edit),
    ...bulkButtons(() => ({ ids: [id], states: [letter.state] }), letter.state),
  );
  const title = html(
    "div",
    { class: "title" },
    button("Back", "b", () => history.back(), "quiet"),
    html("h1", {}, `Dead letter #${id}`),
    badge(letter.state),
  );
  return html(
    "div",
    { class: "stack" },
    html("div", { class: "toolbar" }, title, actions),
    html(
      "section",
      { class: `card error ${letter.state}` },
      html("strong", {}, visible(letter.error_class)),
      visible(letter.error_message),
    ),
    letter.outcome_unknown && notice("warn", "A call was cut off, so the record may have reached the sink."),
    columns,
  );
}
