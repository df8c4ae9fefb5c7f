// What follows a failed request: plain words, and a way to try it again.

import { explain, showProblem } from "./problem.js";
import { askForKey } from "./settings.js";

export function reportFailure(error, retry) {
  if (error.status !== 401) return showProblem(explain(error), { label: "Try again", run: retry });
  const enterKey = async () => (await askForKey()) && retry();
  showProblem(explain(error), { label: "Enter the key", run: enterKey });
  enterKey();
}
