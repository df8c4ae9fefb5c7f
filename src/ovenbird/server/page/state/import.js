// Reading a JSON export. The file is not trusted, so its shapes are checked here, and they are those of what is stored.

import { VERSION } from "./export.js";
import { SETTINGS } from "./preferences.js";
import * as store from "./store.js";
import { upgradeConversation } from "./upgrade.js";

const MAX_MIB = 500; // A browser's longest string is little more.

// A shape is the name of a type, a pattern for a string, a list of one shape, or an object of them.
// A key that ends in "?" may be left out.
const ID = /^[\w-]{1,64}$/;
const PICTURE = /^data:image\/[\w.+-]+;base64,/;

const PARTS = {
  text: { type: "string", text: "string" },
  image_url: { type: "string", image_url: { url: PICTURE } },
  input_audio: { type: "string", input_audio: { data: "string", format: /^[a-z\d]{1,8}$/ } },
};
const partShape = (part) => (Object.hasOwn(PARTS, part?.type) ? PARTS[part.type] : { type: /^text$/ });

const ATTACHMENT = { id: ID, kind: /^(picture|sound|document)$/, name: "string", parts: [partShape], "tokens?": "number" };

const TURN = {
  id: ID,
  "parent?": ID,
  created: "number",
  "visited?": "number", // when it was last chosen among its siblings
  role: /^(user|assistant)$/,
  content: "string",
  "attachments?": [ATTACHMENT],
  "failure?": { kind: "string", text: "string", "model?": "string" },
  // A reply has these too.
  "model?": "string",
  "reasoning?": "string",
  "ending?": "string", // none while it is being written
  "edited?": "boolean",
  "promptTokens?": "number",
  "tokens?": "number",
  "seconds?": "number", // from its first token to its last
  "skipped?": "number", // the oldest turns that the model went without, because the context was full
  "missing?": "number", // the attachments that the model could not take in
};

const CONVERSATION = {
  id: ID,
  title: "string",
  updated: "number",
  "model?": "string",
  settings: Object.fromEntries(Object.entries(SETTINGS).map(([name, type]) => [`${name}?`, type])),
  "overflow?": /^(drop_oldest|error)$/, // the user's answer to a full context
  "waived?": [ID], // the attachments that the user agreed to go without
  turns: [TURN],
};

class Flaw extends Error {}

/** Resolves to the numbers of {conversations, turns} that were new. A file with any flaw adds nothing. */
export async function importFile(file) {
  if (file.size > MAX_MIB << 20) throw new Error(`${file.name} is over the limit of ${MAX_MIB} MiB.`);
  let conversations;
  try {
    conversations = [JSON.parse(await file.text())].flat().map(read);
  } catch (error) {
    const cause = error instanceof Flaw ? error.message : "it is not a JSON export of this page, or it is cut short";
    throw new Error(`${file.name} cannot be imported: ${cause}.`);
  }
  const distinct = new Map(conversations.map((conversation) => [conversation.summary.id, conversation]));
  const added = await store.add([...distinct.values()], { isImport: true });
  if (!added) throw new Error(`${file.name} does not fit in the browser’s storage.`);
  return added;
}

function read(given) {
  if (given.version > VERSION) throw new Flaw("it comes from a newer Ovenbird");
  if (given.version === 1) {
    const { summary, turns } = upgradeConversation(given, given.turns, {});
    given = { ...summary, turns };
  } else if (given.version !== VERSION) {
    throw new Flaw("it is not a JSON export of this page");
  }
  const { turns, ...summary } = checked(given, CONVERSATION, "conversation");
  checkTree(turns);
  return { summary, turns: turns.map((turn) => ({ parent: null, ...turn, conversation: summary.id })) };
}

/** A copy of `value` with only what the shape has. */
function checked(value, shape, name) {
  const require = (isRight) => {
    if (!isRight) throw new Flaw(`${name} is missing or wrong`);
    return value;
  };
  if (typeof shape === "function") return checked(value, shape(value), name);
  if (typeof shape === "string") return require(typeof value === shape);
  if (shape instanceof RegExp) return require(typeof value === "string" && shape.test(value));
  if (Array.isArray(shape)) {
    return require(Array.isArray(value)).map((item, index) => checked(item, shape[0], `${name}[${index}]`));
  }
  require(typeof value === "object" && value !== null);
  const copy = {};
  for (const [key, inner] of Object.entries(shape)) {
    const field = key.replace("?", "");
    if (field === key || (value[field] ?? null) !== null) copy[field] = checked(value[field], inner, `${name}.${field}`);
  }
  return copy;
}

function checkTree(turns) {
  const children = Map.groupBy(turns, (turn) => turn.parent);
  const reached = new Set([undefined]);
  for (const id of reached) children.get(id)?.forEach((turn) => reached.add(turn.id));
  if (reached.size !== turns.length + 1) throw new Flaw("a turn is there twice, or follows one that is missing");
}
