// The totals, the chart and the breakdowns of the runs that match the filters.
const TOP_GROUPS = 6, MOST_BARS = 120;
// For each period, how much of an ISO time names it.
const PERIODS = { hour: 13, day: 10, month: 7, year: 4 };
const MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split(" ");
const CONCERNS = {
  any: "any reason", over_budget: "over budget", passed_cap: "passed its cap", killed: "killed",
  shared_budget: "shared budget", unknown_cost: "unknown cost", cost_mismatch: "cost mismatch",
};
// What runs can be filtered and grouped by. Each gives a run's values, of which there may be several.
const KEYS = new Map([
  ["agent", (run) => [run.agent]],
  ["model", (run) => run.models.map(({ name }) => name)],
  ["work-item", (run) => [run.workItem]],
  ["outcome", (run) => [run.outcome]],
  ["attention", (run) => (run.why ? ["any", ...Object.keys(run.concerns)] : [])],
  ["cost", (run) => ["reported", "estimated", "unknown"].filter((kind) => run[kind])],
  ...Object.entries(PERIODS).map(([name, length]) => [name, (run) => [run.started.slice(0, length)]]),
]);

function valuesOf(key) {
  if (!key.startsWith("label:")) return KEYS.get(key);
  const label = key.slice("label:".length);
  return (run) => [(Object.hasOwn(run.labels, label) && run.labels[label]) || NONE];
}
const keyName = (key) => (key.startsWith("label:") ? key.replace(":", " ") : key.replace("-", " "));
const valueName = (key, value) =>
  key === "work-item" ? shortWorkItem(value) : (key === "attention" && Object.hasOwn(CONCERNS, value) && CONCERNS[value]) || value;

class Total {
  runs = 0; reported = 0; estimated = 0; unknown = 0; input = 0; cached = 0;

  // A part is a run, a model's share of a run, or another total.
  add(part) {
    this.runs += part.runs ?? 1;
    this.reported += part.reported;
    this.estimated += part.estimated;
    this.unknown += part.unknown;
    this.input += part.input;
    this.cached += part.cached;
    return this;
  }
  get spend() { return this.reported + this.estimated; }
  text(money = dollars) { return money(this.spend, this.unknown && "unknown"); }
}
const totalOf = (parts) => parts.reduce((total, part) => total.add(part), new Total());

// Costliest first. A run that used several models is in the group of each, with that model's share.
function groupsOf(runs, keys) {
  const groups = new Map(), readers = keys.map(valuesOf), byModel = keys.includes("model");
  for (const run of runs) {
    for (const part of byModel ? run.models : [run]) {
      const values = keys.map((key, place) => (key === "model" ? part.name : readers[place](run)[0]));
      const id = values.length > 1 ? JSON.stringify(values) : values[0];
      if (!groups.has(id)) groups.set(id, Object.assign(new Total(), { values }));
      groups.get(id).add(part);
    }
  }
  return [...groups.values()].sort((one, other) => other.spend - one.spend);
}

function tiles(runs) {
  const total = totalOf(runs), outcomes = groupsOf(runs, ["outcome"]), model = view.get("model");
  const share = model && groupsOf(runs, ["model"]).find(({ values }) => values[0] === model);
  const spend = element("b", "", runs.length ? total.text() : "-");
  spend.id = "spend";
  const tile = (title, key, figure, note, filter) => filterLink(filter, "card",
    element("h2", "", key && element("i", `key ${key}`), title), element("b", "", figure), element("p", "", note));
  const unconfirmed = runs.reduce((sum, run) => sum + run.unconfirmed, 0);
  const overBudget = runs.filter((run) => run.concerns.over_budget).length;
  return [
    element("div", "card", element("h2", "", "Spend"), spend,
      element("p", "", outcomes.map((each) => `${count(each.runs)} ${each.values[0]}`).join(", ") || "no runs"),
      share && element("p", "", `${share.text()} of it on ${model}`)),
    tile("Reported", "reported", total.reported ? dollars(total.reported) : "-", "by the agents", { cost: "reported" }),
    tile("Estimated", "estimated", total.estimated ? dollars(total.estimated) : "-", "priced from tokens", { cost: "estimated" }),
    tile("Unknown cost", "unknown", plural(total.unknown, "run"),
      unconfirmed ? `up to ${dollars(unconfirmed)} is unconfirmed` : total.unknown ? "not fully counted" : "all spend is counted", { cost: "unknown" }),
    tile("Over budget", "", plural(overBudget, "run"), "refused a retry", { attention: "over_budget" }),
  ];
}

function stack(total, top, side) {
  return ["reported", "estimated"].filter((kind) => total[kind])
    .map((kind) => styled(element("i", kind), { [side]: `${(100 * total[kind]) / top}%` }));
}

// The shortest kind of period that gives few enough bars, and each one from the first run to the last.
function periodsOf(runs) {
  const first = runs.reduce((least, { started }) => (started < least ? started : least), "9");
  const last = runs.reduce((most, { started }) => (started > most ? started : most), "");
  for (const [period, length] of Object.entries(PERIODS)) {
    const names = [], most = { hour: 36, year: 10_000 }[period] ?? MOST_BARS;
    const unit = { hour: "Hours", day: "Date", month: "Month", year: "FullYear" }[period];
    const time = new Date(first.slice(0, length) + "0000-01-01T00:00:00Z".slice(length));
    while (names.length < most) {
      names.push(time.toISOString().slice(0, length));
      if (names.at(-1) === last.slice(0, length)) return [period, names];
      time[`setUTC${unit}`](time[`getUTC${unit}`]() + 1);
    }
  }
}

