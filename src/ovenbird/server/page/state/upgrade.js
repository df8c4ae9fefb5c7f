// From version 1 of the stored conversations, and of their JSON export, to version 2.

import { newId } from "./basics.js";
import { defaultSettings } from "./preferences.js";

/** Version 1 had no settings in a conversation, and knew the shown path by its `leaf`. */
export function upgradeConversation({ leaf, ...summary }, oldTurns, settings) {
  const turns = new Map(oldTurns.map((turn) => [turn.id, upgradeTurn(turn)]));
  const visited = 1 + oldTurns.reduce((latest, turn) => Math.max(latest, turn.created), 0);
  for (let turn = turns.get(leaf); turn && !turn.visited; turn = turns.get(turn.parent)) turn.visited = visited;
  return { summary: { ...summary, settings }, turns: [...turns.values()] };
}

function upgradeTurn({ images, refused, ...turn }) {
  if (images) turn.attachments = images.map(upgradeImage);
  if (refused) turn.failure = { kind: "refused", text: "The server did not accept this message." };
  return turn;
}

function upgradeImage({ name, url }) {
  return { id: newId(), kind: "picture", name, parts: [{ type: "image_url", image_url: { url } }] };
}

/** Within the database's own upgrade, so it is all or nothing. `createTurns` makes the new store of turns. */
export function upgradeDatabase(transaction, createTurns) {
  const oldTurns = transaction.objectStore("turns");
  oldTurns.name = "old turns";
  const newTurns = createTurns();
  const settings = defaultSettings(); // These applied to every conversation.

  transaction.objectStore("conversations").openCursor().onsuccess = ({ target: { result: cursor } }) => {
    if (!cursor) return transaction.db.deleteObjectStore("old turns");
    oldTurns.index("conversation").getAll(cursor.key).onsuccess = ({ target }) => {
      const { summary, turns } = upgradeConversation(cursor.value, target.result, settings);
      for (const turn of turns) newTurns.put(turn);
      cursor.update(summary);
      cursor.continue();
    };
  };

  transaction.objectStore("attachments").openCursor().onsuccess = ({ target: { result: cursor } }) => {
    if (!cursor) return;
    // A draft is found by its text, so one with pictures alone needs an empty one.
    if (cursor.value.length) localStorage[`ovenbird.draft.${cursor.key}`] ??= "";
    cursor.update(cursor.value.map(upgradeImage));
    cursor.continue();
  };
}
