// Corrects a value, checking it against today's rules and showing the difference as one types.

import { ask, signature } from "./api.js";
import { button, failure, html, notice, put, refresh, visible } from "./dom.js";
import { compact, isJson, layOut, showDifference } from "./value.js";

/** @import { Letter, Verdict } from "./api.js" */

/** @param {Verdict} said */
export function showVerdict({ verdict, message = "" }) {
  if (verdict === "pass") return notice("good", "It passes today's rules.");
  return notice(
    "warn",
    verdict === "skip" ? "Today's filter skips it." : `Today's rules reject it. ${visible(message)}`,
  );
}

/** @param {Letter} letter */
export function editor({ id, payload, correction }) {
  const [original, current] = [payload ?? "", correction ?? payload ?? ""];
  const area = html("textarea", { spellcheck: "false", "aria-label": "The corrected value", wrap: "off" });
  const laidOut = (area.value = layOut(current)
    .map((line) => line.text)
    .join("\n"));
  // A value that came on one line goes back on one.
  const value = () =>
    isJson(area.value) && !original.trim().includes("\n") ? compact(area.value) : area.value;
  const [difference, verdict, signed] = [html("div"), html("div", { "aria-live": "polite" }), signature()];
  const save = html("button", { class: "primary" }, "Save the correction");

  let timer = 0;
  async function check() {
    const asked = area.value;
    put(difference, showDifference(original, asked));
    const said = await ask(`letters/${id}/check`, { value: value() }).then(showVerdict, failure);
    if (asked === area.value) put(verdict, said);
  }
  function noteChange() {
    save.disabled = area.value === laidOut;
    clearTimeout(timer);
    timer = setTimeout(check, 150);
  }
  /** @param {Event} event */
  function submit(event) {
    event.preventDefault();
    if (save.disabled) return;
    ask(`letters/${id}/edit`, { value: value(), ...signed.read() }).then(refresh, (error) =>
      put(verdict, failure(error)),
    );
  }

  const form = html(
    "form",
    { class: "card editor", onsubmit: submit },
    html(
      "div",
      { class: "panes" },
      html("div", {}, html("h2", {}, "Correction"), area),
      html("div", {}, html("h2", {}, "Against the original, which is kept"), difference),
    ),
    verdict,
    signed.fields,
    html("div", { class: "actions" }, button("Cancel", undefined, refresh), save),
  );
  area.addEventListener("input", noteChange);
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  });
  noteChange();
  queueMicrotask(() => area.focus());
  return form;
}
