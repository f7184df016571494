// The address says what the page shows. A control only changes the address, and `draw` follows it.
const PAGE = 50;
// The filters that have a field of the same name.
const FIELDS = ["outcome", "checked", "from", "to"];
const JUMPS = { savings: "Savings", costliest: "Costliest runs", attention: "Needs attention", chart: "Breakdowns", list: "All runs" };
const allRuns = JSON.parse(byId("data").textContent).map(readRun);
const workItemName = workItemNames(allRuns.map(({ workItem }) => workItem));
const resumedBy = new Map(allRuns.filter((run) => run.resumedBy).map((run) => [run.id, run.resumedBy]));
const collator = new Intl.Collator(undefined, { numeric: true });
let view, drawnFigures;

const isSetting = (key) => /^(run|sort|labels|rows(-.*)?)$/s.test(key);
const isOfTime = (key) => key === "from" || key === "to" || isPeriod(key);

// Gives the test that a run must pass for a filter, or nothing if there is no such filter.
function testFor(key, value) {
  if (key === "q") return searchFor(value);
  if (key === "from" || key === "to") {
    const start = /^\d{4}-\d\d-\d\d$/.test(value) ? Date.parse(value) : NaN;
    if (Number.isNaN(start) || dayName(start) !== value) return null;
    return key === "from" ? (run) => run.time >= start : (run) => run.time < start + DAY;
  }
  const values = valuesOf(key);
  return values && ((run) => values(run).includes(value));
}

function readAddress() {
  const hash = location.hash.slice(1);
  const settings = [...new URLSearchParams(!hash || hash.includes("=") ? hash : `run=${hash}`)];
  // A label may go by its bare name, as in #team=web.
  const isLabel = (key) => !isSetting(key) && !isOfTime(key) && !testFor(key, "") && allRuns.some(({ labels }) => Object.hasOwn(labels, key));
  return new URLSearchParams(settings.map(([key, value]) => [isLabel(key) ? `label:${key}` : key, value]));
}

// The present address with some settings changed. An empty value removes one.
function addressWith(changes) {
  const next = new URLSearchParams(view);
  for (const [name, value] of Object.entries(changes)) value ? next.set(name, value) : next.delete(name);
  return `#${next}`;
}

function go(address, replace = false) {
  history[replace ? "replaceState" : "pushState"](null, "", address);
  draw();
}

// Links are drawn anew, so the keyboard's place and the reader's go to the new one with the same key.
function redraw(control, address) {
  const section = control.closest("[id]"), top = (each) => each.getBoundingClientRect().top;
  const [controlTop, sectionTop] = [control, section].map(top);
  go(address);
  if (control.classList.contains("opens")) return showOpenRun();
  if (control.classList.contains("lists")) return jumpTo("list");
  const links = [...section.querySelectorAll("a")], twin = links.find((each) => each.dataset.key === control.dataset.key);
  if (section.id !== "chips") scrollBy(0, twin ? top(twin) - controlTop : top(section) - sectionTop);
  (twin ?? links[0] ?? byId("search")).focus({ preventScroll: !twin || section.id === "chips" });
}

function jumpTo(id) {
  byId(id).scrollIntoView();
  byId(id).querySelector("a")?.focus({ preventScroll: true });
}

function link(changes, className, ...children) {
  const made = element("a", className, ...children);
  made.href = addressWith(changes);
  // The open run and the sort can change while this link stays on the page.
  made.onpointerdown = made.onfocus = () => { made.href = addressWith(changes); };
  made.onclick = (event) => {
    event.stopPropagation();
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    redraw(made, addressWith(changes));
  };
  return made;
}

// A click sets these filters or, if they are set already, removes them.
function filterLink(filter, className, ...children) {
  const isSet = Object.entries(filter).every(([key, value]) => view.get(key) === value);
  const changes = isSet ? Object.fromEntries(Object.keys(filter).map((key) => [key, null])) : filter;
  const made = link({ ...changes, run: null, rows: null }, className, ...children);
  if (isSet) made.ariaCurrent = true;
  made.dataset.key = JSON.stringify(filter);
  return made;
}

function clickable(link, row) {
  row.classList.add("clickable");
  row.onclick = () => getSelection().isCollapsed && link.click();
  return row;
}

