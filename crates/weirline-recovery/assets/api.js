// Requests to the server, the shapes of its answers, and who is asking.

import { dialog, field, html, notice } from "./dom.js";

/**
 * @typedef {keyof typeof import("./dom.js").STATES} State
 * @typedef {{ ids?: number[], states?: State[], class?: string, partner?: string, since?: string, search?: string }} Selection
 * @typedef {{ state: State, error_class: string, partner_id: string | null, count: number, oldest: string | null, error_message: string | null }} Group
 * @typedef {{ span_ms: number, buckets: [number, string, number][] }} Timeline
 * @typedef {{ summary: { states: Record<State, number>, groups: Group[], more_groups: number }, timeline: Timeline }} Overview
 * @typedef {{ name?: string, name_base64?: string, value?: string | null, value_base64?: string }} Header
 * @typedef {{ at: string, action: string, round: number, who: string | null, why: string | null, class: string | null, forced: boolean }} Step
 * @typedef {{ verdict: "pass" | "skip" | "reject", class?: string, message?: string }} Verdict
 *
 * @typedef {object} Letter
 * @property {number} id
 * @property {State} state
 * @property {string} error_class
 * @property {string} error_message
 * @property {string | null} partner_id
 * @property {string | null} trace_id
 * @property {string | null} handler_version
 * @property {string} failed_at
 * @property {string} original_topic
 * @property {number} original_partition
 * @property {number} original_offset
 * @property {number} replay_count
 * @property {number} attempts
 * @property {boolean} outcome_unknown
 * @property {boolean} is_reference
 * @property {boolean} is_corrected
 * @property {string | null} [key]
 * @property {string} [key_base64]
 * @property {string | null} [payload]
 * @property {string} [payload_base64]
 * @property {string | null} [correction]
 * @property {string} [correction_base64]
 * @property {Header[]} [headers]
 */

/** @type {Promise<void> | undefined} */
let asking;

/** The token stays in this tab, and is no cookie, so no other site can have it sent. */
function askForToken() {
  const wasWrong = sessionStorage.getItem("token") !== null;
  return (asking ??= new Promise((done) => {
    const input = html("input", {
      type: "password",
      name: "token",
      required: true,
      pattern: "\\s*[!-~]+\\s*",
    });
    const form = html(
      "form",
      { method: "dialog" },
      wasWrong && notice("bad", "That is not the token."),
      field("The value of recovery.token", input),
      html("div", { class: "actions" }, html("button", { class: "primary" }, "Open the console")),
    );
    dialog("Token", form).addEventListener("close", () => {
      if (input.checkValidity()) sessionStorage.setItem("token", input.value.trim());
      asking = undefined;
      done();
    });
  }));
}

/**
 * @template Answer
 * @param {string} path
 * @param {object} [body] With one, the request is a POST.
 * @returns {Promise<Answer>}
 */
export async function ask(path, body) {
  const headers = {
    authorization: `Bearer ${sessionStorage.getItem("token")}`,
    "content-type": "application/json",
  };
  const request = { method: body ? "POST" : "GET", headers, body: body && JSON.stringify(body) };
  const answer = await fetch(`api/${path}`, request).catch(() => {
    throw new Error("The console does not answer. Is weirline recover running?");
  });
  if (answer.status === 401) return askForToken().then(() => ask(path, body));
  const isJson = answer.headers.get("content-type") === "application/json";
  const data = isJson ? await answer.json() : { error: await answer.text() };
  if (!answer.ok) throw new Error(data.error);
  return data;
}

/** The fields that go into the log with every action. */
export function signature() {
  const who = html("input", {
    name: "who",
    required: true,
    maxlength: 60,
    value: localStorage.getItem("who") ?? "",
  });
  const why = html("input", { name: "why", maxlength: 500 });
  return {
    fields: html("div", { class: "signature" }, field("Your name", who), field("Reason (optional)", why)),
    focus: () => (who.value ? why : who).focus(),
    read() {
      localStorage.setItem("who", who.value);
      return { who: who.value, why: why.value };
    },
  };
}
