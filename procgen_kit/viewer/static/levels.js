// The list of an evaluation's worst levels.

import { send } from "./connection.js";
import { $, element, number, readings, steps } from "./dom.js";

export function buildLevels(state) {
  $("levels").hidden = !state.setup.players[0].isAgent;
  $("levels-title").textContent = `Worst ${state.setup.levelWord.toLowerCase()}s`;
  $("evaluate").onclick = () => {
    send("evaluate", { levels: state.evaluation.left ? 0 : Number($("level-count").value) });
  };
}

export function drawLevels({ evaluation: { count, left, means, worst }, setup, level }) {
  const word = setup.levelWord.toLowerCase();
  $("evaluate").textContent = left ? "Stop" : "Evaluate";
  Object.assign($("progress"), { hidden: !left, max: count + left || 1, value: count });
  $("summary").textContent = count
    ? `Mean return ${means.map(number).join(" and ")} in ${count} episode${count === 1 ? "" : "s"}`
    : `Play this many ${word}s in the background, and list those with the lowest return.`;
  // Rows that stay are kept, so that a click is not lost while the list fills.
  const before = new Map([...$("worst").children].map((row) => [row.dataset.key, row]));
  const rows = worst.map((score) => {
    const key = JSON.stringify([score.game, score.level, score.returns, score.length]);
    const row = before.get(key) ?? makeRow(score, setup.levelWord);
    before.delete(key);
    row.dataset.key = key;
    row.firstChild.ariaCurrent = score.level === level;
    return row;
  });
  for (const row of [...$("worst").children]) if (!rows.includes(row)) row.remove();
  rows.forEach((row, at) => {
    if ($("worst").children[at] !== row) $("worst").insertBefore(row, $("worst").children[at] ?? null);
  });
}

function makeRow({ game, level, returns, length, picture }, word) {
  const name = element("span", "title", `${word} ${level}`, element("small", "", steps(length)));
  const button = element("button", "", name, element("span", "readings", ...readings(returns)));
  if (picture) button.prepend(Object.assign(new Image(), { src: picture, alt: "The last frame" }));
  button.onclick = () => {
    send("open", { game, level });
    scrollTo({ top: 0, behavior: "smooth" });
  };
  return element("li", "", button);
}
