// Where the lanes are, their heads, and the bands of states to the left of each lifeline.

const [SM_WIDTH, LANE_WIDTH, LAST_EXTRA, FEW_LANES] = [136, 145, 120, 8];
const [QP_BANDS, PORT_BANDS, QP_BAND, PORT_BAND] = [4, 2, 9, 5];
const LIFELINE = 10 + PORT_BANDS * PORT_BAND + QP_BANDS * QP_BAND;
const GUTTER = 118 + 7 * String(items.seconds.at(-1) ?? 0).length;

const scroller = byId("scroller");
const layout = { lanes: [], left: new Map(), width: 0 };

/** In a big fabric, or for one QP, only the hosts that take part get a lane, and those that talk are neighbours. */
function chooseLanes() {
  const all = chart.lanes.map((_, lane) => lane);
  if (view.qp < 0 && all.length <= FEW_LANES) return all;
  const [used, talking] = [new Set(), new Set([SM_LANE])];
  for (const { wait, item, end } of view.rows) {
    if (wait) continue;
    const [lane, aim] = [items.lane[item], items.aim[item]];
    used.add(lane).add(aim).add(items.lane[end]);
    if (aim > SM_LANE && lane > SM_LANE) talking.add(lane).add(aim);
  }
  return [...new Set(used.size > FEW_LANES ? [...talking, ...all] : all)].filter((lane) => used.has(lane));
}

function layOutLanes() {
  layout.lanes = chooseLanes();
  const hasSM = layout.lanes[0] === SM_LANE;
  const room = scroller.clientWidth - GUTTER - hasSM * SM_WIDTH - LAST_EXTRA;
  const each = Math.max(LANE_WIDTH, Math.floor(room / Math.max(layout.lanes.length - hasSM, 1)));
  layout.left.clear();
  let left = GUTTER;
  for (const lane of layout.lanes) {
    layout.left.set(lane, left);
    left += lane === SM_LANE ? SM_WIDTH : each;
  }
  layout.each = each;
  layout.width = left + LAST_EXTRA;
}

const leftOf = (lane) => (layout.left.get(lane) ?? GUTTER + scroller.scrollLeft) - scroller.scrollLeft;
const lifelineOf = (lane) => leftOf(lane) + (lane === SM_LANE ? 24 : LIFELINE);
const lanesInSight = () =>
  layout.lanes.filter((lane) => lifelineOf(lane) > GUTTER && leftOf(lane) < scroller.clientWidth);

/** A host may have thousands of QPs. Those that the rows in sight are about come first. */
function chooseBands(own, most, rows) {
  const [first, last] = [rows[0]?.item ?? 0, rows.at(-1)?.last ?? 0];
  const isAlive = (track) => track.starts[0] <= last && (track.values.at(-1) !== null || track.starts.at(-1) >= first);
  const isWanted = (track) => isAlive(track) && (track.number === view.qp || !isManagement(track));
  const mentioned = [view.rows[view.selected], ...rows].flatMap((row) =>
    !row || row.wait ? [] : items.tracks[row.item],
  );
  const isOwn = (track) => track && track.lane === own[0]?.lane && track.kind === own[0].kind;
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

function bandsOf(lane, rows) {
  const { sm, port, qp } = tracksOfLane[lane];
  if (lane === SM_LANE) return { ports: [], qps: sm };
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

function laneInk(lane, { ports, qps }, rows) {
  const x = lifelineOf(lane);
  return [
    svg("path", { class: "lifeline", d: `M${x + 0.5},0V${scroller.clientHeight}` }),
    ...ports.flatMap((track, slot) => band(track, leftOf(lane) + 4 + slot * PORT_BAND, PORT_BAND - 1, rows)),
    ...qps.flatMap((track, slot) => band(track, x - (slot + 1) * QP_BAND - 1, QP_BAND - 2, rows)),
  ];
}

function laneHead(lane, { ports, qps }) {
  const item = view.rows[view.selected]?.last ?? 0;
  const chips = [qps, ports]
    .flat()
    .map((track) => [valueAt(track, item), track.name.replace("QP ", "")])
    .filter(([state]) => state)
    .map(([state, name]) => chip(state, lane === SM_LANE ? state : `${name} ${state}`));
  const head = html("div", "head", html("b", "", chart.lanes[lane]), html("div", "chips", ...chips));
  head.title = chart.lanes[lane];
  return placed(head, { left: leftOf(lane), width: (lane === SM_LANE ? SM_WIDTH : layout.each) - 6 });
}

function bringLaneIntoSight(lane) {
  const x = lifelineOf(lane);
  if (x < GUTTER + 20 || x > scroller.clientWidth - LANE_WIDTH) scroller.scrollLeft += x - GUTTER - 1.5 * LANE_WIDTH;
}
