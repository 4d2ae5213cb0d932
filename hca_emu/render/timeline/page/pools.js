// A plot for each pool of the selected host, fullest first, each on its own scale. One step to the right is one
// change of any of the host's pools, so that a burst is not lost in the traffic around it.

const [PLOT_WIDTH, PLOT_HEIGHT, NEARLY_FULL] = [300, 20, 0.9];
const plotsOfColumn = new Map();

/** Each bar shows the most that was in use during it, so that no peak is lost. */
function plotOf(pool, barOf) {
  const bars = new Array(PLOT_WIDTH);
  let [at, used] = [0, 0];
  for (let x = 0; x < PLOT_WIDTH; x++) {
    bars[x] = used;
    for (; at < pool.starts.length && barOf(pool.starts[at]) <= x; at++) {
      used = pool.values[at];
      bars[x] = Math.max(bars[x], used);
    }
  }
  const peak = Math.max(...bars, 1);
  const steps = bars.map((most, x) => `V${(PLOT_HEIGHT * (1 - most / peak)).toFixed(1)}H${x + 1}`);
  return { pool, peak, share: peak / (pool.limit || 1), path: `M0,${PLOT_HEIGHT}${steps.join("")}V${PLOT_HEIGHT}z` };
}

function plotsOf(column) {
  if (!plotsOfColumn.has(column)) {
    const pools = tracksOfColumn[column]?.pool ?? [];
    const changes = Int32Array.from(pools.flatMap((pool) => pool.starts)).sort();
    const rankOf = (item) => lastAtMost(changes.length, (at) => changes[at], item) + 1;
    const barOf = (item) => Math.floor((rankOf(item) * PLOT_WIDTH) / (changes.length + 1));
    const plots = pools.map((pool) => plotOf(pool, barOf)).sort((one, other) => other.share - one.share);
    plotsOfColumn.set(column, { plots, changes, barOf });
  }
  return plotsOfColumn.get(column);
}

function poolElement({ pool, peak, share, path }, item, x) {
  const cursor = svg("path", { class: "cursor", d: `M${x + 1},0V${PLOT_HEIGHT}` });
  const box = { viewBox: `0 0 ${PLOT_WIDTH} ${PLOT_HEIGHT}`, preserveAspectRatio: "none" };
  const plot = svg("svg", box, svg("title", {}, `At most ${grouped(peak)}`), svg("path", { d: path }), cursor);
  const use = html("span", "use", `${grouped(valueAt(pool, item) ?? 0)} of ${grouped(pool.limit)}`);
  return html("div", share >= NEARLY_FULL ? "pool full" : "pool", html("span", "", pool.name), plot, use);
}

function showPools(row) {
  const column = items.column[row.item];
  const { plots, barOf } = plotsOf(column);
  const elements = plots.map((plot) => poolElement(plot, row.last, barOf(row.last)));
  byId("pools").hidden = !plots.length;
  byId("pools").replaceChildren(html("h2", "", `Pools of ${chart.columns[column]}`), ...elements);
}
