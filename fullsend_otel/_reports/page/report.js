"use strict";
// Every name is other people's text, so nothing here parses HTML.
const runs = JSON.parse(document.getElementById("data").textContent);
const [table, search, outcome, onlyAttention, count, more] =
  ["runs", "search", "outcome", "only-attention", "count", "more"]
    .map((id) => document.getElementById(id));
const headers = [...table.tHead.rows[0].cells];
const PAGE = 50;
const collator = new Intl.Collator(undefined, { numeric: true });
const opened = new Set();
let column = 0, descending = true, limit = PAGE;

for (const run of runs) {
  const texts = [...run.cells.map(([text]) => text), ...run.facts.map(([, text]) => text)];
  run.text = texts.join("\n").toLowerCase();
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function svg(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function climbRow({ climb, cap, spend }) {
  const top = 1.1 * Math.max(cap ? cap[0] : 0, ...climb.map(([, usd]) => usd)) || 1;
  const line = `M0 100${climb.map(([x, usd]) => `H${x}V${100 - (100 * usd) / top}`).join("")}H100`;
  const plot = element("div", "climb");
  if (climb.length) {
    plot.append(svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
      svg("path", { class: "area", d: `${line}V100Z` }), svg("path", { class: "line", d: line })));
  }
  if (cap) {
    const mark = plot.appendChild(element("div", "cap", `cap ${cap[1]}`));
    mark.style.bottom = `${(100 * cap[0]) / top}%`;
  }
  return element("div", "step", element("b", "", "Spend"), plot, element("span"), element("b", "figure", spend));
}

function stepRow([depth, kind, title, start, end, time, cost, notes, failed]) {
  const name = element("span", "", title), bar = element("i", failed ? "failed" : "");
  name.style.paddingLeft = `${14 * depth}px`;
  bar.dataset.kind = kind;
  Object.assign(bar.style, { left: `${start}%`, width: `${end - start}%` });
  const row = element("div", "step", name, element("div", "lane", bar),
    element("span", "figure quiet", time), element("span", "figure", cost));
  row.title = notes ? `${title}: ${notes}` : title;
  return row;
}

function detailRow({ facts, waterfall }) {
  const terms = facts.flatMap(([name, text]) => [element("dt", "", name), element("dd", "", text)]);
  const cell = element("td", "", element("dl", "", ...terms));
  cell.colSpan = headers.length;
  if (waterfall) cell.append(climbRow(waterfall), ...waterfall.steps.map(stepRow));
  else cell.append(element("p", "", "This run has no trace to draw."));
  if (waterfall?.omitted) {
    cell.append(element("p", "", `${waterfall.omitted} cheaper steps are left out; fullsend-otel show has all.`));
  }
  return element("tr", "detail", cell);
}

function rowsOf(run) {
  const toggle = element("button", "", run.cells[0][0]);
  const row = element("tr", "run", ...run.cells.map(([text], place) => {
    const cell = element("td", headers[place].className, place ? text : toggle);
    cell.title = text;
    return cell;
  }));
  Object.assign(row.dataset, { id: run.id, outcome: run.outcome });
  toggle.ariaExpanded = opened.has(run);
  row.onclick = () => {
    if (opened.delete(run)) row.nextSibling.remove();
    else { opened.add(run); row.after(detailRow(run)); }
    toggle.ariaExpanded = opened.has(run);
  };
  return opened.has(run) ? [row, detailRow(run)] : [row];
}

function compare(one, other) {
  const [a, b] = [one, other].map((run) => run.cells[column].at(-1));
  return (descending ? -1 : 1) * (typeof a === "number" ? a - b : collator.compare(a, b));
}

function draw() {
  const words = search.value.toLowerCase().split(/\s+/);
  const matches = runs.filter((run) =>
    (!outcome.value || run.outcome === outcome.value)
    && (!onlyAttention.checked || run.attention)
    && words.every((word) => run.text.includes(word))).sort(compare);
  table.tBodies[0].replaceChildren(...matches.slice(0, limit).flatMap(rowsOf));
  count.textContent = `${matches.length.toLocaleString("en")} of ${runs.length.toLocaleString("en")}`;
  more.hidden = matches.length <= limit;
  headers.forEach((header, place) => {
    header.ariaSort = place !== column ? null : descending ? "descending" : "ascending";
  });
}

// A link to #RUN_ID opens that run.
function follow(hash) {
  const run = runs.find(({ id }) => `#${encodeURIComponent(id)}` === hash);
  if (!run) return;
  [search.value, outcome.value, onlyAttention.checked] = [run.id, "", false];
  opened.add(run);
  draw();
  search.scrollIntoView();
}

headers.forEach((header, place) => header.onclick = () => {
  descending = place === column ? !descending : typeof runs[0].cells[place].at(-1) === "number";
  column = place;
  draw();
});
for (const filter of [search, outcome, onlyAttention]) filter.oninput = () => { limit = PAGE; draw(); };
for (const link of document.querySelectorAll("#attention a")) link.onclick = () => follow(link.hash);
more.onclick = () => { limit *= 2; draw(); };
draw();
follow(location.hash);
