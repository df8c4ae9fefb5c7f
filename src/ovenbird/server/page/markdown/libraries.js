// Typesetting formulas and colouring code. Each library is fetched when it is first needed; until then, and if it
// fails, the text is shown as it was written.

const MAX_COLOURED = 50_000; // characters in one block
const ENTITIES = { "&lt;": "<", "&gt;": ">", "&amp;": "&", "&quot;": '"', "&#x27;": "'" };

/** A function that runs `work(library)`: at once if the library is here, so that a growing reply does not flicker. */
function onDemand(load) {
  let library;
  let loading;
  return (work) => {
    if (library) return work(library);
    loading ??= load().then((module) => (library = module.default));
    loading.then(work, () => (loading = undefined));
  };
}

const withHighlighter = onDemand(() => import("../vendor/highlight.js"));
const withTemml = onDemand(() => {
  const href = new URL("../vendor/temml.css", import.meta.url);
  document.head.prepend(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));
  return import("../vendor/temml.js");
});

/** Replaces the view's text with the formula in MathML. */
export function typeset(view, tex, isDisplay) {
  withTemml((temml) => {
    const holder = document.createElement("span");
    try {
      temml.render(tex, holder, { displayMode: isDisplay, annotate: true, throwOnError: true, maxSize: [20, 200] });
    } catch {
      return;
    }
    // \label and \ref would give a reply the say over ids and addresses.
    for (const name of ["id", "href"]) holder.querySelectorAll(`[${name}]`).forEach((node) => node.removeAttribute(name));
    view.replaceChildren(...holder.childNodes);
  });
}

/** The library writes spans and escaped text as HTML. They are rebuilt here, since the page may parse no HTML. */
export function colour(code, language) {
  withHighlighter((highlighter) => {
    const text = code.textContent;
    if (text.length > MAX_COLOURED || !highlighter.getLanguage(language)) return;
    const html = highlighter.highlight(text, { language, ignoreIllegals: true }).value;
    const open = [code];
    code.replaceChildren();
    for (const [piece, className] of html.matchAll(/<span class="([^"]*)">|<\/span>|[^<]+/g)) {
      if (className) open.push(open.at(-1).appendChild(Object.assign(document.createElement("span"), { className })));
      else if (piece === "</span>") open.pop();
      else open.at(-1).append(piece.replace(/&[#\w]+;/g, (entity) => ENTITIES[entity]));
    }
  });
}
