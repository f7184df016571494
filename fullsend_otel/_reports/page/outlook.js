// Where spend is heading, and what could be saved, for the runs that match the filters.
const TOP_SAVINGS = 5;

// As `forecast` in _core/forecast.py: what the time from `now` to `end` will cost, or null from too little data.
function stillToCome(runs, now, end) {
  const [historyDays, leastDays, leastWithSpend] = SETTINGS.method, today = Math.floor(now / DAY), byDay = new Map();
  for (const { time, spend } of runs) {
    const day = Math.floor(time / DAY);
    if (spend && day < today && day >= today - historyDays) byDay.set(day, (byDay.get(day) ?? 0) + spend);
  }
  const first = Math.min(...byDay.keys());
  if (byDay.size < leastWithSpend || today - first < leastDays) return null;
  const weekdays = Array.from({ length: 7 }, () => []), weekday = (day) => weekdays[((day % 7) + 7) % 7];
  for (let day = first; day < today; day++) weekday(day).push(byDay.get(day) ?? 0);
  let usd = 0;
  for (let day = today; day * DAY < end; day++) {
    const amounts = weekday(day), share = Math.min(1, day + 1 - now / DAY);
    usd += (share * amounts.reduce((sum, each) => sum + each)) / amounts.length;
  }
  return usd;
}

// As `Summary.outlook`. A figure that needs runs from before the report's start is undefined.
function outlookOf(runs, now, monthStart, monthEnd) {
  const since = SETTINGS.since ? clockTime(SETTINGS.since) : -Infinity;
  const between = (start, end) => (start < since ? undefined : totalOf(runs.filter(({ time }) => time >= start && time < end)));
  const month = between(monthStart, now);
  const history = between(Math.min(monthStart, (Math.floor(now / DAY) - SETTINGS.method[0]) * DAY), now);
  const more = history && stillToCome(runs, now, monthEnd);
  return {
    week: between(now - 7 * DAY, now), before: between(now - 14 * DAY, now - 7 * DAY), month,
    forecast: typeof more === "number" ? month.spend + more : more, isFloor: history?.unknown,
  };
}

// As `change` in words.py.
function change(now, before) {
  if (!now || !before.spend || now.unknown || before.unknown) return "";
  const percent = Math.round(100 * Math.abs(now.spend / before.spend - 1));
  return percent ? `${now.spend > before.spend ? "up" : "down"} ${count(percent)}%` : "no change";
}

// `runs` match every filter but those of time. The end of the range of dates is the time to look from.
function outlook(runs, isFiltered) {
  const asOf = clockTime(SETTINGS.asOf), now = Math.min(asOf, testFor("to", view.get("to")) ? Date.parse(view.get("to")) + DAY : asOf);
  const monthName = dayName(now - 1).slice(0, 7), monthStart = Date.parse(`${monthName}-01`);
  const monthEnd = Date.parse(`${dayName(monthStart + 32 * DAY).slice(0, 7)}-01`);
  // The whole report's figures come with the page, as they count runs from before its start.
  const { week, before, month, forecast, isFloor } =
    (!isFiltered && now === asOf && SETTINGS.outlook) || outlookOf(runs, now, monthStart, monthEnd);
  const text = (total) => (total ? dollars(total.spend, total.unknown && "unknown") : "-");
  const card = (title, figure, note) => element("div", "card", element("h2", "", title), element("b", "", figure), element("p", "", note));
  const tooShort = "this report starts too late to tell";
  const cards = [
    card(now < asOf || SETTINGS.endsEarly ? `7 days to ${dayName(now - 1)}` : "Last 7 days", text(week),
      before ? [change(week, before), `against ${text(before)} in the 7 before`].filter(Boolean).join(", ") : tooShort),
    card(now < monthEnd ? "Month so far" : "Month", text(month), month ? monthName : tooShort),
  ];
  if (now >= monthEnd) return cards;
  if (typeof forecast !== "number") return [...cards, card("Forecast", "-", forecast === null ? "too little data" : tooShort)];
  return [...cards, card("Forecast", dollars(forecast, isFloor && "unknown"), "by the month's end, from the last four weeks")];
}

// As `Advice.savings`. A saving is not split by model, so it counts its runs whole.
function savings(runs) {
  const found = new Map(), spend = runs.reduce((sum, run) => sum + (run.whole ?? run).spend, 0);
  for (const { agent, savings: amounts } of runs) {
    for (const [kind, usd] of Object.entries(amounts)) {
      const id = `${kind} ${agent}`;
      if (!found.has(id)) found.set(id, { kind, agent, usd: 0, runs: 0, overlaps: {} });
      const saving = found.get(id);
      saving.usd += usd;
      saving.runs += 1;
      for (const [other, otherUsd] of Object.entries(amounts)) {
        if (other !== kind) saving.overlaps[other] = (saving.overlaps[other] ?? 0) + Math.min(usd, otherUsd);
      }
    }
  }
  if (!found.size) return [];
  const ranked = [...found.values()].sort((one, other) => other.usd - one.usd), most = Number(view.get("rows-savings")) || TOP_SAVINGS;
  const rows = ranked.slice(0, most).map(({ kind, agent, usd, runs, overlaps }) => {
    const [name, advice] = SAVINGS[kind];
    const open = link({ agent, saving: kind, sort: "-spend", run: null, rows: null }, "lists", plural(runs, "run"));
    const shared = Object.entries(overlaps).sort(([, one], [, other]) => other - one).map(([other, usd]) => `${SAVINGS[other][0]} ${dollars(usd)}`);
    return clickable(open, element("tr", "",
      element("th", "", element("b", "", agent), `: ${name}`,
        element("small", "quiet", `Try: ${advice}.${shared.length ? ` Overlaps ${shared.join(", ")}.` : ""}`)),
      element("td", "figure", open),
      element("td", "figure", element("b", "", dollars(usd)), element("small", "quiet", `${Math.round((100 * usd) / spend)}% of spend`))));
  });
  const more = ranked.length > most && link({ "rows-savings": most + 50 }, "more", `Show ${plural(ranked.length - most, "smaller saving")}`);
  return [
    element("h2", "", "Largest savings"), element("table", "", ...rows),
    element("p", "", SETTINGS.savingsNote, partFilters().length && " They are of whole runs.", " ", more),
  ];
}
