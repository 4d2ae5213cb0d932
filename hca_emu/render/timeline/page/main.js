// The controls and the keyboard.

const MARGIN = 3 * ROW;

function selectedItem() {
  const row = view.rows[view.selected];
  return row ? leadOf(row) : -1;
}

/** With `offset`, the row is put that far from the top. Otherwise the page scrolls only if it must. */
function select(at, offset) {
  const row = view.rows[at];
  if (!row) return;
  view.selected = at;
  const [least, most] = [row.top + row.height + MARGIN - scroller.clientHeight, row.top - MARGIN];
  scroller.scrollTop = offset === undefined ? clamp(scroller.scrollTop, least, most) : row.top - offset;
  if (items.column[row.item] >= 0) bringColumnIntoSight(items.column[row.item]);
  draw();
  scroller.setAttribute("aria-activedescendant", `row-${at}`);
  showDetails(row);
  showStates(row);
  showPools(row);
}

/** What led to an event matters most, so it goes below the middle. */
const jump = (at) => select(at, scroller.clientHeight * 0.6);

function fit() {
  placed(byId("stage"), { width: scroller.clientWidth, height: scroller.clientHeight });
  layOutColumns();
  placed(byId("extent"), { height: view.height + ROW, width: layout.width });
  byId("ink").style.clipPath = `inset(0 0 0 ${GUTTER}px)`;
  drawMap();
  draw();
}

/** The selection stays where it is on the screen, or passes to the nearest row that is still shown. */
function rebuild(item = selectedItem()) {
  const row = view.rows[view.selected];
  const offset = row ? clamp(row.top - scroller.scrollTop, 0, scroller.clientHeight - row.height) : undefined;
  buildRows();
  view.selected = -1;
  fit();
  for (const id of ["details", "pools"]) byId(id).replaceChildren();
  byId("states").hidden = byId("pools").hidden = true;
  select(rowNear(item), offset);
}

function show({ level = view.level, qp = view.qp }) {
  view.level = byId("level").value = level;
  view.qp = byId("qp").value = qp;
  view.unfolded.clear();
  rebuild();
}

function unfold(at) {
  if (!view.rows[at]?.folded) return;
  unfoldAbove(at);
  rebuild();
}

function reveal(item) {
  if (view.rowOf[item] < 0) {
    view.unfolded.add(item);
    rebuild(item);
  }
  jump(rowNear(item));
}

const step = (by) => select(seekRow(clamp(view.selected + by, 0, view.rows.length - 1), Math.sign(by)));
const toTrouble = (by) => jump(seekRow(view.selected + by, by, (row) => items.level[leadOf(row)] >= WARNING));

function turnPage(by) {
  const at = rowAtHeight((view.rows[view.selected]?.top ?? 0) + by * (scroller.clientHeight - MARGIN));
  step(at - view.selected || by);
}

/** It looks in folded events too, and goes round at the end. */
function find(text, by) {
  const wanted = text.trim().toLowerCase();
  const start = Math.max(by > 0 ? (view.rows[view.selected]?.last ?? 0) : (view.rows[view.selected]?.item ?? 0), 0);
  for (let count = 1; wanted && count <= itemCount; count++) {
    const item = (start + by * count + itemCount) % itemCount;
    const words = `${items.label[item]}\n${items.explanation[item]}`.toLowerCase();
    if (items.shape[item] === "arrival" || !words.includes(wanted) || !passesFilter(item)) continue;
    reveal(item);
    return true;
  }
  return !wanted;
}

function switchTheme() {
  const { style } = document.documentElement;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
}

const KEYS = {
  ArrowDown: () => step(1),
  ArrowUp: () => step(-1),
  j: () => step(1),
  k: () => step(-1),
  PageDown: () => turnPage(1),
  PageUp: () => turnPage(-1),
  Home: () => select(seekRow(0, 1)),
  End: () => select(seekRow(view.rows.length - 1, -1)),
  n: () => toTrouble(1),
  p: () => toTrouble(-1),
  Enter: () => unfold(view.selected),
  q: () => show({ qp: view.qp < 0 && view.selected >= 0 ? (qpOf(selectedItem())?.number ?? -1) : -1 }),
  Escape: () => show({ qp: -1 }),
  1: () => show({ level: WARNING }),
  2: () => show({ level: KEY }),
  3: () => show({ level: ROUTINE }),
  t: switchTheme,
  "/": () => byId("find").select(),
};

function onKey(event) {
  const { target, key } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(KEYS, key)) return;
  const isItsOwn = target.matches("input, select") || (key === "Enter" && target.matches("button, summary"));
  if (isItsOwn || (key.length > 1 && key !== "Escape" && target.matches("#details"))) return;
  event.preventDefault();
  KEYS[key]();
}

function onFindKey({ key, shiftKey, target }) {
  if (key === "Enter") target.ariaInvalid = String(!find(target.value, shiftKey ? -1 : 1));
  if (key === "Escape") scroller.focus();
}

function onRowClick({ target }) {
  const at = Number(target.closest(".row")?.dataset.row);
  if (Number.isNaN(at)) return;
  const isOnFold = target.matches(".fold");
  select(at, view.rows[at].top - scroller.scrollTop);
  if (isOnFold) unfold(at);
}

/** How far along an element a click was, from 0 to 1. */
function shareOf(event, element) {
  const { left, top, width, height } = element.getBoundingClientRect();
  return { across: (event.clientX - left) / width, down: (event.clientY - top) / height };
}

function onMapClick(event) {
  const y = shareOf(event, byId("map")).down * Math.max(view.height, scroller.clientHeight);
  jump(rowNear(view.rows[rowAtHeight(y)]?.item ?? 0));
}

function onPlotClick(event) {
  const plot = event.target.closest("svg");
  if (!plot) return;
  const { changes } = plotsOf(items.column[view.rows[view.selected].item]);
  reveal(changes[clamp(Math.floor(shareOf(event, plot).across * (changes.length + 1)) - 1, 0, changes.length - 1)]);
}

function fillHeader() {
  const count = (level) => items.level.reduce((sum, each) => sum + (each === level), 0);
  const part = (level) => (count(level) ? [" · ", html("b", LEVELS[level], counted(count(level), LEVELS[level]))] : []);
  byId("counts").replaceChildren(counted(chart.eventCount, "event"), ...part(ERROR), ...part(WARNING));
  for (const qp of tracksOfColumn.flatMap((own) => own.qp)) {
    byId("qp").append(new Option(`${chart.columns[qp.column]}: ${fullName(qp)}`, qp.number));
  }
}

byId("back").onclick = () => step(-1);
byId("forward").onclick = () => step(1);
byId("earlier-trouble").onclick = () => toTrouble(-1);
byId("later-trouble").onclick = () => toTrouble(1);
byId("theme").onclick = switchTheme;
byId("level").onchange = ({ target }) => show({ level: Number(target.value) });
byId("qp").onchange = ({ target }) => show({ qp: Number(target.value) });
byId("find").onkeydown = onFindKey;
byId("rows").onclick = onRowClick;
byId("map").onclick = onMapClick;
byId("pools").onclick = onPlotClick;
document.onkeydown = onKey;
scroller.onscroll = draw;

fillHeader();
rebuild(firstTrouble());
jump(view.selected);
new ResizeObserver(fit).observe(scroller);
scroller.focus();
document.body.dataset.ready = "";
