// Replays or discards letters: first a preview, then live progress.

import { ask, signature } from "./api.js";
import {
  button,
  dialog,
  failure,
  field,
  html,
  letters,
  notice,
  number,
  pause,
  put,
  refresh,
  visible,
} from "./dom.js";

/** @import { Selection, State } from "./api.js" */
/**
 * @typedef {"replay" | "discard"} Action
 * @typedef {{ class: string, message: string, count: number, examples: string[] }} Cause
 * @typedef {{ done: number, left_alone: Cause[], refused: Cause[] }} Progress
 * @typedef {object} Report
 * @property {"previewing" | "ready" | "running" | "waiting" | "done"} phase
 * @property {number | null} total
 * @property {Progress & { rules: { passed: number, skipped: number, rejected: number, causes: Cause[] } }} preview
 * @property {Progress} progress
 * @property {{ resolved: number, superseded: number, pending: number, replaying: number }} outcomes
 * @property {string | null} error
 */

/** @param {Cause[]} causes */
const sum = (causes) => causes.reduce((total, cause) => total + cause.count, 0);

/** @param {Progress} progress */
const position = ({ done, left_alone, refused }) => done + sum(left_alone) + sum(refused);

/** @type {(words: string, value: number, max: number | null) => HTMLElement} */
const bar = (words, value, max) =>
  html("div", { class: "progress" }, words, html("progress", max ? { value, max, "aria-label": words } : {}));

/** @type {(counts: [string, number, string][]) => HTMLElement} */
const figures = (counts) =>
  html(
    "div",
    { class: "figures" },
    ...counts.map(([name, count, kind]) =>
      html("div", { class: count > 0 && kind }, html("strong", {}, number(count)), name),
    ),
  );

/** @type {(heading: string, causes: Cause[]) => HTMLElement | false} */
function causeList(heading, causes) {
  const item = (/** @type {Cause} */ { count, message, examples }) =>
    html(
      "li",
      {},
      html("strong", {}, number(count)),
      ` ${visible(message)} `,
      html("span", { class: "faint" }, `(such as #${examples[0]})`),
    );
  return (
    causes.length > 0 &&
    html(
      "div",
      { class: "causes" },
      html("h3", {}, heading),
      html("ul", {}, ...causes.slice(0, 20).map(item)),
    )
  );
}

/** @param {Progress} progress */
const passedOver = ({ left_alone, refused }) => [
  causeList("Left alone", left_alone),
  causeList("Refused", refused),
];

/** @type {(action: Action, report: Report) => (HTMLElement | false)[]} */
function showPreview(action, { phase, total, preview }) {
  if (phase === "previewing")
    return [bar(total === null ? "Finding them…" : `Checking ${letters(total)}…`, position(preview), total)];
  if (action === "discard") {
    return [
      html(
        "p",
        {},
        `${letters(total ?? 0)} will be given up. They stay in the store, and can still be replayed.`,
      ),
    ];
  }
  const { passed, skipped, rejected, causes } = preview.rules;
  return [
    html("p", {}, `${letters(preview.done)} will go back to the group. Under today's rules:`),
    figures([
      ["would pass", passed, "good"],
      ["would be skipped", skipped, "warn"],
      ["would fail again", rejected, "bad"],
    ]),
    causeList("Why they would fail", causes),
    ...passedOver(preview),
  ];
}

/** @type {(action: Action, report: Report) => (HTMLElement | false)[]} */
function showProgress(action, { phase, total, progress, outcomes }) {
  const { resolved, superseded, pending, replaying } = outcomes;
  const done = `${action === "replay" ? "Sent" : "Discarded"} ${letters(progress.done)}`;
  const hasOutcomes = resolved + superseded + pending + replaying > 0;
  return [
    phase === "running" && bar(`${done}…`, position(progress), total),
    phase === "waiting" && bar(`${done}. Waiting for the engine…`, resolved + superseded + pending, total),
    phase === "done" && notice("good", `${done}.`),
    hasOutcomes &&
      figures([
        ["resolved", resolved, "good"],
        ["superseded", superseded, "warn"],
        ["pending review", pending, "bad"],
      ]),
    ...passedOver(progress),
  ];
}

/** @type {(action: Action, selection: Selection) => Promise<void>} */
async function carryOut(action, selection) {
  const verb = action === "replay" ? "Replay" : "Discard";
  const [status, trouble, signed] = [html("div", { "aria-live": "polite" }), html("div"), signature()];
  const rate = html("input", {
    name: "rate",
    type: "number",
    min: "0.01",
    step: "any",
    placeholder: "no limit",
  });
  const force = html("input", { type: "checkbox", name: "force" });
  const options = html("div", {}, signed.fields);
  const go = html("button", { class: action === "replay" ? "primary" : "danger", disabled: true }, verb);
  const close = button("Cancel", undefined, () => box.close());
  const form = html(
    "form",
    { onsubmit: (event) => event.preventDefault() },
    status,
    options,
    trouble,
    html("div", { class: "actions" }, close, go),
  );
  const box = dialog(verb, form);
  signed.focus();
  try {
    /** @type {{ id: number, needs_force: boolean }} */
    const { id, needs_force } = await ask("jobs", { action, selection });
    if (action === "replay") {
      const warning = needs_force
        ? "The sink upserts with no version. Replay even if that undoes later records."
        : "";
      options.append(
        field("Rate limit, in letters a second", rate),
        warning && html("label", { class: "check" }, force, warning),
      );
    }
    let hasStarted = false;
    const stop = () => ask(`jobs/${id}/stop`, {}).catch((error) => put(trouble, failure(error)));
    box.addEventListener("close", () => (hasStarted ? refresh() : stop()));
    form.addEventListener("submit", () => {
      const started = ask(`jobs/${id}/start`, {
        ...signed.read(),
        force: force.checked,
        rate: Number(rate.value) || null,
      });
      started.then(
        () => {
          hasStarted = true;
          put(trouble);
          options.remove();
          go.replaceWith(button("Stop", undefined, stop, "stop"));
          put(close, "Close").focus();
        },
        (error) => put(trouble, failure(error)),
      );
    });
    for (let shown = ""; box.open; await pause(120)) {
      /** @type {Report} */
      const report = await ask(`jobs/${id}`);
      if (report.error) put(trouble, failure(report.error));
      const isPreview = report.phase === "previewing" || report.phase === "ready";
      if (shown !== (shown = JSON.stringify(report)) && (isPreview || hasStarted)) {
        put(status, ...(isPreview ? showPreview : showProgress)(action, report));
      }
      const count = action === "replay" ? report.preview.done : (report.total ?? 0);
      go.disabled = report.phase !== "ready" || count === 0;
      if (report.phase === "ready") put(go, `${verb} ${number(count)}`);
      if (report.phase === "done" && (hasStarted || report.error))
        return form.querySelector(".stop")?.remove();
    }
  } catch (error) {
    put(trouble, failure(error));
  }
}

/**
 * The actions that letters in `state` can take.
 * @param {() => Selection} chosen
 * @param {State | undefined} state
 */
export function bulkButtons(chosen, state) {
  const discard = button("Discard", "d", () => carryOut("discard", chosen()));
  const replay = button("Replay", "r", () => carryOut("replay", chosen()), "primary");
  return state === "PENDING_REVIEW" ? [discard, replay] : state === "DISCARDED" ? [replay] : [];
}
