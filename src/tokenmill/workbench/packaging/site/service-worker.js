// Keeps the page's own files for use without a network, and adds the headers that allow threads,
// which most static hosts cannot send. The runtime stores the model's files by itself.
const CACHE = `tokenmill page ${registration.scope}`;
// A stored file serves if the host is silent for so long. Once the host has sent the page, its
// other files get longer, since stored ones may be of another release.
const PAGE_PATIENCE_MS = 3000;
const FILE_PATIENCE_MS = 60_000;
const OWN_FILES = /^((index\.html|site\.js|site\.css)?([?#]|$)|assets\/|runtime\/)/;

/** Until then, the files of a page that came from the storage come from there too. */
let storedUntil = 0;

function isolated(response) {
  if (!response.ok) return response;
  const headers = new Headers(response.headers);
  headers.set("Cross-Origin-Opener-Policy", "same-origin");
  headers.set("Cross-Origin-Embedder-Policy", "require-corp");
  headers.set("Cache-Control", "no-cache"); // Or the tab would reuse a file without asking.
  return new Response(response.body, { status: response.status, headers });
}

/** Another site, such as a server on the same port of localhost, may take the package's place. */
async function leaveIfRemoved() {
  const { status } = await fetch(location.href, { cache: "no-cache" });
  if (status !== 404 && status !== 410) return;
  await registration.unregister();
  await caches.delete(CACHE);
}

/** The host goes first, also past the HTTP cache, so that the page is never older than its model. */
async function respond(event) {
  const isPage = event.request.mode === "navigate";
  const key = new URL(event.request.url);
  key.search = "";
  key.pathname = key.pathname.replace(/\/index\.html$/, "/");
  const cache = await caches.open(CACHE);
  const stored = await cache.match(key);
  if (stored && !isPage && Date.now() < storedUntil) return stored;

  let fetching = fetch(event.request, { cache: "no-cache" });
  if (stored) {
    const patience = isPage ? PAGE_PATIENCE_MS : FILE_PATIENCE_MS;
    const silence = new Promise((resolve) => setTimeout(resolve, patience));
    fetching = Promise.race([fetching.catch(() => null), silence]);
  }
  const fresh = await fetching;
  const usesStored = stored && (!fresh || fresh.status >= 500);
  if (isPage) storedUntil = usesStored ? Date.now() + FILE_PATIENCE_MS : 0;
  if (usesStored) return stored;
  // The runtime reports a full storage, when it stores the model.
  if (fresh.status === 200) event.waitUntil(cache.put(key, fresh.clone()).catch(() => {}));
  if (isPage) event.waitUntil(leaveIfRemoved().catch(() => {}));
  return fresh;
}

addEventListener("install", () => skipWaiting());
addEventListener("fetch", (event) => {
  const { method, url } = event.request;
  // Other pages of the host are left alone, even those below this folder.
  const path = url.startsWith(registration.scope) && url.slice(registration.scope.length);
  if (method === "GET" && OWN_FILES.test(path)) {
    event.respondWith(respond(event).then(isolated));
  }
});
