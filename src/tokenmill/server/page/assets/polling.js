// Asks the server for its status, once a second.
import { ServerError, call } from "./api.js";
import { useEffect, useState } from "./vendor.js";

export const SECONDS_KEPT = 180;
const POLL_MS = 1000;
const HIDDEN_POLL_MS = 10_000;
const SILENCE_MS = 5000;
// A connection that the network has dropped would otherwise be awaited for ever.
const GIVE_UP_MS = 30_000;

const silence = () => new ServerError("The server does not answer.", 0);

function withSample(samples, status) {
  const time = Date.now() / 1000;
  return [...samples.filter((sample) => sample.time >= time - SECONDS_KEPT), { time, status }];
}

/**
 * `status` is the last answer, and `error` says why there is no newer one.
 * `samples` has `{time, status}` for each poll, oldest first, with no status where it failed.
 */
export function useStatus() {
  const [state, setState] = useState({ status: null, samples: [], error: null });
  const [epoch, setEpoch] = useState(0);
  useEffect(() => {
    const stop = new AbortController();
    let timer;
    const noteFailure = (error) =>
      setState(({ status, samples }) => ({ status, samples: withSample(samples, null), error }));
    async function poll() {
      const signal = AbortSignal.any([stop.signal, AbortSignal.timeout(GIVE_UP_MS)]);
      const watch = setInterval(() => noteFailure(silence()), SILENCE_MS);
      try {
        const status = await call("status", { signal });
        setState(({ samples }) => ({ status, samples: withSample(samples, status), error: null }));
      } catch (error) {
        if (stop.signal.aborted) return;
        noteFailure(error instanceof ServerError ? error : silence());
        if (error.status === 401) return;
      } finally {
        clearInterval(watch);
      }
      timer = setTimeout(poll, document.hidden ? HIDDEN_POLL_MS : POLL_MS);
    }
    poll();
    return () => {
      stop.abort();
      clearTimeout(timer);
    };
  }, [epoch]);
  return { ...state, refresh: () => setEpoch((earlier) => earlier + 1) };
}
