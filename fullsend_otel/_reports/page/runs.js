// The list of runs, and the waterfall of the one that is open.
function readRun([names, ending, size, cost, unconfirmed, shares, steps, omitted]) {
  const [id, trace, started, agent, workItem, labels] = names;
  const [outcome, stopped, reason, next, concerns] = ending;
  const [iterations, seconds] = size, [reported, estimated, source, cap] = cost;
  const models = shares
    .map(([name, reported, estimated, unknown, input, cached]) =>
      ({ name: name || NONE, reported, estimated, unknown, input, cached }))
    .sort((one, other) => other.reported + other.estimated - one.reported - one.estimated);
  return {
    id, trace, started, agent: agent || NONE, workItem, labels, outcome, stopped, reason, next, concerns,
    iterations, seconds, reported, estimated, unconfirmed, source, cap, models, steps, omitted,
    why: Object.values(concerns).join("; "), spend: reported + estimated, unknown: Number(source === "unknown"),
    input: 0, cached: 0,
  };
}

const labelsOf = (run) => Object.entries(run.labels).map(([key, value]) => `${key}=${value}`);
const startOf = (run) => run.started.slice(0, 16).replace("T", " ");

// A column sorts by `value`, and shows that unless it has a `text`.
const COLUMNS = {
  started: { title: "Started", value: (run) => Date.parse(run.started), text: startOf },
  agent: { title: "Agent", value: (run) => run.agent },
  "work-item": { title: "Work item", value: (run) => shortWorkItem(run.workItem) },
  model: {
    title: "Model",
    value: ({ models }) => models[0].name + (models.length > 1 ? `\xa0+${models.length - 1}` : ""),
  },
  outcome: { title: "Outcome", value: (run) => run.stopped },
  iterations: { title: "Iterations", figure: true, value: (run) => run.iterations, text: (run) => count(run.iterations) },
  time: { title: "Time", figure: true, value: (run) => run.seconds ?? -1, text: (run) => duration(run.seconds) },
  spend: {
    title: "Spend", figure: true,
    value: (run) => run.spend || -run.unknown, text: (run, money) => money(run.spend, run.source),
  },
  cap: { title: "Cap", figure: true, value: (run) => run.cap, text: (run, money) => (run.cap ? money(run.cap) : "-") },
};

function runRows(runs, open) {
  const money = moneyFor(runs.flatMap(({ spend, cap }) => [spend, cap]));
  return runs.flatMap((run) => {
    const toggle = link({ run: run === open ? null : run.id }, "", startOf(run));
    toggle.ariaExpanded = run === open;
    const cells = Object.entries(COLUMNS).map(([name, { title, figure, value, text = value }]) => {
      const cell = element("td", `${name}${figure ? " figure" : ""}`, name === "started" ? toggle : text(run, money),
        name === "outcome" && run.why && element("small", "warning", run.why));
      cell.dataset.name = title;
      return cell;
    });
    const row = clickable(toggle, element("tr", "run", ...cells));
    Object.assign(row.dataset, { id: run.id, outcome: run.outcome });
    return run === open ? [row, detailRow(run)] : [row];
  });
}

function detailRow(run) {
  const both = run.reported && run.estimated;
  const facts = {
    Run: Object.assign(element("a", "", run.id), { href: `#${new URLSearchParams({ run: run.id })}` }),
    Agent: run.agent,
    "Work item": run.workItem !== "unknown" && run.workItem,
    Labels: labelsOf(run).join(", "),
    Outcome: run.stopped + (run.reason && `: ${run.reason}`),
    Spend: (run.unconfirmed ? `at least ${dollars(run.spend)}, and up to ${dollars(run.unconfirmed)} more` : dollars(run.spend, run.source))
      + (run.cap ? `${run.unconfirmed ? "," : ""} of a ${dollars(run.cap)} cap` : "")
      + (both ? `: ${dollars(run.reported)} reported, ${dollars(run.estimated)} estimated from tokens` : ""),
    Models: run.models.map((model) => `${model.name} ${totalOf([model]).text()}`).join(", "),
    Attention: run.why,
    Next: run.next,
    Trace: run.trace,
  };
  const terms = Object.entries(facts).flatMap(([name, text]) => (text ? [element("dt", "", name), element("dd", "", text)] : []));
  const noTrace = `This report has no trace of it. Try fullsend-otel show ${run.id} where the run's directory is.`;
  const cell = element("td", "", element("dl", "", ...terms),
    ...(run.steps.length ? waterfall(run) : [element("p", "", noTrace)]),
    run.omitted && element("p", "", `${plural(run.omitted, "step")} left out; fullsend-otel show ${run.id} has all.`));
  cell.colSpan = Object.keys(COLUMNS).length;
  return element("tr", "detail", cell);
}

function waterfall(run) {
  const length = Math.max(1, run.steps[0][1][1]);
  const percent = (time) => 100 * Math.min(1, Math.max(0, time / length));
  const steps = run.steps.map(([[depth, kind, title, failed, notes], [start, end], [spend, source]]) =>
    ({ depth, kind, title, failed, notes, start, end, spend, source }));
  const money = moneyFor(steps.map(({ spend }) => spend), true);
  return [climbRow(run, steps, percent, money), ...steps.map((step) => {
    const [left, right] = [step.start, step.end].map(percent);
    const bar = styled(element("i", step.failed ? "failed" : step.kind), { left: `${left}%`, width: `${right - left}%` });
    const name = element("span", "", step.title, step.notes && element("small", "quiet", step.notes));
    return element("div", "step", styled(name, { paddingLeft: `${12 * step.depth}px` }), element("div", "lane", bar),
      element("span", "figure quiet", duration((step.end - step.start) / 1e6)),
      element("span", "figure", step.source && money(step.spend, step.source)));
  })];
}

// Spend as it grew. What the steps inside a step leave out is charged at that step's end.
function climbRow(run, steps, percent, money) {
  const above = [];
  const charges = steps.map(({ depth, end, spend }) => {
    if (above[depth - 1]) above[depth - 1].usd -= spend;
    return (above[depth] = { x: percent(end), usd: spend });
  }).filter(({ usd }) => usd > 1e-9).sort((one, other) => one.x - other.x);
  const top = 1.1 * Math.max(run.cap, charges.reduce((sum, { usd }) => sum + usd, 0)) || 1;
  const line = `M0 100${charges.map(({ x, usd }) => `H${x}v${(-100 * usd) / top}`).join("")}H100`;
  const plot = element("div", "climb",
    charges.length && svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
      svg("path", { class: "area", d: `${line}V100Z` }), svg("path", { class: "line", d: line })),
    run.cap && styled(element("div", "cap-line", `cap ${dollars(run.cap)}`), { bottom: `${(100 * run.cap) / top}%` }));
  return element("div", "step", element("b", "", "Spend"), plot, element("span"),
    element("b", "figure", money(run.spend, run.source)));
}

function svg(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}
