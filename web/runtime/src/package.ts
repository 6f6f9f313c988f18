// Reads a package's files from the browser's storage or from their host, and checks each one.
import { damagedFile, download } from "./download.ts";
import { EngineError, megabytes, messageOf } from "./errors.ts";
import { MANIFEST, type Manifest, VERSION } from "./manifest.ts";
import { cacheNameOf } from "./storage.ts";

const FILES_AT_ONCE = 3;
// A stored manifest serves if the host is silent for so long.
const MANIFEST_PATIENCE_MS = 5000;
const LONGEST_MANIFEST_WAIT_MS = 60_000;

type Bytes = Uint8Array<ArrayBuffer>;
export type OnProgress = (loaded: number, total: number, isDownloading: boolean) => void;

async function sha256(content: Bytes): Promise<string> {
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", content));
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

async function fetchManifest(url: URL, cache: Cache | undefined): Promise<string> {
  const stored = await cache?.match(url);
  try {
    const signal = AbortSignal.timeout(stored ? MANIFEST_PATIENCE_MS : LONGEST_MANIFEST_WAIT_MS);
    const response = await fetch(url, { cache: "no-store", signal });
    if (!response.ok) throw new Error(`the host answers with status ${response.status}`);
    return await response.text();
  } catch (error) {
    if (stored) return stored.text();
    throw new EngineError("download_failed", `${url} cannot be fetched: ${messageOf(error)}.`);
  }
}

function parseManifest(url: URL, text: string): Manifest {
  let manifest: Manifest | null;
  try {
    manifest = JSON.parse(text);
  } catch {
    throw damagedFile(url, "it is not JSON");
  }
  if (manifest && manifest.version > VERSION) {
    const versions = `has version ${manifest.version}, and this runtime reads up to ${VERSION}`;
    throw new EngineError("unsupported", `The package ${versions}. Update the runtime.`);
  }
  if (!manifest?.files || !manifest.cpu) throw damagedFile(url, "it is not a package's manifest");
  return manifest;
}

async function openCache(folder: URL): Promise<Cache> {
  try {
    return await caches.open(cacheNameOf(folder));
  } catch (error) {
    const problem = `This browser lets the page store nothing: ${messageOf(error)}`;
    throw new EngineError("storage_full", problem);
  }
}

export class Package {
  /** The bytes that have arrived of each file that the engine needs. */
  private loaded = new Map<string, number>();

  private constructor(
    private readonly folder: URL,
    readonly manifest: Manifest,
    private readonly cache: Cache | undefined,
    private readonly onProgress: OnProgress,
  ) {}

  static async open(folder: URL, usesCache: boolean, onProgress: OnProgress): Promise<Package> {
    const cache = usesCache ? await openCache(folder) : undefined;
    const url = new URL(MANIFEST, folder);
    const manifest = parseManifest(url, await fetchManifest(url, cache));
    return new Package(folder, manifest, cache, onProgress);
  }

  /** Names the files that make up the whole of the progress. */
  expect(names: string[]): void {
    this.loaded = new Map(names.map((name) => [name, 0]));
  }

  bytesOf(names: Iterable<string>): number {
    return [...names].reduce((sum, name) => sum + this.entry(name).bytes, 0);
  }

  async read(name: string): Promise<Bytes> {
    const entry = this.entry(name);
    const stored = await this.readStored(name);
    if (stored && (await sha256(stored)) === entry.sha256) {
      this.report(name, entry.bytes, false);
      return stored;
    }
    const url = new URL(name, this.folder);
    const content = await download(url, entry.bytes, (bytes) => this.report(name, bytes, true));
    if ((await sha256(content)) !== entry.sha256) throw damagedFile(url, "its checksum is wrong");
    await this.store(this.keyOf(name), content);
    return content;
  }

  async readJson<T>(name: string): Promise<T> {
    return JSON.parse(new TextDecoder().decode(await this.read(name)));
  }

  /** Yields the files in order, while the next few arrive. */
  async *readAll(names: string[]): AsyncGenerator<Bytes> {
    const waiting = [...names];
    const started: Promise<Bytes>[] = [];
    while (waiting.length || started.length) {
      for (const name of waiting.splice(0, FILES_AT_ONCE - started.length)) {
        const reading = this.read(name);
        reading.catch(() => {}); // It is thrown in its turn.
        started.push(reading);
      }
      yield await started.shift()!;
    }
  }

  /** Makes this the version that loads without a network. */
  async keep(): Promise<void> {
    const [key, text] = [new URL(MANIFEST, this.folder).href, JSON.stringify(this.manifest)];
    const stored = await this.cache?.match(key);
    if ((await stored?.text()) !== text) await this.store(key, text);
    await this.deleteEarlierFiles();
  }

  private entry(name: string): Manifest["files"][string] {
    const entry = this.manifest.files[name];
    if (!entry) throw damagedFile(new URL(MANIFEST, this.folder), `it does not list ${name}`);
    return entry;
  }

  private keyOf(name: string): string {
    return `${new URL(name, this.folder)}?sha256=${this.entry(name).sha256}`;
  }

  /** A stored file that cannot be read is downloaded again. */
  private async readStored(name: string): Promise<Bytes | undefined> {
    const response = await this.cache?.match(this.keyOf(name));
    const content = await response?.arrayBuffer().catch(() => undefined);
    return content && new Uint8Array(content);
  }

  private async store(key: string, content: Bytes | string): Promise<void> {
    const put = async () => this.cache?.put(key, new Response(content));
    try {
      await put().catch(() => this.deleteEarlierFiles().then(put));
    } catch (error) {
      const size = megabytes(this.bytesOf(this.loaded.keys()));
      const isFull = error instanceof Error && error.name === "QuotaExceededError";
      const problem = isFull
        ? `The browser's storage for this site is too full for the model's ${size}. ` +
          "Free some disk space, or leave private browsing."
        : `The browser cannot store the model's ${size}: ${messageOf(error)}`;
      throw new EngineError("storage_full", problem);
    }
  }

  private async deleteEarlierFiles(): Promise<void> {
    const current = new Set(Object.keys(this.manifest.files).map((name) => this.keyOf(name)));
    current.add(new URL(MANIFEST, this.folder).href);
    for (const request of (await this.cache?.keys()) ?? []) {
      if (!current.has(request.url)) await this.cache?.delete(request);
    }
  }

  private report(name: string, bytes: number, isDownloading: boolean): void {
    if (!this.loaded.has(name)) return;
    this.loaded.set(name, bytes);
    const loaded = [...this.loaded.values()].reduce((sum, own) => sum + own);
    this.onProgress(loaded, this.bytesOf(this.loaded.keys()), isDownloading);
  }
}
