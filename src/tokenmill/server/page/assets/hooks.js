import { call, pathOf } from "./api.js";
import { useEffect, useRef, useState } from "./vendor.js";

const POLL_MS = 1000;
const SAMPLES_KEPT = 180;

/** State that outlasts a reload. */
export function useStored(name, initial) {
  const key = `tokenmill.${name}`;
  const [value, setValue] = useState(() => JSON.parse(localStorage.getItem(key)) ?? initial);
  const store = (next) => {
    localStorage.setItem(key, JSON.stringify(next));
    setValue(next);
  };
  return [value, store];
}

/** The latest answers of /status, oldest first, and why the last poll failed. */
export function useStatus() {
  const [state, setState] = useState({ samples: [], error: null });
  const [epoch, setEpoch] = useState(0);
  useEffect(() => {
    const stop = new AbortController();
    let timer;
    async function poll() {
      try {
        const status = await call("status", { signal: stop.signal });
        const sample = { ...status, time: Date.now() / 1000 };
        setState(({ samples }) => ({ samples: [...samples, sample].slice(-SAMPLES_KEPT) }));
      } catch (error) {
        if (stop.signal.aborted) return;
        setState(({ samples }) => ({ samples, error }));
        if (error.status === 401) return;
      }
      timer = setTimeout(poll, document.hidden ? 10 * POLL_MS : POLL_MS);
    }
    poll();
    return () => {
      stop.abort();
      clearTimeout(timer);
    };
  }, [epoch]);
  return { ...state, refresh: () => setEpoch(epoch + 1) };
}

/** What the named model is for. Asking may make the server download it. */
export function useFacts(models, name) {
  const known = models.find((model) => model.name === name)?.facts;
  const [asked, setAsked] = useState({});
  useEffect(() => {
    if (!name || known) return;
    call(`describe/${pathOf(name)}`).then(
      (facts) => setAsked((all) => ({ ...all, [name]: { facts } })),
      (error) => setAsked((all) => ({ ...all, [name]: { error: error.message } })),
    );
  }, [name, Boolean(known)]);
  return known ? { facts: known } : (asked[name] ?? {});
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
