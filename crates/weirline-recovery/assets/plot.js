// Stacked bars of dead letters over time, one colour for each of the commonest errors.

import { html, number, svg, utc, visible } from "./dom.js";

/** @import { Timeline } from "./api.js" */

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [1120, 190, 56, 8, 22];
const [FEWEST_BARS, MOST_BARS, COLOURS] = [30, 72, 5];

/**
 * Gives each sort of failure its class of colour.
 * @param {Timeline} timeline
 */
export function colours({ buckets }) {
  /** @type {Map<string, number>} */
  const totals = new Map();
  for (const [, name, count] of buckets) totals.set(name, (totals.get(name) ?? 0) + count);
  const commonest = [...totals].sort((a, b) => b[1] - a[1]).slice(0, COLOURS);
  return (/** @type {string} */ name) => `c${commonest.findIndex(([known]) => known === name) + 1}`;
}

/** @type {(timeline: Timeline, colourOf: (name: string) => string) => Element[]} */
export function plot({ span_ms, buckets }, colourOf) {
  const end = Math.max(Date.now(), buckets.at(-1)?.[0] ?? 0);
  const spans = (end - (buckets[0]?.[0] ?? end)) / span_ms;
  const step =
    span_ms * ([1, 2, 3, 6, 12].find((many) => spans / many < MOST_BARS) ?? Math.ceil(spans / MOST_BARS));
  const count = Math.max(FEWEST_BARS, Math.ceil((spans * span_ms) / step) + 1);
  const start = (Math.floor(end / step) - count + 1) * step;

  /** @type {Map<string, number>[]} */
  const bars = Array.from({ length: count }, () => new Map());
  /** @type {Map<string, string>} */
  const names = new Map();
  for (const [at, name, letters] of buckets) {
    const [bar, colour] = [bars[Math.floor((at - start) / step)], colourOf(name)];
    bar?.set(colour, (bar.get(colour) ?? 0) + letters);
    names.set(colour, colour === "c0" ? "Other" : visible(name));
  }
  const tallest = Math.max(2, ...bars.map((bar) => [...bar.values()].reduce((a, b) => a + b, 0)));
  const unit = 2 * 10 ** Math.max(0, Math.floor(Math.log10(tallest / 4)));
  const top = Math.ceil(tallest / unit) * unit;
  const y = (/** @type {number} */ value) => TOP + (HEIGHT - TOP - BOTTOM) * (1 - value / top);
  const pitch = (WIDTH - LEFT) / count;

  const shapes = [0, top / 2, top].flatMap((value) => [
    svg("line", { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }),
    svg("text", { x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, number(value)),
  ]);
  bars.forEach((bar, index) => {
    const [x, time] = [LEFT + index * pitch, utc(start + index * step)];
    let below = 0;
    for (const [colour, letters] of [...bar].sort()) {
      const height = Math.max(1, y(0) - y(letters));
      const tip = svg("title", {}, `${number(letters)} × ${names.get(colour)}, from ${time}`);
      shapes.push(
        svg("rect", { class: colour, x: x + 1, y: y(below) - height, width: pitch - 2, height }, tip),
      );
      below += letters;
    }
    if (index % Math.ceil(count / 7) === 0) {
      const label = step >= 86400000 ? time.slice(0, 10) : time.slice(count * step > 86400000 ? 5 : 11, 16);
      shapes.push(svg("text", { x, y: HEIGHT - 4 }, index === 0 ? `${label} UTC` : label));
    }
  });
  const legend = [...names]
    .sort()
    .map(([colour, name]) => html("li", {}, html("i", { class: colour }), name));
  const attributes = {
    class: "plot",
    viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
    role: "img",
    "aria-label": "Dead letters over time",
  };
  return [html("ul", { class: "legend" }, ...legend), svg("svg", attributes, ...shapes)];
}
