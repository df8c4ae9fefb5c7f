// A conversation as a file to download.

/** The path that is shown, for reading. */
export function exportMarkdown({ summary, path }) {
  const sections = path.map(({ role, model, content, images = [] }) => {
    const heading = role === "user" ? "You" : model || "Assistant";
    return [`## ${heading}`, ...images.map(({ url }) => `![image](${url})`), content].join("\n\n");
  });
  download(`${summary.title}.md`, `${[`# ${summary.title}`, ...sections].join("\n\n")}\n`, "text/markdown");
}

/** Everything: each branch, with its reasoning and images. */
export function exportJson({ summary, turns }) {
  download(`${summary.title}.json`, JSON.stringify({ version: 1, ...summary, turns }, null, 2), "application/json");
}

function download(name, text, type) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
