// Draws the rows that are in sight, and no others. Words are HTML; arrows and bands are one SVG over them.

const [STUB, ARROW_Y, MARK_Y, CHAR_WIDTH, LABEL_WIDTH] = [20, 18, 11, 7, 150];
const LEVELS = ["routine", "key", "warning", "error"];
const PACKETS = ["send", "resend", "mad"];

const yOf = (row, offset) => row.top - scroller.scrollTop + offset + 0.5;
const isArrow = (row) => PACKETS.includes(items.shape[row.item]) && row.end >= 0;

function arrow(style, x1, y1, x2, y2, isLost = false) {
  const angle = (Math.atan2(y2 - y1, x2 - x1) * 180) / Math.PI;
  const tip = isLost ? { class: "cross", d: "M-4,-4l8,8m0,-8l-8,8" } : { class: "tip", d: "M0,0l-7,-3.5v7z" };
  const line = svg("path", { class: "shaft", d: `M${x1},${y1}L${x2},${y2}` });
  return svg("g", { class: style }, line, svg("path", { ...tip, transform: `translate(${x2},${y2})rotate(${angle})` }));
}

/** A packet that is lost before it reaches its target gets two thirds of the way. */
function endOf(sending, fate) {
  const [from, aim] = [lifelineOf(items.column[sending]), items.aim[sending]];
  const isOnTheWay = items.shape[fate] === "drop" && items.column[fate] !== aim;
  if (isOnTheWay && layout.left.has(aim) && aim !== items.column[sending])
    return from + ((lifelineOf(aim) - from) * 2) / 3;
  const x = lifelineOf(items.column[fate]);
  return x === from ? from + 3 * STUB : x;
}

function packetArrow(sending, fate) {
  const [start, end] = [view.rows[view.rowOf[sending]], view.rows[view.rowOf[fate]]];
  const isLost = items.shape[fate] === "drop";
  const isSelected = [view.rowOf[sending], view.rowOf[fate]].includes(view.selected);
  const style = `${isLost ? "lost" : items.shape[sending]} ${LEVELS[items.level[sending]]}`;
  const [y1, y2] = [yOf(start, start.end >= 0 ? ARROW_Y : MARK_Y), yOf(end, start === end ? ARROW_Y : MARK_Y)];
  const emphasis = isSelected ? "chosen" : start === end ? "" : "faint";
  return arrow(`packet ${style} ${emphasis}`, lifelineOf(items.column[sending]), y1, endOf(sending, fate), y2, isLost);
}

const isFate = (item) => ["arrival", "drop"].includes(items.shape[item]) && view.rowOf[items.origin[item]] >= 0;

/** A call points at the lifeline, and what comes back points away from it. */
function mark(row) {
  const [item, y] = [row.item, yOf(row, MARK_Y)];
  const [x, shape, level] = [lifelineOf(items.column[item]), items.shape[item], LEVELS[items.level[item]]];
  if (shape === "call") return arrow(`verb ${level}`, x + STUB, y, x + 1, y);
  if (shape === "completion") return arrow(`verb ${level}`, x, y, x + STUB, y);
  if (shape === "refusal" || shape === "drop") return arrow(`verb ${level}`, x, y, x + STUB - 5, y, true);
  if (shape === "retry") return svg("path", { class: "loop", d: `M${x},${y + 5}c22,0 22,-10 3,-10m5,-3l-5,3l5,3` });
  return svg("circle", { class: `dot ${level}`, cx: x + 0.5, cy: y, r: 3 });
}

function rowInk(row, firstItem) {
  if (row.wait || items.column[row.item] < 0) return [];
  const fates = [...(row.end >= 0 ? [row.end] : []), ...(row.ends ?? []).slice(0, 64)];
  const ink = fates.map((fate) => packetArrow(row.item, fate));
  if (!isFate(row.item)) return isArrow(row) ? ink : [...ink, mark(row)];
  return items.origin[row.item] < firstItem ? [packetArrow(items.origin[row.item], row.item)] : [];
}

/** Where a row's words begin, and the columns that they must name because those are out of sight. */
function anchorOf(row) {
  const columns = isArrow(row) ? [items.column[row.item], items.aim[row.item]] : [items.column[row.item]];
  const own = lifelineOf(columns[0]);
  let x = own + STUB + 6;
  if (isArrow(row)) x = Math.min(own, endOf(row.item, row.end)) + 14;
  else if (isFate(row.item)) x = endOf(items.origin[row.item], row.item) + 12;
  const isHidden = (column) => column >= 0 && (lifelineOf(column) < GUTTER || lifelineOf(column) > scroller.clientWidth - 40);
  const where = columns.some(isHidden) ? `${columns.map((column) => chart.columns[column] ?? "…").join(" → ")}: ` : "";
  return [clamp(x, GUTTER + 8, scroller.clientWidth - LABEL_WIDTH - (where ? 130 : 0)), where];
}

