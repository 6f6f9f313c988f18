// What a model is for.
import { server } from "./backend.js";
import { useEffect, useState } from "./vendor.js";

const RETRY_MS = 3000;

export const canChat = (facts) => !facts || ["chat", "caption"].includes(facts.use);

/** `{facts}`, `{error}`, or `{}` while it is asked. Asking may make the server download the model. */
export function useFacts(models, name, backend = server) {
  const known = models.find((model) => model.name === name)?.facts;
  const isServed = models.some((model) => model.name === name || model.adapters.includes(name));
  const [asked, setAsked] = useState(new Map());
  useEffect(() => {
    if (!isServed || known) return;
    let isWanted = true;
    const note = (answer) => setAsked((all) => new Map(all).set(name, answer));
    async function ask() {
      if (!isWanted) return;
      try {
        note({ facts: await backend.describe(name) });
      } catch (error) {
        note({ error: error.message });
        if (error.status === 0) setTimeout(ask, RETRY_MS);
      }
    }
    ask();
    return () => (isWanted = false);
  }, [name, isServed, Boolean(known)]);
  return known ? { facts: known } : (asked.get(name) ?? {});
}
