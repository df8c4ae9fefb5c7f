// Starts the page, and follows the address: #ID is a stored conversation, and none is a new one.
//
// Start reading at conversation.js, the tree of turns, then chat.js, which says what each action does to it.
// store.js alone knows IndexedDB, and api.js alone knows the server.

import * as chat from "./chat.js";
import * as composer from "./composer.js";
import { byId, isTouchScreen } from "./dom.js";
import { reportFailure } from "./failure.js";
import * as library from "./library.js";
import * as models from "./models.js";
import { clearProblem, showProblem } from "./problem.js";
import * as settings from "./settings.js";
import * as sidebar from "./sidebar.js";
import * as store from "./store.js";

async function followAddress() {
  const id = location.hash.slice(1);
  const conversation = id ? await library.load(id) : library.open();
  if (id === location.hash.slice(1)) chat.show(conversation);
}

function startNewChat() {
  if (location.hash) history.pushState(null, "", location.pathname);
  followAddress();
}

function onDeleted(id) {
  library.forget(id);
  if (id === chat.current().id) startNewChat();
  else sidebar.refresh();
}

async function onChangeElsewhere({ id, deleted }) {
  if (deleted) return onDeleted(id);
  sidebar.refresh();
  if (id !== chat.current().id) return;
  await chat.current().load();
  chat.draw();
}

async function loadModels() {
  try {
    await models.load(chat.current().summary.model);
    if (!models.chosen()) showProblem("This server has no chat model.", { label: "Look again", run: reconnect });
  } catch (error) {
    reportFailure(error, reconnect);
  }
}

function reconnect() {
  clearProblem();
  loadModels();
}

await followAddress();

addEventListener("hashchange", followAddress);
byId("new-chat").addEventListener("click", startNewChat);
composer.listen({ send: chat.send, stop: chat.stop });
sidebar.listen({ onDeleted });
settings.onKeyChange(reconnect);
store.onChangeElsewhere(onChangeElsewhere);
models.onChange((model) => chat.current().isEmpty || chat.current().update({ model }));
byId("composer").querySelector("fieldset").disabled = false;
if (!isTouchScreen()) composer.focus();
loadModels();
