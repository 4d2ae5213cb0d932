// The chart that Python made (see chart.py), and questions about it. An item is an index into its arrays.

async function unpack(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = binary.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

const chart = await unpack(byId("chart").textContent);
const { items, tracks } = chart;
// The stored key for a column is "lane".
[chart.columns, items.column] = [chart.lanes, items.lane];
for (const track of tracks) track.column = track.lane;
const itemCount = items.column.length;
const [ROUTINE, KEY, WARNING, ERROR] = [0, 1, 2, 3];
const SM_COLUMN = 0;

const tracksOfColumn = chart.columns.map(() => ({ sm: [], port: [], qp: [], pool: [] }));
for (const track of tracks) tracksOfColumn[track.column]?.[track.kind].push(track);

/** Undefined before the track begins, and null once its QP is destroyed. */
const valueAt = (track, item) => track.values[lastAtMost(track.starts.length, (at) => track.starts[at], item)];

const fullName = (track) => (track.kind === "qp" && track.diagram ? `${track.diagram} ${track.name}` : track.name);
const isManagement = (track) => ["SMI", "GSI"].includes(track.diagram);
const qpOf = (item) => items.tracks[item].map((number) => tracks[number]).find((track) => track.kind === "qp");

// Seconds and nanoseconds are kept apart, since months of nanoseconds do not fit in a double.
const between = (from, to) =>
  (items.seconds[to] - items.seconds[from]) * 1e9 + items.nanoseconds[to] - items.nanoseconds[from];
const timeOf = (item) => `${items.seconds[item]}.${String(items.nanoseconds[item]).padStart(9, "0")}`;

const fieldsOf = (item) => chart.layouts[items.layout[item]].map((name, at) => [name, items.values[item][at]]);

/** The part of an explanation that gives the reason. */
function reasonOf(item) {
  const text = items.explanation[item];
  return items.shape[item] === "log" ? "" : (/Why: (.*)/.exec(text)?.[1] ?? text);
}

/**
 * A silence is long if it dwarfs the usual gap between events. A second always is. Where few events share an instant,
 * the clock is a real one, and a few milliseconds are only the operating system at work.
 */
const longWait = (() => {
  const gaps = Float64Array.from({ length: Math.max(itemCount - 1, 0) }, (_, item) => between(item, item + 1));
  const sorted = gaps.filter((gap) => gap > 0).sort();
  const least = sorted.length > 0.9 * gaps.length ? 5e7 : 1e5;
  return clamp((sorted[sorted.length >> 2] ?? 0) * 100, least, 1e9);
})();

/** The first error, or else the first warning. Of those at one instant, the one that is explained in full. */
function firstTrouble() {
  const first = items.level.includes(ERROR) ? items.level.indexOf(ERROR) : items.level.indexOf(WARNING);
  for (let item = first; item >= 0 && item < itemCount && !between(first, item); item++) {
    if (items.level[item] === items.level[first] && items.explanation[item].includes("Why: ")) return item;
  }
  return first;
}
