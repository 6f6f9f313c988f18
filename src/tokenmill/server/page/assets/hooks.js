import { useEffect, useRef, useState } from "./vendor.js";

export const readStored = (name, storage) => JSON.parse(storage.getItem(`tokenmill.${name}`));

/** A full storage must not stop the page. */
export function writeStored(name, value, storage) {
  try {
    storage.setItem(`tokenmill.${name}`, JSON.stringify(value));
  } catch (error) {
    console.warn(`${name} is not stored.`, error);
  }
}

/** State that outlasts a reload. A value that is too large to store lasts until then. */
export function useStored(name, initial, storage = localStorage) {
  const [value, setValue] = useState(() => readStored(name, storage) ?? initial);
  function store(next) {
    setValue(next);
    writeStored(name, next, storage);
  }
  return [value, store];
}

/** A function that never changes, and calls the one that the latest drawing passed. */
export function useLatest(callback) {
  const latest = useRef();
  latest.current = callback;
  return useRef((...given) => latest.current(...given)).current;
}

/** A map in state. Setting a key to `undefined` removes it. */
export function useMap() {
  const [map, setMap] = useState(new Map());
  const set = (key, value) =>
    setMap((earlier) => {
      const next = new Map(earlier);
      if (value === undefined) next.delete(key);
      else next.set(key, value);
      return next;
    });
  return [map, set];
}

/** One piece of work at a time, which `stop` or leaving the page aborts. */
export function useWork() {
  const [isBusy, setBusy] = useState(false);
  const running = useRef(null);
  const stop = () => running.current?.abort();
  useEffect(() => stop, []);
  async function start(work) {
    if (running.current) return;
    running.current = new AbortController();
    setBusy(true);
    try {
      await work(running.current.signal);
    } finally {
      running.current = null;
      setBusy(false);
    }
  }
  return { isBusy, start, stop };
}
