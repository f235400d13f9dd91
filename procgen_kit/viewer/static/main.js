// The page's state, its header and transport controls, and the shortcuts.

import { buildCharts, drawCharts } from "./charts.js";
import { connect, isWaiting, seek, send } from "./connection.js";
import { $, toast } from "./dom.js";
import { buildKeys, drawKeyMeanings, pressGameKey } from "./keys.js";
import { buildLevels, drawLevels } from "./levels.js";
import { buildPanels, drawPanels, drawPicture, toggleControl } from "./panels.js";

const state = { series: [[], []] };
const togglePlay = () => send(state.playing ? "pause" : "play");
const restart = () => send("open", { level: state.level });
const step = (by) => send("step", { by });

function receive({ series = [], pictures = [], messages = [], ...changes }) {
  const isFirst = !state.setup;
  Object.assign(state, changes);
  for (const { text, kind } of messages) toast(text, kind);
  if (!state.setup) return;
  if (isFirst) build();
  for (const { panel, start, points } of series) {
    state.series[panel] = state.series[panel].slice(0, start).concat(points);
  }
  pictures.forEach(drawPicture);
  if (changes.setup) drawKeyMeanings(state.setup.keys);
  if ("level" in changes) $("level").value = state.level;
  if ("level" in changes || changes.evaluation) drawLevels(state);
  drawControls();
  drawPanels(state);
  drawCharts(state);
}

function build() {
  const { games, mode, levelWord, players } = state.setup;
  state.series.length = players.length;
  $("game").append(...games.map((game) => new Option(game)));
  $("game").hidden = games.length < 2;
  $("game-name").textContent = games.length < 2 ? games[0] : "";
  Object.assign($("mode"), { textContent: mode, hidden: !mode });
  $("level-word").textContent = levelWord;
  $("take-over-hint").hidden = !players.some((player) => player.isAgent && player.takesKeys);
  const kinds = players.flatMap((player) => player.saliency);
  $("saliency-card").hidden = !kinds.length;
  for (const button of $("saliency").children) {
    button.hidden = button.value && !kinds.includes(button.value);
    button.onclick = () => send("set_saliency", { kind: button.value || null });
  }
  buildPanels(state);
  buildCharts(state);
  buildLevels(state);
  buildKeys();
  addEventListener("keydown", onKey);
}

function drawControls() {
  const length = Math.max(...state.panels.map((panel) => panel.length));
  const mayGrow = state.panels.some((panel) => !panel.ending);
  document.title = `${state.game} ${state.level} · procgen-kit`;
  $("play-icon").setAttribute("href", state.playing ? "#i-pause" : "#i-play");
  $("play").ariaLabel = state.playing ? "Pause" : "Play";
  $("position").textContent = `${state.cursor} / ${length}${mayGrow ? "+" : ""}`;
  $("timeline").max = length;
  if (!isWaiting()) { // Otherwise a control would jump back while its command is on the way.
    $("timeline").value = state.cursor;
    for (const name of ["game", "speed"]) {
      if ($(name).value !== String(state[name])) $(name).value = state[name];
    }
  }
  $("keys-card").hidden = state.human === null;
  for (const button of $("saliency").children) {
    button.ariaPressed = button.value === (state.saliency ?? "");
  }
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("#level, select")) return;
  if (event.key === " " && event.target.matches("button")) return;
  if (state.human !== null && pressGameKey(event)) return event.preventDefault();
  const { players } = state.setup, player = players[state.human ?? 0], stride = event.shiftKey ? 10 : 1;
  const repeating = {
    ",": () => step(-1),
    ".": () => step(1),
    arrowleft: () => step(-stride),
    arrowright: () => step(stride),
  };
  const once = {
    " ": togglePlay,
    n: () => send("open"),
    r: restart,
    t: () => player.isAgent && player.takesKeys && toggleControl(state, state.human ?? 0),
    m: () => send("set_saliency", { kind: state.saliency ? null : players.flatMap((each) => each.saliency)[0] ?? null }),
  };
  const key = event.key.toLowerCase(), action = repeating[key] ?? once[key];
  if (!action) return;
  event.preventDefault();
  if (!event.repeat || (key in repeating && !isWaiting())) action();
}

$("play").onclick = togglePlay;
$("back").onclick = () => step(-1);
$("forward").onclick = () => step(1);
$("random").onclick = () => send("open");
$("restart").onclick = restart;
$("timeline").oninput = ({ target }) => seek(Number(target.value));
$("speed").onchange = ({ target }) => send("set_speed", { speed: Number(target.value) });
$("game").onchange = ({ target }) => send("open", { game: target.value, level: state.level });
$("level").onfocus = ({ target }) => target.select();
$("level-form").onsubmit = (event) => {
  event.preventDefault();
  send("open", { level: $("level").value });
  document.activeElement.blur();
};
// A control that was clicked gives up the focus, so that Space and the arrows stay shortcuts.
addEventListener("click", (event) => event.detail && event.target.closest("button, #timeline")?.blur());
addEventListener("change", ({ target }) => target.matches("select") && target.blur());
addEventListener("blur", () => state.live && send("pause"));
document.addEventListener("visibilitychange", () => document.hidden && send("pause"));

connect(receive);
