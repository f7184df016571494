// The list of runs.
function readRun([names, ending, stoppedByBudget, size, cost, unconfirmed, shares, steps, omitted, explanation, job, savings]) {
  const [id, trace, started, agent, workItem, labels] = names;
  const [outcome, ended, reason, next, concerns, verified] = ending;
  const [jobNotCompleted, resumes, resumedBy, jobTotal] = job;
  const checked = outcome === "complete" && (verified ? "verified" : "unchecked");
  const stopped = [ended, CHECKS[checked], resumedBy && "then resumed"].filter(Boolean).join(", ");
  const [iterations, seconds] = size, [reported, estimated, source, cap] = cost;
  const models = shares
    .map(([model, reported, estimated, unknown, input, cached, provider, plan]) =>
      ({ model: model || NONE, provider: provider || NONE, reported, estimated, unknown, input, cached, plan }))
    .sort((one, other) => other.reported + other.estimated - one.reported - one.estimated);
  return {
    id, trace, started, agent: agent || NONE, workItem, labels, outcome, ended, stopped, reason, next, concerns,
    iterations, seconds, reported, estimated, unconfirmed, source, cap, models, steps, omitted, explanation,
    checked, resumes, resumedBy, jobTotal, savings, time: clockTime(started),
    why: Object.values(concerns).join("; "), spend: reported + estimated, unknown: Number(source === "unknown"),
    not_completed: jobNotCompleted, stopped_by_budget: stoppedByBudget, input: 0, cached: 0,
  };
}

const labelsOf = (run) => Object.entries(run.labels).map(([key, value]) => `${key}=${value}`);
// Beside a part of a run's spend, such as one model's.
const ofTheWhole = (run) => run.whole?.spend > run.spend + 1e-9 && element("small", "quiet", `of ${dollars(run.whole.spend)}`);
const startOf = (run) => run.started.slice(0, 16).replace("T", " ");

// A column sorts by `value`, and shows that unless it has a `text`.
const COLUMNS = {
  started: { title: "Started", value: (run) => Date.parse(run.started), text: startOf },
  agent: { title: "Agent", value: (run) => run.agent },
  "work-item": { title: "Work item", value: (run) => workItemName(run.workItem), text: (run) => workItemLabel(run.workItem) },
  model: {
    title: "Model",
    value: ({ models }) => models[0].model + (models.length > 1 ? `\xa0+${models.length - 1}` : ""),
  },
  outcome: { title: "Outcome", value: (run) => run.stopped },
  iterations: { title: "Iterations", figure: true, value: (run) => run.iterations, text: (run) => count(run.iterations) },
  time: { title: "Time", figure: true, value: (run) => run.seconds ?? -1, text: (run) => duration(run.seconds) },
  spend: {
    title: "Spend", figure: true,
    value: (run) => run.spend || -run.unknown, text: (run) => dollars(run.spend, run.source),
  },
  cap: { title: "Cap", figure: true, value: (run) => run.cap, text: (run) => (run.cap ? dollars(run.cap) : "-") },
};

function runRows(runs, open) {
  return runs.flatMap((run) => {
    const toggle = link({ run: run === open ? null : run.id }, "", startOf(run));
    toggle.ariaExpanded = run === open;
    toggle.dataset.key = run.id;
    const cells = Object.entries(COLUMNS).map(([name, { title, figure, value, text = value }]) => {
      const cell = element("td", `${name}${figure ? " figure" : ""}`, name === "started" ? toggle : text(run),
        name === "outcome" && run.why && element("small", "warning", run.why),
        name === "spend" && ofTheWhole(run));
      cell.dataset.name = title;
      return cell;
    });
    const row = clickable(toggle, element("tr", "run", ...cells));
    Object.assign(row.dataset, { id: run.id, outcome: run.checked || run.outcome });
    return run === open ? [row, detailRow(run.whole ?? run)] : [row];
  });
}
