// The run that is open: why it cost what it did, its facts and its waterfall.
function detailRow(run) {
  const both = run.reported && run.estimated, [causes, kinds, gaps, context] = run.explanation;
  const money = moneyForSteps([run.spend, ...run.steps.map(([, , [usd]]) => usd)]);
  const facts = {
    Run: Object.assign(element("a", "", run.id), { href: `#${new URLSearchParams({ run: run.id })}` }),
    Agent: run.agent,
    "Work item": run.workItem !== NONE && run.workItem,
    Labels: labelsOf(run).join(", "),
    Outcome: run.reason ? `${run.ended}: ${run.reason}` : run.stopped,
    Spend: (run.unconfirmed ? `at least ${dollars(run.spend)}, and up to ${dollars(run.unconfirmed)} more` : dollars(run.spend, run.source))
      + (run.cap ? `${run.unconfirmed ? "," : ""} of a ${dollars(run.cap)} cap` : "")
      + (both ? `: ${dollars(run.reported)} reported, ${dollars(run.estimated)} estimated from tokens` : ""),
    Plan: planPart([run]),
    Models: run.models.map((share) => `${share.model} ${totalOf([share]).text}`).join(", "),
    Resumes: run.resumes && link({ run: run.resumes }, "opens", run.resumes),
    "Resumed by": run.resumedBy && link({ run: run.resumedBy }, "opens", run.resumedBy),
    Job: run.jobTotal,
    Attention: run.why,
    Next: run.next,
    Trace: run.trace,
  };
  const terms = Object.entries(facts).flatMap(([name, text]) => (text ? [element("dt", "", name), element("dd", "", text)] : []));
  const noTrace = `This report has no trace of it. Try fullsend-otel show ${run.id} where the run's directory is.`;
  const cell = element("td", "",
    element("div", "why", amounts("Why", causes, run, money), amounts("By kind of token", kinds, run, money), contextChart(context)),
    ...gaps.map((gap) => element("p", "gap", `Not shown: ${gap}.`)), element("dl", "", ...terms),
    ...(run.steps.length ? waterfall(run, money) : [element("p", "", noTrace)]),
    run.omitted && element("p", "", `${plural(run.omitted, "step")} left out; fullsend-otel show ${run.id} has all.`));
  cell.colSpan = Object.keys(COLUMNS).length;
  return element("tr", "detail", cell);
}

function amounts(title, lines, run, money) {
  const rows = lines.map(([usd, text]) => element("tr", "", element("td", "figure", money(usd)), element("td", "", text,
    element("div", "meter", styled(element("i", "reported"), { width: `${(100 * usd) / (run.spend || 1)}%` })))));
  return rows.length && element("div", "", element("h2", "", title), element("table", "", ...rows));
}

// A bar for each request's prompt, with the part that was read from the cache at its foot.
function contextChart(requests) {
  const top = Math.max(...requests.map(([, prompt]) => prompt)), every = Math.ceil(requests.length / 6);
  const reading = element("p", "reading", "Tap a bar, or use the arrow keys, for its figures.");
  reading.ariaLive = "polite";
  const bars = requests.map(([number, prompt, cached, mark], place) => {
    const part = (kind, tokens) => styled(element("i", kind), { height: `${(100 * tokens) / top}%` });
    const bar = element("div", mark && mark !== "miss" ? "bar subagent" : "bar",
      part("cached", cached), part(mark === "miss" ? "missed" : "reported", prompt - cached),
      place % every === 0 && element("span", "", count(number)));
    bar.title = visible(`Request ${count(number)}: ${plural(prompt, "token")}, ${count(cached)} from the cache${mark && `, ${mark}`}`);
    bar.tabIndex = place ? -1 : 0;
    bar.onfocus = () => { reading.textContent = bar.title; };
    bar.onkeydown = ({ key }) => bars[place + { ArrowLeft: -1, ArrowRight: 1 }[key]]?.focus();
    return bar;
  });
  const marks = new Set(requests.map(([, , , mark]) => (mark && mark !== "miss" ? "subagent" : mark)));
  const keys = Object.entries({
    cached: "from the cache", reported: "new", missed: marks.has("miss") && "cache miss", subagent: marks.has("subagent") && "subagent",
  }).map(([kind, name]) => name && element("span", "", element("i", `key ${kind}`), name));
  const scale = [0.5, 1].map((share) =>
    styled(element("div", "mark", element("span", "", compact(share * top))), { bottom: `${100 * share}%` }));
  return bars.length > 1 && element("div", "", element("h2", "", `Context by request, up to ${compact(top)} tokens`),
    element("div", "context", ...scale, ...bars), element("p", "keys", ...keys), reading);
}

// An iteration folds its calls away, and the costliest starts open.
function waterfall(run, money) {
  const length = Math.max(1, run.steps[0][1][1]);
  const percent = (time) => 100 * Math.min(1, Math.max(0, time / length));
  const steps = run.steps.map(([[depth, kind, title, failed, notes], [start, end], [spend, source]]) =>
    ({ depth, kind, title, failed, notes, start, end, spend, source }));
  const most = Math.max(...steps.filter(({ depth }) => depth === 1).map(({ spend }) => spend));
  const rows = [climbRow(run, steps, percent, money)];
  steps.forEach((step, place) => {
    const [left, right] = [step.start, step.end].map(percent), folds = step.depth === 1 && steps[place + 1]?.depth > 1;
    const bar = styled(element("i", step.failed ? "failed" : step.kind), { left: `${left}%`, width: `${right - left}%` });
    const name = element("span", "", step.title, step.notes && element("small", "quiet", step.notes));
    const row = element(folds ? "summary" : "div", "step", styled(name, { paddingLeft: `${14 * step.depth}px` }),
      element("div", "lane", bar), element("span", "figure quiet", duration((step.end - step.start) / 1e6)),
      element("span", "figure", step.source && money(step.spend, step.source)));
    const open = step.spend === most && !rows.some((each) => each.open);
    if (step.depth > 1) rows.at(-1).append(row);
    else rows.push(folds ? Object.assign(element("details", "", row), { open }) : row);
  });
  return rows;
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
    element("b", "figure", money(run.spend, run.unknown && "unknown")));
}

function svg(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}
