// Where the columns are, their heads, and the bands of states to the left of each lifeline.

const [SM_WIDTH, COLUMN_WIDTH, LAST_EXTRA, FEW_COLUMNS] = [136, 145, 120, 8];
const [QP_BANDS, PORT_BANDS, QP_BAND, PORT_BAND] = [4, 2, 9, 5];
const LIFELINE = 10 + PORT_BANDS * PORT_BAND + QP_BANDS * QP_BAND;
const GUTTER = 118 + 7 * String(items.seconds.at(-1) ?? 0).length;

const scroller = byId("scroller");
const layout = { columns: [], left: new Map(), width: 0 };

/** In a big fabric, or for one QP, only the hosts that take part get a column, and those that talk are neighbours. */
function chooseColumns() {
  const all = chart.columns.map((_, column) => column);
  if (view.qp < 0 && all.length <= FEW_COLUMNS) return all;
  const [used, talking] = [new Set(), new Set([SM_COLUMN])];
  for (const { wait, item, end } of view.rows) {
    if (wait) continue;
    const [column, aim] = [items.column[item], items.aim[item]];
    used.add(column).add(aim).add(items.column[end]);
    if (aim > SM_COLUMN && column > SM_COLUMN) talking.add(column).add(aim);
  }
  return [...new Set(used.size > FEW_COLUMNS ? [...talking, ...all] : all)].filter((column) => used.has(column));
}

function layOutColumns() {
  layout.columns = chooseColumns();
  const hasSM = layout.columns[0] === SM_COLUMN;
  const room = scroller.clientWidth - GUTTER - hasSM * SM_WIDTH - LAST_EXTRA;
  const each = Math.max(COLUMN_WIDTH, Math.floor(room / Math.max(layout.columns.length - hasSM, 1)));
  layout.left.clear();
  let left = GUTTER;
  for (const column of layout.columns) {
    layout.left.set(column, left);
    left += column === SM_COLUMN ? SM_WIDTH : each;
  }
  layout.each = each;
  layout.width = left + LAST_EXTRA;
}

const leftOf = (column) => (layout.left.get(column) ?? GUTTER + scroller.scrollLeft) - scroller.scrollLeft;
const lifelineOf = (column) => leftOf(column) + (column === SM_COLUMN ? 24 : LIFELINE);
const columnsInSight = () =>
  layout.columns.filter((column) => lifelineOf(column) > GUTTER && leftOf(column) < scroller.clientWidth);

/** A host may have thousands of QPs. Those that the rows in sight are about come first. */
function chooseBands(own, most, rows) {
  const [first, last] = [rows[0]?.item ?? 0, rows.at(-1)?.last ?? 0];
  const isAlive = (track) => track.starts[0] <= last && (track.values.at(-1) !== null || track.starts.at(-1) >= first);
  const isWanted = (track) => isAlive(track) && (track.number === view.qp || !isManagement(track));
  const mentioned = [view.rows[view.selected], ...rows].flatMap((row) =>
    !row || row.wait ? [] : items.tracks[row.item],
  );
  const isOwn = (track) => track && track.column === own[0]?.column && track.kind === own[0].kind;
  const chosen = new Set(
    [view.qp, ...mentioned]
      .map((number) => tracks[number])
      .filter(isOwn)
      .filter(isWanted),
  );
  for (let at = 0; at < own.length && chosen.size < most; at++) if (isWanted(own[at])) chosen.add(own[at]);
  return seated([...chosen].slice(0, most), most);
}

/** A band keeps its slot while the page scrolls. Empty slots are holes in the array. */
function seated(chosen, count) {
  const slots = new Array(count);
  for (const track of chosen) if (track.slot !== undefined) slots[track.slot] ??= track;
  for (const track of chosen.toSorted((one, other) => one.number - other.number)) {
    if (!slots.includes(track)) slots[(track.slot = slots.findIndex((taken) => !taken))] = track;
  }
  return slots;
}

function bandsOf(column, rows) {
  const { sm, port, qp } = tracksOfColumn[column];
  if (column === SM_COLUMN) return { ports: [], qps: sm };
  return { ports: chooseBands(port, PORT_BANDS, rows), qps: chooseBands(qp, QP_BANDS, rows) };
}

function band(track, x, width, rows) {
  const pieces = [];
  for (const row of rows) {
    const state = valueAt(track, row.last);
    const y = row.top - scroller.scrollTop;
    if (pieces.at(-1)?.state === state && pieces.length) pieces.at(-1).bottom = y + row.height;
    else pieces.push({ state, y, bottom: y + row.height });
  }
  return pieces
    .filter(({ state }) => state)
    .map(({ state, y, bottom }) => {
      const tip = svg("title", {}, `${fullName(track)}: ${state}`);
      return svg("rect", { class: "band", "data-is": state, x, y, width, height: bottom - y }, tip);
    });
}

function columnInk(column, { ports, qps }, rows) {
  const x = lifelineOf(column);
  return [
    svg("path", { class: "lifeline", d: `M${x + 0.5},0V${scroller.clientHeight}` }),
    ...ports.flatMap((track, slot) => band(track, leftOf(column) + 4 + slot * PORT_BAND, PORT_BAND - 1, rows)),
    ...qps.flatMap((track, slot) => band(track, x - (slot + 1) * QP_BAND - 1, QP_BAND - 2, rows)),
  ];
}

function columnHead(column, { ports, qps }) {
  const item = view.rows[view.selected]?.last ?? 0;
  const chips = [qps, ports]
    .flat()
    .map((track) => [valueAt(track, item), track.name.replace("QP ", "")])
    .filter(([state]) => state)
    .map(([state, name]) => chip(state, column === SM_COLUMN ? state : `${name} ${state}`));
  const head = html("div", "head", html("b", "", chart.columns[column]), html("div", "chips", ...chips));
  head.title = chart.columns[column];
  return placed(head, { left: leftOf(column), width: (column === SM_COLUMN ? SM_WIDTH : layout.each) - 6 });
}

function bringColumnIntoSight(column) {
  const x = lifelineOf(column);
  if (x < GUTTER + 20 || x > scroller.clientWidth - COLUMN_WIDTH) scroller.scrollLeft += x - GUTTER - 1.5 * COLUMN_WIDTH;
}