// Every word must be in a run's names. A number matches whole, so that #2 does not find #20. By
// itself it is a work item's number or a label's value, and not a part of a model's name.
function searchFor(text) {
  const words = text.toLowerCase().split(/\s+/).filter(Boolean).map((word) => {
    const escaped = word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
    const pattern = /^\d+$/.test(word) ? `(^|[#!/=-])${word}/?$`
      : `${/^\d/.test(word) ? "(?<!\\d)" : ""}${escaped}${/\d$/.test(word) ? "(?!\\d)" : ""}`;
    return [word, new RegExp(pattern, "m")];
  });
  const lines = (...names) => names.join("\n").toLowerCase();
  return (run) => words.every(([word, pattern]) => {
    run.own ??= lines(run.workItem, shortWorkItem(run.workItem), ...labelsOf(run));
    run.names ??= lines(run.own, run.agent, run.stopped, run.why, ...run.models.flatMap(({ model, provider }) => [model, provider]));
    return pattern.test(/^\d+$/.test(word) ? run.own : run.names) || (word.length > 5 && `${run.id} ${run.trace}`.includes(word));
  });
}

// Those that always show, and then the other labels, the most used first.
function groupings() {
  const asked = SETTINGS.by, uses = new Map();
  for (const run of allRuns) for (const key of Object.keys(run.labels)) uses.set(key, (uses.get(key) ?? 0) + 1);
  const providers = new Set(allRuns.flatMap(valuesOf("provider")).filter((name) => name !== NONE));
  const usual = ["agent", "model", ...(providers.size > 1 ? ["provider"] : []), "work-item", "outcome"];
  const first = new Map([...asked, ...usual.map((key) => [key])].map((keys) => [`${keys}`, keys]));
  const labels = [...uses].sort(([, one], [, other]) => other - one).map(([key]) => [`label:${key}`]);
  return { first: [...first.values()], labels: labels.filter((keys) => !first.has(`${keys}`)) };
}
const GROUPINGS = groupings();

function fill(id, children) {
  byId(id).replaceChildren(...children);
  byId(id).hidden = !children.length;
}

function drawControls(filters) {
  byId("search").value = view.get("q") ?? "";
  for (const key of FIELDS) {
    const value = filters.find(([name]) => name === key)?.[1] ?? "";
    // A date that is being typed must not be set anew.
    if (byId(key).value !== value) byId(key).value = value;
  }
  byId("only-attention").checked = view.has("attention");
  const chips = filters.map(([key, value]) => filterLink({ [key]: value }, "chip",
    `${key === "q" ? "text" : keyName(key)}: ${valueName(key, value)} ×`));
  const clear = Object.fromEntries([...view.keys()].map((key) => [key, null]));
  fill("chips", chips.length ? [...chips, link(clear, "clear", "Clear all")] : []);
  // So that nothing which gets the focus is under the filters.
  document.documentElement.style.setProperty("--filters", `${document.querySelector(".filters").offsetHeight}px`);
}

function drawFigures(runs) {
  fill("savings", savings(runs));
  fill("tiles", tiles(runs));
  fill("chart", runs.length ? chart(runs) : []);
  fill("breakdowns", runs.length ? breakdowns(runs, GROUPINGS) : []);
  fill("costliest", costliest(runs));
  fill("attention", attention(runs));
  const agents = new Set(runs.map(({ agent }) => agent));
  byId("advice").hidden = !runs.length;
  for (const row of document.querySelectorAll("#advice [data-agent]")) {
    const { agent } = row.dataset, name = filterLink({ agent }, "", agent);
    clickable(name, row).cells[0].replaceChildren(name);
    row.hidden = !agents.has(agent);
  }
  const resumed = new Set(runs.flatMap((run) => (run.jobTotal ? idsFrom(run) : [])));
  for (const row of document.querySelectorAll("#advice [data-run]")) {
    const open = link({ run: row.dataset.run }, "opens", row.dataset.run);
    clickable(open, row).cells[0].replaceChildren(open);
    row.hidden = !resumed.has(row.dataset.run);
  }
  for (const card of byId("advice").children) card.hidden = !card.querySelector("tbody tr:not([hidden])");
  fill("jumps", Object.entries(JUMPS).filter(([id]) => !byId(id).hidden)
    .map(([id, name]) => Object.assign(element("button", "more", name), { onclick: () => jumpTo(id) })));
}

// A run's id, and those of the runs that went on from it.
function idsFrom(run) {
  const ids = new Set([run.id]);
  for (const id of ids) if (resumedBy.has(id)) ids.add(resumedBy.get(id));
  return [...ids];
}

