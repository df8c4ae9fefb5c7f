// Small helpers that every view uses.

const MIRRORED_CHARACTERS = 4000; // more than fill a box at its tallest

export const byId = (id) => document.getElementById(id);
export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);
export const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Text that is the same is not touched, so it stays selected and is not read aloud again. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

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

/** Makes `old` look like `fresh`, keeping the nodes that it can: they may be selected, scrolled or half clicked. */
export function patch(old, fresh) {
  if (old instanceof Text && fresh instanceof Text && fresh.data.startsWith(old.data)) {
    return old.appendData(fresh.data.slice(old.length));
  }
  if (old.isEqualNode(fresh) || (old.localName === "button" && fresh.localName === "button")) return;
  if (!old.cloneNode().isEqualNode(fresh.cloneNode())) return old.replaceWith(fresh);
  const [olds, freshes] = [[...old.childNodes], [...fresh.childNodes]];
  for (const [index, child] of freshes.entries()) {
    if (olds[index]) patch(olds[index], child);
    else old.append(child);
  }
  for (const child of olds.slice(freshes.length)) child.remove();
}

/** Calls `actions[name](button)` for a click on a button inside `view` whose `data-action` is that name. */
export function onAction(view, actions) {
  view.addEventListener("click", ({ target }) => {
    const button = target.closest("[data-action]");
    if (button) actions[button.dataset.action]?.(button);
  });
}

/** Sets a text box's value. Its parent, of the class "grows", has a hidden copy that gives it its height. */
export function fill(box, text) {
  if (box.value !== text) box.value = text;
  box.parentElement.dataset.text = text.slice(0, MIRRORED_CHARACTERS);
}

/** Plain HTTP from another machine has no clipboard, so there `view` is selected for the user to copy. */
export async function copy(button, text, view) {
  if (!navigator.clipboard) return getSelection().selectAllChildren(view);
  await navigator.clipboard.writeText(text);
  button.classList.add("copied");
  setTimeout(() => button.classList.remove("copied"), 1500);
}

export function download({ name, blob }) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Shows a dialog. Resolves to whether its form was submitted, as opposed to cancelled. */
export function ask(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

onAction(document, {
  "close-dialog": (button) => button.closest("dialog").close(),
  "copy-code": (button) => {
    const code = button.closest("figure").querySelector("code");
    copy(button, code.textContent, code);
  },
});

// A press on the backdrop closes a dialog that has nothing to lose.
document.addEventListener("click", ({ target }) => target.matches("dialog.light") && target.close());
