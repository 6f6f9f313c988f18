// State that lives outside the components, so that it outlasts what is on the screen.
import { useLayoutEffect, useState } from "./vendor.js";

export class Observable {
  #listeners = new Set();

  /** Returns the function that unsubscribes. */
  subscribe(listener) {
    this.#listeners.add(listener);
    return () => this.#listeners.delete(listener);
  }

  notify() {
    for (const listener of this.#listeners) listener();
  }
}

/** Makes the observable once, and redraws the component whenever it changes. */
export function useObservable(create) {
  const [observable] = useState(create);
  const [, redraw] = useState();
  useLayoutEffect(() => observable.subscribe(() => redraw({})), []);
  return observable;
}
