// Where the browser keeps a package: one cache for each URL, with the manifest stored last.
import { MANIFEST } from "./manifest.ts";

/** A package's folder. `url` may be relative to the page, and may lack its last slash. */
export function folderOf(url: string | URL): URL {
  const folder = new URL(url, location.href);
  if (!folder.pathname.endsWith("/")) folder.pathname += "/";
  return new URL(".", folder);
}

export function cacheNameOf(folder: URL): string {
  return `tokenmill package ${folder}`;
}

/** Whether the model has loaded once, so that it loads again without a network. */
export async function hasModelInCache(url: string | URL): Promise<boolean> {
  const folder = folderOf(url);
  return Boolean(await caches.match(new URL(MANIFEST, folder), { cacheName: cacheNameOf(folder) }));
}

export async function deleteModelFromCache(url: string | URL): Promise<void> {
  await caches.delete(cacheNameOf(folderOf(url)));
}
