// The WebSocket. The server keeps the state and the clock, and sends what has changed.

import { $ } from "./dom.js";

const GOING_AWAY = 1001;
let socket, unanswered = 0, nextSeek = null, hasOwnTab = false;

export const tab = () => sessionStorage.getItem("tab") ?? "";

export function send(command, values = {}) {
  if (socket?.readyState !== WebSocket.OPEN) return;
  unanswered += 1;
  socket.send(JSON.stringify({ do: command, ...values }));
}

/** While a command is on its way, only the latest seek is kept, so dragging builds no queue. */
export function seek(step) {
  if (unanswered) nextSeek = step;
  else send("seek", { step });
}

export const isWaiting = () => unanswered > 0;

export function connect(receive) {
  const url = new URL(`socket?tab=${tab()}${hasOwnTab ? "&again" : ""}`, location.href);
  url.protocol = "ws:";
  socket = new WebSocket(url);
  unanswered = 0;
  socket.onmessage = ({ data }) => {
    const message = JSON.parse(data);
    if (message.tab) {
      hasOwnTab = true;
      return sessionStorage.setItem("tab", message.tab);
    }
    unanswered -= message.obeyed ?? 0;
    if (!unanswered && nextSeek !== null) {
      seek(nextSeek);
      nextSeek = null;
    }
    document.body.classList.remove("loading", "offline");
    $("connection").hidden = true;
    receive(message);
  };
  socket.onclose = ({ code }) => {
    document.body.classList.add("offline");
    $("connection").hidden = false;
    $("connection").textContent = code === GOING_AWAY
      ? "procgen-kit has stopped. Start it again, and open the new URL that it prints."
      : "No connection to procgen-kit. Trying again…";
    if (code !== GOING_AWAY) setTimeout(() => connect(receive), 1000);
  };
}