function axisMarks(highest) {
  const least = Math.max(highest, 0.004) / 4, size = 10 ** Math.floor(Math.log10(least));
  const step = size * [1, 2, 5, 10, 20].find((times) => size * times >= least);
  return Array.from({ length: Math.max(1, Math.ceil(highest / step)) + 1 }, (_, place) => step * place);
}

function chart(runs) {
  const [period, names] = periodsOf(runs), groups = groupsOf(runs, [period]);
  const totals = new Map(groups.map((group) => [group.values[0], group]));
  const marks = axisMarks(groups[0].spend), top = marks.at(-1), axis = moneyFor(marks);
  const every = Math.ceil(names.length / 6);
  const bars = names.map((name, place) => {
    const total = totals.get(name) ?? new Total();
    const bar = filterLink({ [period]: name }, "bar", ...stack(total, top, "height"),
      total.unknown && element("i", "key unknown"));
    bar.title = bar.ariaLabel = `${name}: ${total.text()}, ${plural(total.runs, "run")}`;
    bar.tabIndex = -1; // the table below has the same links
    const day = `${MONTHS[name.slice(5, 7) - 1]} ${Number(name.slice(8, 10))}`;
    const label = { hour: `${day}, ${name.slice(11)}:00`, day }[period] ?? name;
    if (place % every === 0) bar.append(element("span", (place / every) % 2 ? "minor" : "", label));
    return bar;
  });
  const lines = marks.map((mark) =>
    styled(element("div", "mark", element("span", "", mark && axis(mark))), { bottom: `${(100 * mark) / top}%` }));
  const amounts = element("details", "", element("summary", "", `Amounts by ${period}`),
    groupTable([period], names.map((name) => totals.get(name)).filter(Boolean), Infinity));
  amounts.open = Boolean(document.querySelector("#chart details[open]"));
  return [element("h2", "", `Spend by ${period}`), element("div", "chart", ...lines, ...bars), amounts];
}

function spendCells(groups) {
  const money = moneyFor(groups.map(({ spend }) => spend));
  const top = groups.reduce((most, { spend }) => Math.max(most, spend), 0);
  return (total) => [total.values ? stack(total, top, "width") : [], plural(total.runs, "run"), total.text(money)];
}

const cacheCells = () => ({ cached, input }) => [
  [styled(element("i", "cached"), { width: `${(100 * cached) / input}%` })],
  `${input.toLocaleString("en", { notation: "compact" })} tokens`,
  `${Math.round((100 * cached) / input)}%`,
];

function groupTable(keys, groups, most, cellsFor = spendCells) {
  const setting = `rows-${keys}`, cells = cellsFor(groups);
  most = Number(view.get(setting)) || most;
  const shown = groups.length > most + 1 ? groups.slice(0, most) : groups;
  const row = (total, link) => {
    const [meter, size, figure] = cells(total);
    return clickable(link, element("tr", "", element("th", "", link),
      element("td", "", element("div", "meter", ...meter)),
      element("td", "figure quiet", size), element("td", "figure", figure)));
  };
  const rows = shown.map((total) => {
    const filter = Object.fromEntries(keys.map((key, place) => [key, total.values[place]]));
    return row(total, filterLink(filter, "", keys.map((key) => valueName(key, filter[key])).join(", ")));
  });
  if (shown !== groups) {
    const others = groups.slice(most);
    rows.push(row(totalOf(others), link({ [setting]: most + 200 }, "more", `Show ${count(others.length)} others`)));
  }
  return element("table", "groups", ...rows);
}

function breakdowns(runs, groupings) {
  const cards = groupings.map((keys) => element("div", "card",
    element("h2", "", `By ${keys.map(keyName).join(" and ")}`), groupTable(keys, groupsOf(runs, keys), TOP_GROUPS)));
  const cache = groupsOf(runs, ["agent", "model"]).filter(({ input }) => input);
  if (!cache.length) return cards;
  return [...cards, element("div", "card", element("h2", "", "Input read from the cache"),
    groupTable(["agent", "model"], cache, TOP_GROUPS, cacheCells))];
}

// `runs` are in the file's order, which has the most urgent first.
function attention(runs) {
  const flagged = runs.filter((run) => run.why), top = flagged.slice(0, 5);
  if (!flagged.length) return [];
  const money = moneyFor(top.map(({ spend }) => spend));
  const reasons = Object.entries(CONCERNS).map(([kind, name]) => {
    const number = flagged.filter((run) => run.concerns[kind]).length;
    return number && filterLink({ attention: kind }, "chip", `${name}: ${count(number)}`);
  });
  const rows = top.map((run) => {
    const open = link({ run: run.id }, "opens", run.id);
    return clickable(open, element("tr", "", element("th", "", open), element("td", "", run.agent),
      element("td", "", shortWorkItem(run.workItem)), element("td", "", run.why),
      element("td", "figure", money(run.spend, run.source))));
  });
  return [
    element("h2", "", "Needs attention: ", filterLink({ attention: "any" }, "", plural(flagged.length, "run"))),
    element("div", "reasons", ...reasons), element("table", "", ...rows),
  ];
}
