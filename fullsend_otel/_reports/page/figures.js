// The totals, the chart and the breakdowns of the runs that match the filters.
const TOP_GROUPS = 6, SHORT_LIST = 5, MOST_LABELS = 4, MOST_BARS = 120;
// For each period, how much of an ISO time names it.
const PERIODS = { hour: 13, day: 10, month: 7, year: 4 };
const MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split(" ");
const ENDINGS = { not_completed: "not completed", stopped_by_budget: "stopped by a budget" };
const CHECKS = { verified: "verified", unchecked: "not checked" };
const SAVINGS = Object.fromEntries(SETTINGS.savings);
const CONCERNS = {
  any: "any reason", over_budget: "over budget", cut_short: "cut short", passed_cap: "passed its cap", killed: "killed",
  shared_budget: "shared budget", unknown_cost: "unknown cost", cost_mismatch: "cost mismatch",
};
// A run may have several of these, each with a share of its spend.
const SHARED_OUT = ["model", "provider"];
// What runs can be filtered and grouped by. Each gives a run's values, of which there may be several.
const KEYS = new Map([
  ["agent", (run) => [run.agent]],
  ...SHARED_OUT.map((key) => [key, (run) => run.models.map((share) => share[key])]),
  ["work-item", (run) => [run.workItem]],
  ["outcome", (run) => [run.outcome]],
  ["checked", (run) => [run.checked]],
  ["saving", (run) => Object.keys(run.savings)],
  ["week", (run) => [weekName(run.time)]],
  ["ending", (run) => Object.keys(ENDINGS).filter((ending) => run[ending])],
  ["attention", (run) => (run.why ? ["any", ...Object.keys(run.concerns)] : [])],
  ["cost", (run) => ["reported", "estimated", "unknown"].filter((kind) => run[kind])],
  ...Object.entries(PERIODS).map(([name, length]) => [name, (run) => [run.started.slice(0, length)]]),
]);

const isPeriod = (key) => key === "week" || Object.hasOwn(PERIODS, key);

function valuesOf(key) {
  if (!key.startsWith("label:")) return KEYS.get(key);
  const label = key.slice("label:".length);
  return (run) => [(Object.hasOwn(run.labels, label) && run.labels[label]) || NONE];
}
const keyName = (key) => (key.startsWith("label:") ? key.replace(":", " ") : key.replace("-", " "));
function valueName(key, value) {
  if (key === "saving" && Object.hasOwn(SAVINGS, value)) return SAVINGS[value][0];
  const names = { attention: CONCERNS, ending: ENDINGS, checked: CHECKS }[key] ?? {};
  return key === "work-item" ? workItemName(value) : Object.hasOwn(names, value) ? names[value] : value;
}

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
  get text() { return dollars(this.spend, this.unknown && "unknown"); }
}
const totalOf = (parts) => parts.reduce((total, part) => total.add(part), new Total());

// The filters that pick a part of each run's spend.
const partFilters = () => [...SHARED_OUT, "cost"].filter((key) => view.get(key) && `${key}=${view.get(key)}` !== "cost=unknown");

// In words, how much of the runs' spend a subscription has paid for. Empty if none.
function planPart(runs) {
  const usd = runs.flatMap((run) => run.models).reduce((sum, share) => sum + Math.min(share.plan, share.reported + share.estimated), 0);
  return usd ? `${dollars(usd)} is paid by a subscription` : "";
}

// The run as if it had spent only that part. Nothing, if it has no such part.
function partOf(run) {
  const kind = view.get("cost"), other = { reported: "estimated", estimated: "reported" }[kind];
  const models = run.models
    .filter((share) => SHARED_OUT.every((key) => !view.get(key) || share[key] === view.get(key)) && (!kind || share[kind]))
    .map((share) => (other ? { ...share, [other]: 0, unknown: 0 } : share));
  const { reported, estimated, spend, unknown } = totalOf(models);
  const source = unknown ? "unknown" : estimated ? "estimated" : "reported";
  return models.length && { ...run, whole: run, models, reported, estimated, spend, source, unknown: Math.min(1, unknown) };
}

