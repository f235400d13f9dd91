// Small helpers for the page. Text only ever enters it as text, never as HTML.

export const $ = (id) => document.getElementById(id);
export const SIDES = ["first", "second"];

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function number(value) {
  if (value == null) return "–";
  const digits = Math.abs(value) >= 100 ? 0 : Math.abs(value) >= 10 ? 1 : 2;
  return String(+value.toFixed(digits));
}

export const steps = (count) => `${count} step${count === 1 ? "" : "s"}`;

/** One number for each player, in its colour. */
export function readings(values) {
  return values.map((value, at) => element("span", SIDES[at], number(value)));
}

const ARROWS = { LEFT: "←", RIGHT: "→", UP: "↑", DOWN: "↓" };
export const keyLabel = (key) => ARROWS[key] ?? key;

export function toast(text, kind = "note") {
  const shown = element("p", kind, text);
  $("toasts").replaceChildren(shown);
  setTimeout(() => shown.remove(), kind === "error" ? 8000 : 4000);
}
