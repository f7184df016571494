// The address says what the page shows. A control only changes the address, and `draw` follows it.
const PAGE = 50, MOST_LABELS = 4;
const allRuns = JSON.parse(byId("data").textContent).map(readRun);
const collator = new Intl.Collator(undefined, { numeric: true });
let view, drawnFigures;

function readAddress() {
  const hash = location.hash.slice(1);
  return new URLSearchParams(!hash || hash.includes("=") ? hash : `run=${hash}`);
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

function link(changes, className, ...children) {
  const made = element("a", className, ...children);
  made.href = addressWith(changes);
  // The open run and the sort can change while this link stays on the page.
  made.onpointerdown = made.onfocus = () => { made.href = addressWith(changes); };
  made.onclick = (event) => {
    event.stopPropagation();
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    const [section, top] = [made.closest("[id]").id, made.getBoundingClientRect().top];
    const runId = made.closest(".run")?.dataset.id;
    go(addressWith(changes));
    if (made.classList.contains("opens")) return showOpenRun();
    // The link has been drawn anew, so the keyboard's place and the reader's go to its successor.
    const twins = [...byId(section).querySelectorAll("a")];
    const twin = twins.find((each) =>
      runId ? each.closest(".run")?.dataset.id === runId : each.textContent === made.textContent);
    (twin ?? twins[0])?.focus({ preventScroll: true });
    if (runId && twin) scrollBy(0, twin.getBoundingClientRect().top - top);
  };
  return made;
}

// A click sets these filters or, if they are set already, removes them.
function filterLink(filter, className, ...children) {
  const isSet = Object.entries(filter).every(([key, value]) => view.get(key) === value);
  const changes = isSet ? Object.fromEntries(Object.keys(filter).map((key) => [key, null])) : filter;
  const made = link({ ...changes, run: null, rows: null }, className, ...children);
  if (isSet) made.ariaCurrent = true;
  return made;
}

function clickable(link, row) {
  row.classList.add("clickable");
  row.onclick = () => getSelection().isCollapsed && link.click();
  return row;
}

// Every word must be in a run's names. A number matches whole, so that #2 does not find #20.
function searchFor(text) {
  const words = text.toLowerCase().split(/\s+/).filter(Boolean).map((word) => {
    const escaped = word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
    return [word, new RegExp(`${/^\d/.test(word) ? "(?<!\\d)" : ""}${escaped}${/\d$/.test(word) ? "(?!\\d)" : ""}`)];
  });
  return (run) => words.every(([word, pattern]) => {
    run.names ??= [run.agent, run.workItem, shortWorkItem(run.workItem), run.stopped, ...labelsOf(run),
      ...run.models.map(({ name }) => name)].join("\n").toLowerCase();
    return pattern.test(run.names) || (word.length > 5 && `${run.id} ${run.trace}`.includes(word));
  });
}

function groupings() {
  const asked = JSON.parse(document.querySelector("main").dataset.by), uses = new Map();
  for (const run of allRuns) for (const key of Object.keys(run.labels)) uses.set(key, (uses.get(key) ?? 0) + 1);
  const labels = [...uses].sort(([, one], [, other]) => other - one).slice(0, MOST_LABELS);
  const usual = ["agent", "model", "work-item", "outcome", ...labels.map(([key]) => `label:${key}`)];
  return [...new Map([...asked, ...usual.map((key) => [key])].map((keys) => [`${keys}`, keys])).values()];
}
const GROUPINGS = groupings();

function fill(id, children) {
  byId(id).replaceChildren(...children);
  byId(id).hidden = !children.length;
}

function drawControls(filters) {
  byId("search").value = view.get("q") ?? "";
  byId("outcome").value = view.get("outcome") ?? "";
  byId("only-attention").checked = view.has("attention");
  const chips = filters.map(([key, value]) => filterLink({ [key]: value }, "chip",
    `${key === "q" ? "text" : keyName(key)}: ${valueName(key, value)} ×`));
  const clear = Object.fromEntries([...view.keys()].map((key) => [key, null]));
  fill("chips", chips.length ? [...chips, link(clear, "clear", "Clear all")] : []);
}

function drawFigures(runs) {
  fill("tiles", tiles(runs));
  fill("chart", runs.length ? chart(runs) : []);
  fill("breakdowns", runs.length ? breakdowns(runs, GROUPINGS) : []);
  fill("attention", attention(runs));
  const agents = new Set(runs.map(({ agent }) => agent));
  byId("advice").hidden = !runs.length;
  for (const row of document.querySelectorAll("#advice [data-agent]")) {
    const { agent } = row.dataset, name = filterLink({ agent }, "", agent);
    clickable(name, row).cells[0].replaceChildren(name);
    row.hidden = !agents.has(agent);
  }
}

function drawList(runs) {
  const [, sign, asked] = (view.get("sort") ?? "").match(/^(-?)(.*)/);
  const [sortedBy, descending] = Object.hasOwn(COLUMNS, asked) ? [asked, Boolean(sign)] : ["started", true];
  const sorted = runs.map((run) => [COLUMNS[sortedBy].value(run), run])
    .sort(([a, one], [b, other]) => (descending ? -1 : 1)
      * ((typeof a === "number" ? a - b : collator.compare(a, b)) || (one.started < other.started ? -1 : 1)));
  const shown = sorted.slice(0, Number(view.get("rows")) || PAGE).map(([, run]) => run), listed = shown.length;
  byId("more").hidden = listed === runs.length;
  byId("more").onclick = () => go(addressWith({ rows: 2 * listed }), true);
  const total = totalOf(runs).text(), some = listed < runs.length ? `; the first ${count(listed)} are listed` : "";
  byId("count").textContent = `${count(runs.length)} of ${count(allRuns.length)}${runs.length ? `, ${total}` : ""}${some}`;

  const id = view.get("run"), open = id && allRuns.find((run) => run.id === id);
  if (open && !shown.includes(open)) shown.unshift(open);
  fill("notice", id && !open ? [visible(`This report has no run with the id ${id}.`)]
    : open && !runs.includes(open) ? ["The open run does not match the filters, and is not in the totals."]
    : runs.length ? [] : ["No run matches the filters."]);
  byId("runs").tBodies[0].replaceChildren(...runRows(shown, open));
  for (const [name, { heading, value }] of Object.entries(COLUMNS)) {
    const down = name === sortedBy ? !descending : typeof value(allRuns[0]) === "number";
    heading.ariaSort = name !== sortedBy ? null : descending ? "descending" : "ascending";
    heading.onclick = () => go(addressWith({ sort: `${down ? "-" : ""}${name}` }));
  }
}

function draw() {
  view = readAddress();
  const filters = [...view].filter(([key, value]) => value && (key === "q" || valuesOf(key)));
  const tests = filters.map(([key, value]) => {
    const values = valuesOf(key);
    return values ? (run) => values(run).includes(value) : searchFor(value);
  });
  const runs = allRuns.filter((run) => tests.every((test) => test(run)));
  drawControls(filters);
  // Opening a run or sorting changes no figure, and adding up 100,000 runs takes a moment.
  const figures = addressWith({ run: null, sort: null, rows: null });
  if (figures !== drawnFigures) drawFigures(runs);
  drawnFigures = figures;
  drawList(runs);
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
byId("outcome").oninput = ({ target }) => filterBy({ outcome: target.value });
byId("only-attention").oninput = ({ target }) => filterBy({ attention: target.checked && "any" });
for (const column of Object.values(COLUMNS)) {
  column.heading = element("th", column.figure && "figure", element("button", "", column.title));
  byId("runs").tHead.rows[0].append(column.heading);
}
document.querySelector(".without-script").remove();
document.querySelector(".filters").hidden = byId("list").hidden = false;
addEventListener("popstate", followAddress);
followAddress();
