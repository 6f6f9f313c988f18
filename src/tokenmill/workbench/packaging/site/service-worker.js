// Keeps the page's own files for use without a network, and adds the headers that allow threads,
// which most static hosts cannot send. The runtime stores the model's files by itself.
const CACHE = `tokenmill page ${registration.scope}`;
// A stored file serves if the host is silent for so long.
const PATIENCE_MS = 3000;

function isolated(response) {
  if (!response.ok) return response;
  const headers = new Headers(response.headers);
  headers.set("Cross-Origin-Opener-Policy", "same-origin");
  headers.set("Cross-Origin-Embedder-Policy", "require-corp");
  return new Response(response.body, { status: response.status, headers });
}

/** The host goes first, so that the page is never older than its model. */
async function respond(event) {
  const key = new URL(event.request.url);
  key.search = "";
  key.pathname = key.pathname.replace(/\/index\.html$/, "/");
  const cache = await caches.open(CACHE);
  const fetching = fetch(event.request).then((response) => {
    // The runtime reports a full storage, when it stores the model.
    if (response.status === 200) event.waitUntil(cache.put(key, response.clone()).catch(() => {}));
    return response;
  });
  const stored = await cache.match(key);
  if (!stored) return fetching;
  const silence = new Promise((resolve) => setTimeout(resolve, PATIENCE_MS));
  const fresh = await Promise.race([fetching.catch(() => null), silence]);
  return fresh && fresh.status < 500 ? fresh : stored;
}

addEventListener("install", () => skipWaiting());
addEventListener("fetch", (event) => {
  const { method, url } = event.request;
  // Other pages of the host are left alone, even those below this folder.
  const path = url.startsWith(registration.scope) && url.slice(registration.scope.length);
  const isOwn = /^((index\.html)?([?#]|$)|site[.-]|assets\/|runtime\/)/.test(path);
  if (method === "GET" && isOwn) {
    event.respondWith(respond(event).then(isolated));
  }
});