function drawList(runs, unknown) {
  const [, sign, asked] = (view.get("sort") ?? "").match(/^(-?)(.*)/);
  const [sortedBy, descending] = Object.hasOwn(COLUMNS, asked) ? [asked, Boolean(sign)] : ["started", true];
  const sorted = runs.map((run) => [COLUMNS[sortedBy].value(run), run])
    .sort(([a, one], [b, other]) => (descending ? -1 : 1)
      * ((typeof a === "number" ? a - b : collator.compare(a, b)) || (one.started < other.started ? -1 : 1)));
  const shown = sorted.slice(0, Number(view.get("rows")) || PAGE).map(([, run]) => run), listed = shown.length;
  byId("more").hidden = listed === runs.length;
  byId("more").onclick = () => {
    go(addressWith({ rows: 2 * listed }), true);
    [...document.querySelectorAll(".run")].find((row) => row.dataset.id === sorted[listed][1].id).querySelector("a").focus();
  };
  const total = totalOf(runs).text, some = listed < runs.length ? `; the first ${count(listed)} are listed` : "";
  byId("count").textContent = `${count(runs.length)} of ${count(allRuns.length)}${runs.length ? `, ${total}` : ""}${some}`;

  const id = view.get("run"), open = id && [...runs, ...allRuns].find((run) => run.id === id);
  if (open && !shown.includes(open)) shown.unshift(open);
  const notices = unknown.map(([key, value]) => `“${key}=${value}” is not a filter of this page, and is ignored.`);
  if (id && !open) notices.push(`This report has no run with the id ${id}.`);
  else if (open && !runs.includes(open)) notices.push("The open run does not match the filters, and is not in the totals.");
  else if (!runs.length) notices.push("No run matches the filters.");
  fill("notice", notices.length ? [visible(notices.join(" "))] : []);
  byId("runs").tBodies[0].replaceChildren(...runRows(shown, open));
  for (const [name, { heading, value }] of Object.entries(COLUMNS)) {
    const down = name === sortedBy ? !descending : typeof value(allRuns[0]) === "number";
    heading.ariaSort = name !== sortedBy ? null : descending ? "descending" : "ascending";
    heading.onclick = () => go(addressWith({ sort: `${down ? "-" : ""}${name}` }));
  }
}

function draw() {
  view = readAddress();
  const given = [...view].filter(([key, value]) => value && !isSetting(key));
  const filters = given.filter((each) => testFor(...each)), timeless = filters.filter(([key]) => !isOfTime(key));
  const passing = (runs, some) => some.reduce((left, each) => left.filter(testFor(...each)), runs);
  const matching = passing(allRuns, timeless);
  const atAnyTime = partFilters().length ? matching.map(partOf).filter(Boolean) : matching;
  const runs = passing(atAnyTime, filters.filter(([key]) => isOfTime(key)));
  drawControls(filters);
  // Opening a run or sorting changes no figure, and adding up 100,000 runs takes a moment.
  const figures = addressWith({ run: null, sort: null, rows: null });
  if (figures !== drawnFigures) {
    fill("outlook", atAnyTime.length ? outlook(atAnyTime, timeless.length > 0) : []);
    drawFigures(runs);
  }
  drawnFigures = figures;
  drawList(runs, given.filter((each) => !filters.includes(each)));
}

function showOpenRun() {
  const row = document.querySelector(".run:has(+ .detail)");
  (row ?? byId("notice")).scrollIntoView({ block: row ? "start" : "center" });
  row?.querySelector("a").focus({ preventScroll: true });
}

function followAddress() {
  draw();
  if (view.has("run")) showOpenRun();
}

const filterBy = (changes, replace) => go(addressWith({ ...changes, run: null, rows: null }), replace);
// Typing makes one step for Back, and not one for each letter.
byId("search").oninput = ({ target }) => filterBy({ q: target.value }, view.has("q") && Boolean(target.value));
for (const key of FIELDS) byId(key).oninput = ({ target }) => filterBy({ [key]: target.value }, target.type === "date" && view.has(key));
byId("only-attention").oninput = ({ target }) => filterBy({ attention: target.checked && "any" });
for (const column of Object.values(COLUMNS)) {
  column.heading = element("th", column.figure && "figure", element("button", "", column.title));
  byId("runs").tHead.rows[0].append(column.heading);
}
document.querySelector(".without-script").remove();
for (const cell of document.querySelectorAll('#advice [data-name="Work item"]')) cell.replaceChildren(workItemLabel(cell.textContent));
document.querySelector(".filters").hidden = byId("list").hidden = false;
addEventListener("popstate", followAddress);
followAddress();
