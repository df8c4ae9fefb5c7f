// Small helpers that every view uses.

export const byId = (id) => document.getElementById(id);
export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);
export const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;

/** Makes `nodes` the children of `parent`. Those already in place are not touched, so they keep focus and selection. */
export function setChildren(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.childNodes]) {
    if (!wanted.has(child)) child.remove();
  }
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** Calls `actions[name](button)` for a click on a button inside `view` whose `data-action` is that name. */
export function onAction(view, actions) {
  view.addEventListener("click", ({ target }) => {
    const button = target.closest("[data-action]");
    if (button) actions[button.dataset.action]?.(button);
  });
}

/** Plain HTTP from another machine has no clipboard, so there `view` is selected for the user to copy. */
export async function copy(button, text, view) {
  if (!navigator.clipboard) return getSelection().selectAllChildren(view);
  await navigator.clipboard.writeText(text);
  button.classList.add("copied");
  setTimeout(() => button.classList.remove("copied"), 1500);
}

/** Shows a dialog. Resolves to whether its form was submitted, as opposed to cancelled. */
export function ask(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

onAction(document, { "close-dialog": (button) => button.closest("dialog").close() });
