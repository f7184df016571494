"use strict";
// Writes figures and names, and makes elements. Every name is other people's text, so no script
// of this page parses HTML.
const NONE = "(none)";
const UNPRINTABLE = /[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g;
const byId = (id) => document.getElementById(id);
const SETTINGS = JSON.parse(document.querySelector("main").dataset.settings);
const count = (number) => number.toLocaleString("en");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const visible = (text) =>
  text.replace(UNPRINTABLE, (char) => `\\u${char.charCodeAt().toString(16).padStart(4, "0")}`);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean).map((each) => (each.nodeType ? each : visible(each))));
  return made;
}

function styled(made, style) {
  Object.assign(made.style, style);
  return made;
}

// As `Money` in words.py. Halves go up, though as a float $2.675 is a little less than that.
const moneyWith = (digits) => (usd, source) => {
  const least = 10 ** -digits;
  if (source === "unknown" && usd < least / 2) return "unknown";
  const figure = (Math.max(usd, least) + 1e-9)
    .toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
  const text = usd ? `${usd < least / 2 ? "<" : ""}$${figure}` : "$0.00";
  return source === "unknown" ? `at least ${text}` : source === "estimated" ? `${text} (estimated)` : text;
};
const dollars = moneyWith(Number(document.querySelector("main").dataset.decimals));
const moneyForSteps = (amounts) => moneyWith(amounts.some((usd) => usd < 0.1 && Math.round(usd * 1e4) % 100) ? 4 : 2);
const compact = (number) => number.toLocaleString("en", { notation: "compact" });

function duration(seconds) {
  if (seconds === null) return "-";
  if (seconds < 59.95) return `${seconds.toFixed(1)}s`;
  const whole = Math.round(seconds), minutes = Math.floor(whole / 60);
  const two = (number) => String(number % 60).padStart(2, "0");
  return minutes < 60 ? `${minutes}m ${two(whole)}s` : `${Math.floor(minutes / 60)}h ${two(minutes)}m`;
}

// The end of an address is the part that tells work items apart.
function shortWorkItem(item) {
  const parts = item.match(/^https?:\/\/[^/]+\/(.+?)(?:\/-)?\/(issues|pull|merge_requests)\/(\d+)\/?$/);
  if (parts) return `${parts[1]}${parts[2] === "merge_requests" ? "!" : "#"}${parts[3]}`;
  return item.replace(/^https?:\/\//, "");
}

// A work item's name may break, but not inside its number.
function workItemLabel(item) {
  const [, start, number] = workItemName(item).match(/^(.*?)([#!]\d{1,9})?$/s);
  return element("span", "", start, number && element("span", "whole", number));
}

// A time on the clocks of the report's zone. It is counted as if in UTC, so every day is as long.
const DAY = 86_400_000;
const clockTime = (iso) => Date.parse(iso.replace(/(Z|[+-]\d\d:\d\d(:\d\d)?)?$/, "Z"));
const dayName = (time) => new Date(time).toISOString().slice(0, 10);

// As ISO 8601 names it: a week begins on Monday, and belongs to the year of its Thursday.
function weekName(time) {
  const day = Math.floor(time / DAY) * DAY, thursday = day + (3 - ((new Date(day).getUTCDay() + 6) % 7)) * DAY;
  const year = dayName(thursday).slice(0, 4);
  return `${year}-W${String(1 + Math.floor((thursday - Date.parse(`${year}-01-01`)) / (7 * DAY))).padStart(2, "0")}`;
}

// Gives a function that names each of these work items as briefly as tells it from the others.
function workItemNames(items) {
  const names = new Map([...new Set(items)].map((item) => [item, shortWorkItem(item)]));
  for (const longer of [(item) => item.replace(/^https?:\/\/([^/]+\/)?/, ""), (item) => item]) {
    const uses = new Map();
    for (const name of names.values()) uses.set(name, (uses.get(name) ?? 0) + 1);
    for (const [item, name] of names) if (uses.get(name) > 1) names.set(item, longer(item));
  }
  return (item) => names.get(item) ?? item;
}
