// Which items are shown, one to a row, and how far down each row is.

const [ROW, LINE, WAIT_ROW, CHARS_IN_LINE] = [22, 16, 28, 88];

const view = {
  level: KEY,
  qp: -1,
  unfolded: new Set(),
  rows: [], // of {item, last, top, height}, with `wait` for a silence, or with `end`, `ends` and `folded`
  rowOf: new Int32Array(itemCount), // -1 for an item that is not shown
  height: 0,
  selected: -1, // a row
};

/** With a QP come the ports, the log and the notes of its host, which often say why it failed. */
function passesFilter(item) {
  if (view.qp < 0 || items.tracks[item].includes(view.qp)) return true;
  const isContext = ["log", "note", "state"].includes(items.shape[item]) && !qpOf(item);
  return isContext && (items.column[item] < 0 || items.column[item] === tracks[view.qp].column);
}

function isShown(item) {
  if (items.shape[item] === "arrival" && items.origin[item] >= 0) return view.rowOf[items.origin[item]] >= 0;
  return items.level[item] >= view.level || view.unfolded.has(item);
}

/** The item that a row stands for. If its packet is lost, that is the loss. */
const leadOf = (row) => (row.end >= 0 && items.shape[row.end] === "drop" ? row.end : row.item);

/** What is written under a row's label. */
function captionOf(item) {
  if (items.shape[item] === "note") return items.label[item];
  return items.level[item] >= WARNING ? reasonOf(item) : "";
}

function heightOf(row) {
  if (row.wait) return WAIT_ROW;
  const item = leadOf(row);
  const lines = Math.min(Math.ceil(captionOf(item).length / CHARS_IN_LINE), 2);
  return (items.shape[item] === "note" ? 6 : ROW + (lines ? 3 : 0)) + lines * LINE;
}

/** A packet's fate joins the row of its sending, unless something happens in between. */
function joinSending(item) {
  const at = ["arrival", "drop"].includes(items.shape[item]) ? (view.rowOf[items.origin[item]] ?? -1) : -1;
  if (at < 0) return false;
  const row = view.rows[at];
  const isSameFate = row.end < 0 || (items.shape[item] === "drop" && items.column[item] === items.column[row.end]);
  if (at < view.rows.length - 1 || !isSameFate) {
    (row.ends ??= []).push(item);
    return false;
  }
  row.end = row.last = item;
  view.rowOf[item] = at;
  return true;
}

function buildRows() {
  const rows = (view.rows = []);
  view.rowOf.fill(-1);
  let [folded, lastShown, silence] = [0, 0, -1];
  for (let item = 0; item < itemCount; item++) {
    if (silence < 0 && item && between(item - 1, item) >= longWait) silence = item - 1;
    if (!passesFilter(item)) continue;
    if (!isShown(item)) {
      folded += items.shape[item] !== "arrival";
      continue;
    }
    const wait = silence < 0 ? 0 : between(lastShown, item);
    if (wait > 0) rows.push({ item: silence, last: silence, end: -1, wait });
    [lastShown, silence] = [item, -1];
    if (joinSending(item)) continue;
    view.rowOf[item] = rows.push({ item, last: item, end: -1, folded }) - 1;
    folded = 0;
  }
  view.height = 0;
  for (const row of rows) {
    row.top = view.height;
    view.height += row.height = heightOf(row);
  }
}

/** Show what is folded above a row. */
function unfoldAbove(at) {
  const before = view.rows.findLast((row, other) => other < at && !row.wait);
  for (let item = before?.item ?? 0; item < view.rows[at].item; item++) view.unfolded.add(item);
}

const rowAtHeight = (y) =>
  Math.max(
    lastAtMost(view.rows.length, (at) => view.rows[at].top, y),
    0,
  );

/** The next row from `start` on, in the direction `step`, that passes the test; or -1. */
function seekRow(start, step, test = () => true) {
  for (let at = start; at >= 0 && at < view.rows.length; at += step) {
    if (!view.rows[at].wait && test(view.rows[at])) return at;
  }
  return -1;
}

function rowNear(item) {
  if (view.rowOf[item] >= 0) return view.rowOf[item];
  const at = lastAtMost(view.rows.length, (at) => view.rows[at].item, item);
  const above = seekRow(at, -1);
  return above >= 0 ? above : seekRow(0, 1);
}
