// The selected event's explanation and fields, and the state diagram as it stands after that event.

const LOOK_BACK = 2000;
const HEADINGS = { log: "Kernel log", note: "Note" };
const HEXADECIMAL = /(^|_)(qp|qpn|qp_num|cq|lkey|rkey|qkey|pkey|tid|guid|mlid|comm_id|service_id)$/;

function worded(name, value) {
  if (Array.isArray(value)) return value.join(", ");
  return Number.isInteger(value) && HEXADECIMAL.test(name) ? `0x${value.toString(16)}` : String(value);
}

function flattened(fields) {
  return fields.flatMap(([name, value]) => {
    if (value === null || value === "" || value.length === 0) return [];
    if (typeof value !== "object" || Array.isArray(value)) return [[name, worded(name, value)]];
    const prefix = ["arguments", "fields"].includes(name) ? "" : `${name}.`;
    return flattened(Object.entries(value).map(([inner, field]) => [prefix + inner, field]));
  });
}

/** Of the row's item and those that belong with it. A field that they share is listed once. */
function fieldTable(row) {
  const lead = leadOf(row);
  const own = flattened(fieldsOf(lead)).filter(([name]) => name !== "host");
  const names = new Set(["host", ...own.map(([name]) => name)]);
  const more =
    items.origin[lead] < 0 ? [] : flattened(fieldsOf(items.origin[lead])).filter(([name]) => !names.has(name));
  const fates = [row.end, ...(row.ends ?? [])].filter((fate) => fate >= 0 && fate !== lead).slice(0, 8);
  const endings = fates.map((fate) => [
    items.shape[fate] === "drop" ? "dropped" : "arrived",
    `at ${chart.columns[items.column[fate]] ?? "no host"}, ${timeOf(fate)} s`,
  ]);
  const pairs = [...own, ...more, ...endings];
  return html("dl", "", ...pairs.flatMap(([name, value]) => [html("dt", "", name), html("dd", "", value)]));
}

function explanationOf(item) {
  const text = items.explanation[item];
  if (items.shape[item] === "log") return [html("pre", "", text || items.label[item])];
  if (items.shape[item] === "note") return [html("p", "", items.label[item])];
  return text
    .split("\n")
    .filter(Boolean)
    .map((line) => {
      const [, word, rest] = /^\s*(Why:|Fix:)?(.*)$/s.exec(line);
      return html("p", "", html("b", "", word ?? ""), rest);
    });
}

function showDetails(row) {
  const item = leadOf(row);
  const host = Object.fromEntries(fieldsOf(item)).host;
  byId("details").replaceChildren(
    html("h2", LEVELS[items.level[item]], HEADINGS[items.shape[item]] ?? items.label[item]),
    html("p", "when", `${host ? `${host}, ` : ""}at ${timeOf(item)} s`),
    ...explanationOf(item),
    fieldTable(row),
  );
}

/** What the event is about; failing that, the QP or port of its host that was last spoken of. */
function subjectOf(row) {
  if (view.qp >= 0) return tracks[view.qp];
  const column = items.column[row.item];
  for (let item = row.item; item >= Math.max(row.item - LOOK_BACK, 0); item--) {
    if (items.column[item] !== column || (item < row.item && items.level[item] === ROUTINE)) continue;
    const track = tracks[items.tracks[item][0]];
    if (!track || track.kind === "sm") continue;
    if (item === row.item || (!isManagement(track) && valueAt(track, row.last) !== null)) return track;
  }
  return tracksOfColumn[column]?.port[0];
}

function showStates(row) {
  const track = subjectOf(row);
  byId("states").hidden = !track;
  if (!track) return;
  const state = valueAt(track, row.last);
  const words =
    state ?? (state === null ? "destroyed" : track.starts.length ? "not made yet" : "state not in the trace");
  byId("subject").replaceChildren(`${fullName(track)} at ${chart.columns[track.column]} `, chip(state ?? "", words));
  for (const diagram of byId("states").querySelectorAll("[data-diagram]")) {
    diagram.hidden = diagram.dataset.diagram !== (track.diagram || "RC");
    diagram.dataset.is = state;
    for (const box of diagram.querySelectorAll("[data-state]")) {
      box.classList.toggle("current", !diagram.hidden && box.dataset.state === state);
    }
  }
}
