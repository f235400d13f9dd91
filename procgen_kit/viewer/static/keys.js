// The games' keys, on the keyboard and as buttons for a touch screen.

import { send } from "./connection.js";
import { $, element, keyLabel } from "./dom.js";

const KEYS = ["Q", "W", "E", "A", "S", "D", "UP", "LEFT", "DOWN", "RIGHT"];
const buttons = new Map();
let held = []; // Oldest first.

function hold(keys) {
  if (keys.join() === held.join()) return;
  held = keys;
  send("hold", { keys });
  for (const [key, button] of buttons) button.ariaPressed = held.includes(key);
}

const press = (key) => hold(held.includes(key) ? held : [...held, key]);
const release = (key) => hold(held.filter((other) => other !== key));
const nameOf = (event) => event.key.replace("Arrow", "").toUpperCase();

/** Take the event if it is one of the games' keys, and return whether it was. */
export function pressGameKey(event) {
  if (!KEYS.includes(nameOf(event))) return false;
  if (!event.repeat) press(nameOf(event));
  return true;
}

export function buildKeys() {
  for (const key of KEYS) {
    const button = element("button", "", keyLabel(key));
    button.style.gridArea = key.toLowerCase();
    button.tabIndex = -1;
    button.onpointerdown = () => press(key);
    button.onpointerup = button.onpointerleave = button.onpointercancel = () => release(key);
    button.oncontextmenu = (event) => event.preventDefault();
    buttons.set(key, button);
    $("pad").append(button);
  }
  addEventListener("keyup", (event) => release(nameOf(event)));
  addEventListener("blur", () => hold([]));
}

export function drawKeyMeanings(meanings) {
  for (const [key, button] of buttons) button.classList.toggle("unused", !(key in meanings));
  $("key-meanings").replaceChildren(...[...new Set(Object.values(meanings))].flatMap((meaning) => {
    const keys = Object.keys(meanings).filter((key) => meanings[key] === meaning);
    return [element("span", "", ...keys.map((key) => element("kbd", "", keyLabel(key))), ` ${meaning}`), " "];
  }));
}
