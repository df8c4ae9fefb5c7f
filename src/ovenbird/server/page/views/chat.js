// The conversation on the screen. Whenever an owner of state reports a change, it is drawn again.

import * as actions from "../state/actions.js";
import { ApiError } from "../state/api.js";
import { changed as conversationChanged } from "../state/conversation.js";
import * as drafts from "../state/drafts.js";
import { causeOf, failureOf, obstacle } from "../state/failures.js";
import * as models from "../state/models.js";
import { attachmentsIn } from "../state/prompt.js";
import * as pull from "../state/pull.js";
import * as sizes from "../state/sizes.js";
import * as writers from "../state/writers.js";
import * as composer from "./composer.js";
import { byId, isTouchScreen, setText } from "./dom.js";
import { gettingView } from "./getting.js";
import { clearNotice, fillProblem, showNotice } from "./notice.js";
import { offersFor } from "./problems.js";
import { followEnd } from "./scroller.js";
import { openSettings } from "./settings.js";
import { badgesOf, closeSwitcher, drawSwitcher } from "./switcher.js";
import { Transcript } from "./transcript.js";

let shown;
let transcript;

export const current = () => shown;

/** With `turn`, on that turn's branch and at its place. */
export function show(conversation, turn) {
  transcript?.close();
  shown = conversation;
  transcript = new Transcript(conversation, { answer, saveEdit, settle });
  if (turn) conversation.visit(turn);
  settle();
  if (turn) transcript.point(turn);
  else followEnd();
}

function draw() {
  if (!shown) return;
  transcript.draw();
  composer.draw(shown);
  drawSwitcher(shown);
  drawOpening();
  drawObstacle();
}

/** The system prompt and, until there is a turn, the welcome. */
function drawOpening() {
  const { system = "" } = shown.settings;
  const model = models.find(models.nameFor(shown));
  const isEmpty = !shown.turns.length;
  const hasNoModel = models.list()?.length === 0;
  byId("system").hidden = !system;
  setText(byId("system").querySelector("span"), system);
  byId("welcome").hidden = !isEmpty || hasNoModel;
  byId("first-model").hidden = !isEmpty || !hasNoModel;
  if (isEmpty) byId("welcome").querySelector(".badges").replaceChildren(...(model ? badgesOf(model) : []));
}

/** What would stop the next message, unless the page says so already. */
function drawObstacle() {
  const { attachments: unsent } = drafts.at(actions.placeOf(shown));
  const attachments = [...attachmentsIn(actions.historyOf(shown)), ...unsent];
  const failure = obstacle(shown, attachments);
  const said = byId("first-model").hidden ? shown.path.at(-1)?.failure?.kind : "no-model";
  if (!failure || failure.kind === said || writers.of(shown.id)) return fillProblem(byId("obstacle"));
  fillProblem(byId("obstacle"), failure.text, offersFor(shown, failure, { attachments, retry: models.refresh }));
}

/** What follows any action of the user's. On a touch screen, focus would raise the keyboard over the reply. */
function settle() {
  clearNotice();
  draw();
  if (!isTouchScreen()) composer.focus();
}

function send() {
  actions.send(shown);
  if (shown.isStored) history.replaceState(null, "", `#${shown.id}`);
  settle();
  followEnd();
}

async function answer(question) {
  const conversation = shown;
  const answering = actions.answer(conversation, question);
  settle();
  followEnd();
  const failure = await answering;
  // If an earlier reply has come back in its place, no turn shows the failure.
  const attachments = attachmentsIn([...conversation.before(question), question]);
  const isShown = conversation.path.at(-1)?.failure === failure;
  if (!failure || isShown || conversation !== shown) return;
  const retry = () => answer(question);
  showNotice(failure.text, { offers: offersFor(conversation, failure, { attachments, retry }) });
}

function saveEdit(turn, message) {
  actions.saveEdit(shown, turn, message);
  if (turn.role === "user") followEnd();
}

function stop() {
  writers.stop(shown.id);
  settle();
}

function reportFile(error, file) {
  if (!(error instanceof ApiError)) return showNotice(error.message);
  if (error.status === 400) return showNotice(`${causeOf(error).replace(/^the/, "The")}.`);
  showNotice(`${file.name} was not attached. ${failureOf(error).text}`);
}

composer.listen({ send, stop });
// The browser's own search finds only what is drawn.
addEventListener("keydown", ({ key, ctrlKey, metaKey }) => key === "f" && (ctrlKey || metaKey) && transcript.drawFrom(0));
for (const id of ["open-settings", "system"]) byId(id).addEventListener("click", () => openSettings(shown));
for (const id of ["first-model", "another-model"]) byId(id).append(gettingView());

for (const signal of [conversationChanged, writers.changed]) signal.listen((one) => one === shown && draw());
for (const signal of [drafts.changed, models.changed, sizes.changed]) signal.listen(draw);
writers.grew.listen((reply) => reply.conversation === shown?.id && transcript.drawGrowing(reply));
drafts.failed.listen(reportFile);
pull.succeeded.listen((name) => {
  if (models.find(name) && !shown.isStored) models.choose(shown, name);
  if (!shown.isStored) closeSwitcher();
});
