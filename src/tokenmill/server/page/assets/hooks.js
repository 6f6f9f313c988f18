import { useEffect, useRef, useState } from "./vendor.js";

/** State that outlasts a reload. A value that is too large to store lasts until then. */
export function useStored(name, initial, storage = localStorage) {
  const key = `tokenmill.${name}`;
  const [value, setValue] = useState(() => JSON.parse(storage.getItem(key)) ?? initial);
  function store(next) {
    setValue(next);
    try {
      storage.setItem(key, JSON.stringify(next));
    } catch (error) {
      console.warn(`${key} is not stored.`, error);
    }
  }
  return [value, store];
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
