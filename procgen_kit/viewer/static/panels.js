// A player's panel: its game, the saliency overlay and its buttons.

import { send, tab } from "./connection.js";
import { $, number, SIDES, steps, toast } from "./dom.js";

const ENDINGS = { terminated: "Episode over", truncated: "Out of time", failed: "Failed" };
const part = (at, name) => $("panels").children[at].querySelector(`.${name}`);

export function buildPanels(state) {
  state.setup.players.forEach((player, at) => {
    const panel = $("panel").content.firstElementChild.cloneNode(true);
    panel.classList.add(SIDES[at]);
    $("panels").append(panel);
    const caption = panel.querySelector("figcaption");
    caption.hidden = !player.isAgent;
    caption.title = `${player.name}\n${player.detail}`;
    part(at, "name").textContent = player.name;
    part(at, "detail").textContent = player.detail;
    part(at, "control").hidden = !(player.isAgent && player.takesKeys);
    part(at, "control").onclick = () => toggleControl(state, at);
    part(at, "save").hidden = !player.takesKeys;
    part(at, "save").onclick = () => send("save", { panel: at });
    part(at, "frame").onload = () => fit(at);
    for (const button of panel.querySelectorAll(".video")) {
      button.onclick = () => download(state, at, button);
    }
  });
  new ResizeObserver(() => state.setup.players.forEach((_, at) => fit(at))).observe($("panels"));
}

export function toggleControl(state, at) {
  if (state.human === at) send("hand_back");
  else send("take_over", { panel: at });
  state.human = state.human === at ? null : at; // The next key may come before the answer.
}

/** Enlarge the frame by a whole number of device pixels, so that all its pixels are equal. */
function fit(at) {
  const panel = $("panels").children[at], frame = part(at, "frame");
  const { naturalWidth: width, naturalHeight: height } = frame;
  if (!width) return;
  const isStacked = getComputedStyle($("panels")).getPropertyValue("--stacked");
  const around = panel.querySelector("figcaption").offsetHeight + part(at, "buttons").offsetHeight + 20;
  const room = isStacked ? innerHeight * 0.7 : $("panels").clientHeight - around;
  const most = Math.min(panel.clientWidth / width, room / height) * devicePixelRatio;
  const zoom = (most >= 2 ? Math.floor(most) : most) / devicePixelRatio;
  frame.classList.toggle("shrunk", most < 2);
  panel.style.setProperty("--width", `${width * zoom}px`);
  panel.style.setProperty("--height", `${height * zoom}px`);
}

export function drawPicture({ panel: at, frame, heat }) {
  part(at, "frame").src = frame;
  const canvas = part(at, "heat");
  canvas.hidden = !heat;
  if (!heat) return;
  canvas.width = canvas.height = heat.length;
  // What does not matter is dimmed, and what does glows from magenta to yellow.
  const pixels = heat.flat().flatMap((score) => {
    const level = Math.sqrt(score ?? 0);
    return [255 * Math.min(1, 2 * level), 240 * level ** 3, 330 * level * (1 - level), 100 + 70 * level];
  });
  canvas.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(pixels), heat.length), 0, 0);
}

export function drawPanels(state) {
  state.panels.forEach((panel, at) => {
    const isControlled = state.human === at, { isAgent } = state.setup.players[at];
    $("panels").children[at].classList.toggle("controlled", isControlled && isAgent);
    part(at, "badge").hidden = !(isControlled && isAgent);
    part(at, "control").textContent = isControlled ? "Hand back" : "Take over";
    const save = part(at, "save");
    save.textContent = panel.saved ? "Saved" : "Save to data set";
    save.title = `Add this episode to ${state.setup.dataset}`;
    save.disabled = panel.saved || !panel.length;
    let text = "";
    if (panel.ending && state.cursor >= panel.length) {
      const total = number(state.series[at].at(-1)[1]);
      text = `${ENDINGS[panel.ending]} · return ${total} · ${steps(panel.length)}`;
    } else if (isControlled && !state.playing) {
      text = `Press an arrow key to play${state.cursor ? " on from here" : ""}`;
    }
    part(at, "banner").textContent = text;
    part(at, "banner").hidden = !text;
  });
}

async function download(state, at, button) {
  const side = state.panels.length > 1 ? `-${SIDES[at]}` : "";
  const name = `${state.game}-${state.level}${side}.${button.value}`;
  button.disabled = true;
  try {
    const response = await fetch(`video/${tab()}/${at}.${button.value}`);
    if (!response.ok) throw new Error(await response.text());
    const href = URL.createObjectURL(await response.blob());
    Object.assign(document.createElement("a"), { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  } catch (error) {
    toast(`The video could not be made: ${error.message}`, "error");
  }
  button.disabled = false;
}
