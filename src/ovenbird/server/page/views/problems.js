// The ways on from each kind of failure.

import { waive } from "../state/actions.js";
import { unreadParts } from "../state/attachments.js";
import { obstacle, unreadable } from "../state/failures.js";
import * as models from "../state/models.js";
import { askForKey, openSettings } from "./settings.js";
import { openSwitcher, shortName } from "./switcher.js";

/** `attachments` are those that the request has. `retry` sends it again, and `edit` opens its message, if given. */
export function offersFor(conversation, { kind }, { attachments, retry, edit }) {
  const offer = (label, first) => ({ label, run: async () => (await first()) !== false && retry() });
  const again = { label: "Try again", run: retry };
  const use = ({ id }) => offer(`Switch to ${shortName(id)}`, () => models.choose(conversation, id));
  const pick = (label) => ({ label, run: () => openSwitcher(conversation) });
  const stands = obstacle(conversation, attachments)?.kind === kind; // It may have been cleared in another way.

  if (kind === "key") return [offer("Enter the key", askForKey)];
  if (kind === "full") {
    return [offer("Go on without the oldest turns", () => void conversation.update({ overflow: "drop_oldest" })), again];
  }
  if (kind === "system") return [offer("Change the system prompt", () => openSettings(conversation)), again];
  if (kind === "refused" && edit) return [{ label: "Edit the message", run: edit }, again];
  if (kind === "no-model" && stands) return [pick("Get a model")];
  if (kind === "model-gone" && stands) return [models.list().length === 1 ? use(models.list()[0]) : pick("Choose a model")];
  if (kind === "unreadable" && stands) {
    const count = unreadable(conversation, models.find(models.nameFor(conversation)), attachments).length;
    const able = models.list().filter((model) => attachments.every((one) => !unreadParts(model, one).length));
    const other = able.find(({ loaded }) => loaded) ?? able[0];
    const without = offer(`Go on without ${count === 1 ? "it" : "them"}`, () => waive(conversation, attachments));
    return [other ? use(other) : pick("Get one that can"), without];
  }
  return [again];
}
