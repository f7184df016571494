"use strict";
// Writes figures and names, and makes elements. Every name is other people's text, so no script
// of this page parses HTML.
const NONE = "(none)";
const UNPRINTABLE = /[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g;
const byId = (id) => document.getElementById(id);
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

// Gives a function that writes these amounts with one number of decimals, as `Money` in words.py.
function moneyFor(amounts, ofSteps = false) {
  const small = ofSteps ? 0.1 : amounts.every((usd) => usd < 1) ? 1 : 0;
  const fine = amounts.some((usd) => usd < small && Math.round(usd * 1e4) % 100);
  const digits = fine ? 4 : 2, least = 10 ** -digits;
  return (usd, source) => {
    if (source === "unknown" && usd < least / 2) return "unknown";
    const figure = (usd && Math.max(usd, least))
      .toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
    const text = `${usd && usd < least / 2 ? "<" : ""}$${figure}`;
    return source === "unknown" ? `at least ${text}` : source === "estimated" ? `${text} (estimated)` : text;
  };
}
const dollars = (usd, source) => moneyFor([usd])(usd, source);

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
