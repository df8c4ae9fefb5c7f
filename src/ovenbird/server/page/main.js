// Starts the page, and follows the address: #ID is a stored conversation, #ID/TURN a turn in it, and none is a new chat.
//
// Each module in state/ owns one piece of state, knows nothing of the document, and emits a signal when it changes.
// Those in views/ draw that state and keep none of it. Start reading at state/conversation.js, the tree of turns, then
// state/actions.js, which says what each action does to it.

import { placeOf, placesIn } from "./state/actions.js";
import * as drafts from "./state/drafts.js";
import * as library from "./state/library.js";
import * as models from "./state/models.js";
import * as store from "./state/store.js";
import "./views/backup.js";
import * as chat from "./views/chat.js";
import { byId } from "./views/dom.js";
import { showNotice } from "./views/notice.js";
import { askForKey } from "./views/settings.js";
import * as sidebar from "./views/sidebar.js";

async function followAddress() {
  const address = location.hash;
  const [id, turn] = address.slice(1).split("/");
  const conversation = (id && (await library.open(id))) || library.newChat();
  const places = [placeOf(conversation), ...placesIn(conversation)];
  await drafts.restore(places);
  if (address !== location.hash) return;
  chat.show(conversation, conversation.turn(turn));
  // The turn has been shown, and a reload should not go back to its branch.
  history.replaceState(null, "", conversation.isStored ? `#${id}` : location.pathname);
  sidebar.draw();
  drafts.inherit(places);
}

function startNewChat() {
  if (location.hash) history.pushState(null, "", location.pathname);
  return followAddress();
}

async function onDeleted(conversation, isElsewhere) {
  const hadDrafts = isElsewhere && drafts.rescue(placesIn(conversation));
  const wasShown = conversation === chat.current();
  if (wasShown) await startNewChat();
  if (!isElsewhere || !(wasShown || hadDrafts)) return;
  const rescue = hadDrafts ? " What you had typed there is in the new chat." : "";
  showNotice(`Another tab deleted “${conversation.summary.title}”.${rescue}`, { isCalm: true });
}

store.failed.listen(showNotice);
library.deleted.listen(onDeleted);
addEventListener("hashchange", followAddress);
byId("new-chat").addEventListener("click", startNewChat);

await Promise.all([followAddress(), library.loadList(), models.refresh()]);
if (models.error()?.status === 401) askForKey();