// In order of time, if that is a key, and then costliest first.
function groupsOf(runs, keys) {
  const groups = new Map(), readers = keys.map(valuesOf), byShare = keys.some((key) => SHARED_OUT.includes(key));
  for (const run of runs) {
    for (const part of byShare ? run.models : [run]) {
      const values = keys.map((key, place) => (SHARED_OUT.includes(key) ? part[key] : readers[place](run)[0]));
      const id = values.length > 1 ? JSON.stringify(values) : values[0];
      if (!groups.has(id)) groups.set(id, Object.assign(new Total(), { values }));
      const group = groups.get(id);
      group.add(group.last === run ? { ...part, runs: 0 } : part).last = run;
    }
  }
  const period = keys.findIndex(isPeriod);
  return [...groups.values()].sort((one, other) =>
    (period >= 0 && one.values[period].localeCompare(other.values[period])) || other.spend - one.spend);
}

function tiles(runs) {
  const total = totalOf(runs), outcomes = groupsOf(runs, ["outcome"]), parts = partFilters().map((key) => view.get(key));
  const spend = element("b", "", runs.length ? total.text : "-");
  spend.id = "spend";
  const tile = (title, key, figure, note, filter) => filterLink(filter, "card",
    element("h2", "", key && element("i", `key ${key}`), title), element("b", "", figure), element("p", "", note));
  const unconfirmed = runs.reduce((sum, run) => sum + run.unconfirmed, 0);
  const [incomplete, stopped] = Object.keys(ENDINGS).map((ending) => totalOf(runs.filter((run) => run[ending])));
  return [
    element("div", "card", element("h2", "", parts.length ? `Spend, only the part that is ${parts.join(", ")}` : "Spend"), spend,
      element("p", "", outcomes.map((each) => `${count(each.runs)} ${each.values[0]}`).join(", ") || "no runs"),
      planPart(runs) && element("p", "", planPart(runs))),
    tile("Reported", "reported", total.reported ? dollars(total.reported) : "-", "by the agents", { cost: "reported" }),
    tile("Estimated", "estimated", total.estimated ? dollars(total.estimated) : "-", "priced from tokens", { cost: "estimated" }),
    tile("Unknown cost", "unknown", plural(total.unknown, "run"),
      unconfirmed ? `up to ${dollars(unconfirmed)} is unconfirmed` : total.unknown ? "not fully counted" : "all spend is counted", { cost: "unknown" }),
    tile("Not completed", "", incomplete.runs ? dollars(incomplete.spend) : "-",
      `${incomplete.unknown ? "or more, " : ""}in ${plural(incomplete.runs, "run")}`, { ending: "not_completed" }),
    tile("Stopped by a budget", "", plural(stopped.runs, "run"), stopped.runs && `after ${stopped.text}`, { ending: "stopped_by_budget" }),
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
  const marks = axisMarks(Math.max(...groups.map(({ spend }) => spend))), top = marks.at(-1), axis = moneyForSteps(marks);
  const every = Math.ceil(names.length / 6);
  const bars = names.map((name, place) => {
    const total = totals.get(name) ?? new Total();
    const bar = filterLink({ [period]: name }, "bar", ...stack(total, top, "height"),
      total.unknown && element("i", "key unknown"));
    bar.title = bar.ariaLabel = `${name}: ${total.text}, ${plural(total.runs, "run")}`;
    bar.tabIndex = -1; // the table below has the same links
    const day = `${MONTHS[name.slice(5, 7) - 1]} ${Number(name.slice(8, 10))}`;
    const label = { hour: `${day}, ${name.slice(11)}:00`, day }[period] ?? name;
    if (place % every === 0) bar.append(element("span", (place / every) % 2 ? "minor" : "", label));
    return bar;
  });
  const lines = marks.map((mark) =>
    styled(element("div", "mark", element("span", "", mark && axis(mark))), { bottom: `${(100 * mark) / top}%` }));
  const amounts = element("details", "", element("summary", "", `Amounts by ${period}`),
    groupTable([period], groups, Infinity));
  amounts.open = Boolean(document.querySelector("#chart details[open]"));
  return [element("h2", "", `Spend by ${period}`), element("div", "chart", ...lines, ...bars), amounts];
}

function spendCells(groups) {
  const top = groups.reduce((most, { spend }) => Math.max(most, spend), 0);
  return (total) => [total.values ? stack(total, top, "width") : [], plural(total.runs, "run"), total.text];
}

const cacheCells = () => ({ cached, input }) => [
  [styled(element("i", "cached"), { width: `${(100 * cached) / input}%` })],
  `${compact(input)} tokens`,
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
  const linkTo = ({ values }) => filterLink(Object.fromEntries(keys.map((key, place) => [key, values[place]])),
    "", `${keys}` === "work-item" ? workItemLabel(values[0]) : keys.map((key, place) => valueName(key, values[place])).join(", "));
  const rows = shown.map((total) => row(total, linkTo(total)));
  if (shown !== groups) {
    const others = groups.slice(most), more = link({ [setting]: most + 200 }, "more", `Show ${count(others.length)} others`);
    more.dataset.key = linkTo(others[0]).dataset.key;
    rows.push(row(totalOf(others), more));
  }
  return element("table", "groups", ...rows);
}

function breakdowns(runs, groupings) {
  const card = (title, ...content) => element("div", "card", element("h2", "", title), ...content);
  const most = Number(view.get("labels")) || MOST_LABELS, hidden = groupings.labels.slice(most);
  const cards = [...groupings.first, ...groupings.labels.slice(0, most)]
    .map((keys) => card(`By ${keys.map(keyName).join(" and ")}`, groupTable(keys, groupsOf(runs, keys), TOP_GROUPS)));
  const cache = groupsOf(runs, ["agent", "model"]).filter(({ input }) => input);
  if (cache.length) cards.push(card("Input read from the cache", groupTable(["agent", "model"], cache, TOP_GROUPS, cacheCells)));
  if (hidden.length) {
    const more = link({ labels: most + 20 }, "more", `Show ${plural(hidden.length, "more label")}`);
    more.dataset.key = JSON.stringify({ [hidden[0]]: groupsOf(runs, hidden[0])[0].values[0] });
    cards.push(card("Other labels", more));
  }
  return cards;
}

function shortList(runs, remark) {
  return element("table", "", ...runs.map((run) => {
    const open = link({ run: run.id }, "opens", run.id);
    return clickable(open, element("tr", "", element("th", "", open), element("td", "", run.agent),
      element("td", "", workItemLabel(run.workItem)), element("td", "", remark(run)),
      element("td", "figure", dollars(run.spend, run.source), " ", ofTheWhole(run))));
  }));
}

function costliest(runs) {
  const top = runs.filter(({ spend }) => spend).sort((one, other) => other.spend - one.spend).slice(0, SHORT_LIST);
  return top.length ? [element("h2", "", "Costliest runs"), shortList(top, (run) => run.stopped)] : [];
}

// `runs` are in the file's order, which has the most urgent first.
function attention(runs) {
  const flagged = runs.filter((run) => run.why);
  if (!flagged.length) return [];
  const reasons = Object.entries(CONCERNS).map(([kind, name]) => {
    const number = flagged.filter((run) => run.concerns[kind]).length;
    return number && filterLink({ attention: kind }, "chip", `${name}: ${count(number)}`);
  });
  return [
    element("h2", "", "Needs attention: ", filterLink({ attention: "any" }, "", plural(flagged.length, "run"))),
    element("div", "reasons", ...reasons), shortList(flagged.slice(0, SHORT_LIST), (run) => run.why),
  ];
}
