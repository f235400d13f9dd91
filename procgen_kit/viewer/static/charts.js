// The action bars, and the charts of value and reward over time.

import { seek } from "./connection.js";
import { $, element, keyLabel, number, readings, SIDES } from "./dom.js";

const CHARTS = { value: 0, return: 1 }; // Their columns in a point, [value, return, by a human].
const AXIS = 36, MARGIN = 6;
const bars = [];

const lastStep = (state) => Math.max(1, ...state.panels.map((panel) => panel.length));

export function buildCharts(state) {
  const { players } = state.setup;
  for (const name of new Set(players.flatMap((player) => player.actions))) {
    const keys = name.split("+").map((key) => element("kbd", "", keyLabel(key)));
    const row = element("div", "action", element("span", "label", ...(name === "NOOP" ? ["no key"] : keys)));
    players.forEach((player, at) => {
      const fill = element("span", "fill"), text = element("span", "number");
      const bar = element("span", `bar ${SIDES[at]}`, element("span", "track", fill), text);
      bars.push({ at, action: player.actions.indexOf(name), bar, fill, text });
      row.append(bar);
    });
    $("actions").append(row);
  }
  for (const name in CHARTS) {
    const canvas = $(`${name}-chart`);
    const seekTo = ({ offsetX }) => {
      seek(Math.round(lastStep(state) * (offsetX - AXIS) / (canvas.clientWidth - AXIS - MARGIN)));
    };
    canvas.onclick = seekTo;
    canvas.onpointerdown = ({ pointerId }) => canvas.setPointerCapture(pointerId);
    canvas.onpointermove = (event) => { // A finger that moves up or down is scrolling.
      if (event.buttons && Math.abs(event.movementX) > Math.abs(event.movementY)) seekTo(event);
    };
    new ResizeObserver(() => drawChart(state, name)).observe(canvas);
  }
}

export function drawCharts(state) {
  drawActions(state);
  $("value-card").hidden = state.series.every((points) => points[0][0] === null);
  for (const name in CHARTS) drawChart(state, name);
}

function drawActions({ panels }) {
  const titles = panels.map((each) => each.probabilities ? "Action probabilities" : each.actionValues && "Q-values");
  $("actions-card").hidden = !titles.some(Boolean);
  $("actions-title").textContent = new Set(titles.filter(Boolean)).size > 1 ? "Probabilities, Q-values" : titles.find(Boolean);
  for (const { at, action, bar, fill, text } of bars) {
    const { probabilities, actionValues, action: taken } = panels[at];
    const value = (probabilities ?? actionValues)?.[action];
    bar.classList.toggle("absent", value == null);
    bar.classList.toggle("taken", value != null && action === taken);
    if (value == null) continue;
    const [low, high] = probabilities ? [0, 1] : [Math.min(...actionValues), Math.max(...actionValues)];
    fill.style.width = `${100 * (value - low) / (high - low || 1)}%`;
    text.textContent = probabilities ? `${Math.round(100 * value)}%` : number(value);
  }
}

function drawChart(state, name) {
  const canvas = $(`${name}-chart`), { clientWidth: width, clientHeight: height } = canvas;
  if (!width) return;
  const lines = state.series.map((points) => points.map((point) => point[CHARTS[name]]));
  const shown = lines.map((line) => Math.min(state.cursor, line.length - 1));
  $(`${name}-now`).replaceChildren(...readings(lines.map((line, at) => line[shown[at]])));

  const all = lines.flat().filter((value) => value !== null), last = lastStep(state);
  const low = Math.min(...all), high = Math.max(...all) > low ? Math.max(...all) : low + 1;
  const x = (step) => AXIS + (width - AXIS - MARGIN) * step / last;
  const y = (value) => height - MARGIN - (height - 2 * MARGIN) * (value - low) / (high - low);
  const style = getComputedStyle(canvas), color = (key) => style.getPropertyValue(`--${key}`);
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);

  Object.assign(pen, { font: "10px system-ui, sans-serif", textAlign: "right", textBaseline: "middle" });
  for (const value of [low, high]) {
    pen.fillStyle = color("muted");
    pen.fillText(number(value), AXIS - 6, y(value));
    pen.fillStyle = color("line");
    pen.fillRect(AXIS, y(value), x(last) - AXIS, 1);
  }
  pen.beginPath(); // Shade the steps at which a human stood in for an agent.
  state.series.forEach((points, at) => points.forEach(([, , isHuman], step) => {
    if (isHuman && state.setup.players[at].isAgent) pen.rect(x(step - 1), 0, x(1) - x(0), height);
  }));
  pen.fillStyle = `${color("human")}30`;
  pen.fill();
  pen.fillStyle = color("muted");
  pen.fillRect(x(state.cursor) - 0.5, 0, 1, height);

  lines.forEach((line, at) => {
    if (line[shown[at]] === null) return;
    pen.strokeStyle = pen.fillStyle = color(SIDES[at]);
    Object.assign(pen, { lineWidth: 1.5, lineJoin: "round" });
    for (const [from, to, opacity] of [[shown[at], line.length - 1, 0.35], [0, shown[at], 1]]) {
      pen.globalAlpha = opacity;
      pen.beginPath();
      for (let step = from; step <= to; step++) {
        if (name === "return" && step > from) pen.lineTo(x(step), y(line[step - 1]));
        pen.lineTo(x(step), y(line[step]));
      }
      pen.stroke();
    }
    pen.beginPath();
    pen.arc(x(shown[at]), y(line[shown[at]]), 3, 0, 2 * Math.PI);
    pen.fill();
  });
}
