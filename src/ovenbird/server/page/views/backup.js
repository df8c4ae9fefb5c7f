// The buttons that export every conversation, and import an export.

import { counted } from "../state/basics.js";
import { allAsJson } from "../state/export.js";
import { importFile } from "../state/import.js";
import { byId, download } from "./dom.js";
import { showNotice } from "./notice.js";
import { closeDrawer } from "./sidebar.js";

const picker = byId("import-picker");

async function importAll(files) {
  const total = { conversations: 0, turns: 0 };
  for (const file of files) {
    const added = await importFile(file);
    total.conversations += added.conversations;
    total.turns += added.turns;
  }
  if (total.conversations) return `Imported ${counted(total.conversations, "conversation")}.`;
  return total.turns ? `Imported ${counted(total.turns, "new turn")}.` : "All of that is here already.";
}

byId("export-all").addEventListener("click", async () => download(await allAsJson()));
byId("import").addEventListener("click", () => picker.click());
picker.addEventListener("change", async () => {
  const files = [...picker.files];
  picker.value = "";
  closeDrawer();
  showNotice("Importing…", { isCalm: true });
  try {
    showNotice(await importAll(files), { isCalm: true });
  } catch (error) {
    showNotice(error.message);
  }
});
