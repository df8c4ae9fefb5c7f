// What every owner of state uses.

/** How an owner tells the views, and other owners, that its state has changed. */
export class Signal {
  #listeners = [];

  listen(listener) {
    this.#listeners.push(listener);
  }

  emit(...details) {
    for (const listener of this.#listeners) listener(...details);
  }
}

// crypto.randomUUID is missing over plain HTTP.
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Such as "1 token" or "2,048 tokens". */
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** A function that runs `work`. Calls that come while it runs are folded into one more run after it. */
export function oneAtATime(work) {
  let running = null;
  let isDue = false;
  async function run() {
    try {
      while (isDue) {
        isDue = false;
        await work();
      }
    } finally {
      running = null;
    }
  }
  return () => {
    isDue = true;
    return (running ??= run());
  };
}