function labelOf(item, where) {
  const label = html("span", "label", where, items.label[item]);
  const [track] = items.tracks[item].map((number) => tracks[number]);
  const aside = (text) => label.append(html("small", "", text));
  if (items.repeats[item] && view.level === KEY && view.rowOf[item + 1] < 0)
    aside(`×${grouped(items.repeats[item] + 1)}`);
  if (items.shape[item] === "state") label.dataset.is = valueAt(track, item);
  if (items.shape[item] === "log" && items.explanation[item]) {
    aside(`+${counted(items.explanation[item].split("\n").length - 1, "line")}`);
  }
  return label;
}

function gutterOf(row, above) {
  const isNewTime = !above || above.wait || between(above.item, row.item);
  const count = row.folded < 1000 ? row.folded : `${Math.floor(row.folded / 1000)}k`;
  const fold = html("span", row.folded ? "fold" : "", row.folded ? `+${count}` : "");
  if (row.folded) fold.title = `Show ${counted(row.folded, "event")} folded above this one`;
  return placed(html("span", "gutter", fold, html("time", "", isNewTime ? timeOf(row.item) : "")), { width: GUTTER });
}

function rowElement(row, at, isFirst) {
  const box = { top: row.top - scroller.scrollTop, height: row.height };
  if (row.wait) return placed(html("div", "wait", html("span", "", `${duration(row.wait)} later`)), box);
  const item = leadOf(row);
  const [left, where] = anchorOf(row);
  const style = `row ${items.shape[item]} ${LEVELS[items.level[item]]}${isArrow(row) ? " over-arrow" : ""}`;
  const element = html("div", style, gutterOf(row, isFirst ? null : view.rows[at - 1]));
  Object.assign(element, { id: `row-${at}`, role: "option", ariaSelected: String(at === view.selected) });
  element.dataset.row = at;
  if (items.shape[item] !== "note") {
    element.append(placed(labelOf(item, where), { left, maxWidth: scroller.clientWidth - left - 4 }));
  }
  if (captionOf(item)) {
    const width = Math.min(captionOf(item).length, CHARS_IN_LINE) * CHAR_WIDTH;
    const from = clamp(scroller.clientWidth - width - 8, GUTTER + 8, left);
    const caption = html("span", "caption", captionOf(item));
    element.append(placed(caption, { left: from, maxWidth: scroller.clientWidth - from - 4 }));
  }
  return placed(element, box);
}

function draw() {
  const first = rowAtHeight(scroller.scrollTop);
  const rows = view.rows.slice(first, rowAtHeight(scroller.scrollTop + scroller.clientHeight) + 1);
  const columns = columnsInSight().map((column) => [column, bandsOf(column, rows)]);
  const ink = [
    ...columns.flatMap(([column, bands]) => columnInk(column, bands, rows)),
    ...rows.flatMap((row) => rowInk(row, rows[0].item + Boolean(rows[0].wait))),
  ];
  const elements = rows.map((row, offset) => rowElement(row, first + offset, !offset));
  const heads = columns.map(([column, bands]) => columnHead(column, bands));
  const clock = placed(html("div", "head clock", html("span", "", "folded"), html("span", "", "seconds")), {
    width: GUTTER,
  });
  const scale = 1000 / Math.max(view.height, scroller.clientHeight);
  const sight = { y: scroller.scrollTop * scale, height: Math.max(scroller.clientHeight * scale, 6) };
  byId("rows").replaceChildren(...(rows.length ? elements : [html("p", "empty", "No events to show.")]));
  byId("ink").replaceChildren(...ink);
  byId("heads").replaceChildren(...heads, clock);
  for (const [name, value] of Object.entries(sight)) byId("sight").setAttribute(name, value);
}

/** The strip beside the scroll bar, with a tick wherever there is trouble. */
function drawMap() {
  const ticks = new Map();
  for (const row of view.rows) {
    const y = Math.floor((row.top * 250) / Math.max(view.height, scroller.clientHeight)) * 4;
    const level = row.wait ? ROUTINE : items.level[leadOf(row)];
    if (level >= WARNING) ticks.set(y, Math.max(level, ticks.get(y) ?? 0));
  }
  const marks = [...ticks].map(([y, level]) => svg("rect", { class: LEVELS[level], x: 2, y, width: 6, height: 4 }));
  byId("map").replaceChildren(svg("rect", { id: "sight", width: 10 }), ...marks);
}
