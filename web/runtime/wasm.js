// Compiles libtokenmill to WebAssembly, with emscripten from conda-forge.
//
//   node wasm.js build     writes the binaries, and their sources' digests to wasm-sources.json
//   node wasm.js check     fails if one of those sources has changed since; it needs no compiler
//   node wasm.js compare   runs tests/native/compare_kernels.cpp on both sets of kernels
import { execFile, execFileSync } from "node:child_process";
import { createHash } from "node:crypto";
import { existsSync, mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { availableParallelism, homedir } from "node:os";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";

const EMSCRIPTEN = "4.0.9";
const TOOLS =
  process.env.EMSCRIPTEN_PREFIX ?? `${homedir()}/.cache/tokenmill-emscripten-${EMSCRIPTEN}`;
const OBJECTS = "build/wasm";
const OUTPUT = "src/tokenmill/workbench/packaging/site/runtime";
const RECORD = "web/runtime/wasm-sources.json";
const SCRIPT = "web/runtime/wasm.js";

// Objects that were compiled for threads also link into a module without them.
const COMPILE = [
  ...["-std=c++20", "-pthread", "-msimd128", "-fwasm-exceptions", "-Inative", "-Inative/include"],
  ...["-ffp-contract=off", "-fno-math-errno", "-Wall", "-Wextra", "-DNDEBUG"],
];
// From -O2 on, a link runs wasm-opt, and conda-forge's is too old for this emscripten.
const LINK = [
  "-O1",
  "-Wno-version-check",
  "-fwasm-exceptions",
  "-sALLOW_MEMORY_GROWTH",
  "-sSTACK_SIZE=1MB",
];
const FUNCTIONS = [
  ...["last_error", "begin_open", "shard_memory", "commit_shard", "feed", "logits"],
  ...["keep_prefix", "sample_logits", "embed"],
];
const LINK_LIBRARY = [
  ...["--no-entry", "-sEXPORT_ES6", "-sENVIRONMENT=worker", "-sFILESYSTEM=0"],
  ...["-sIMPORTED_MEMORY", "-sINITIAL_MEMORY=16MB", "-sMAXIMUM_MEMORY=4GB"],
  ...["-sINCOMING_MODULE_JS_API=wasmMemory,locateFile", "-sDYNAMIC_EXECUTION=0"],
  `-sEXPORTED_FUNCTIONS=_malloc,_free,${FUNCTIONS.map((name) => `_tokenmill_${name}`)}`,
];
const THREADING = {
  single: [],
  threads: ["-pthread", "-Wno-pthreads-mem-growth", "-sPTHREAD_POOL_SIZE=Module.helpers"],
};
const WASM_KERNELS = ["-DTOKENMILL_ISA=wasm", "-DTOKENMILL_WASM"];
const KERNEL_SETS = { simd: WASM_KERNELS, relaxed: [...WASM_KERNELS, "-mrelaxed-simd"] };
const STANDARD_HEADERS = [
  ...["algorithm", "atomic", "chrono", "cmath", "condition_variable", "deque", "functional", "map"],
  ...["memory", "mutex", "numeric", "optional", "span", "sstream", "string", "thread", "vector"],
];
const OTHER_PLATFORMS = ["x86.cpp", "platform_windows.cpp"];

process.chdir(fileURLToPath(new URL("../..", import.meta.url)));

function sourcesIn(...folders) {
  const isWanted = (name) => name.endsWith(".cpp") && !OTHER_PLATFORMS.includes(name);
  const inFolder = (folder) => readdirSync(folder).filter(isWanted).sort();
  return folders.flatMap((folder) => inFolder(folder).map((name) => `${folder}/${name}`));
}
const librarySources = sourcesIn("native/library", "native/ops", "native/runtime");

function digestsOf(paths) {
  const digest = (path) => createHash("sha256").update(readFileSync(path)).digest("hex");
  const sorted = [...new Set(paths)].sort();
  return Object.fromEntries(
    sorted.map((path) => [path, existsSync(path) && digest(path).slice(0, 16)]),
  );
}

/** The paths that differ from their recorded digests, or that have none. */
function changedSince(digests, needed = []) {
  const now = digestsOf([...Object.keys(digests), ...needed]);
  return Object.keys(now).filter((path) => now[path] !== digests[path]);
}

// Each lane runs one program at a time.
const lanes = Array.from({ length: availableParallelism() }, (_, lane) => Promise.resolve(lane));
let admission = Promise.resolve();

async function run(program, parameters) {
  const env = { ...process.env, PATH: `${TOOLS}/bin:${process.env.PATH}` };
  let done;
  admission = admission.then(async () => {
    const lane = await Promise.race(lanes);
    done = promisify(execFile)(program, parameters, { env, maxBuffer: 1 << 26 });
    lanes[lane] = Promise.allSettled([done]).then(() => lane);
  });
  await admission;
  const { stdout, stderr } = await done;
  process.stdout.write(stdout + stderr);
}

function installTools() {
  if (existsSync(`${TOOLS}/bin/em++`)) return;
  const parameters = ["create", "-y", "-p", TOOLS, "-c", "conda-forge", `emscripten=${EMSCRIPTEN}`];
  execFileSync("micromamba", parameters, { stdio: "inherit" });
}

/** Resolves to the object's path and its sources' digests. An object that is current is kept. */
async function compile(group, source, ownFlags) {
  const object = `${OBJECTS}/${group}-${source.replaceAll("/", "-")}.o`;
  const flags = [...COMPILE, ...ownFlags];
  const earlier = existsSync(`${object}.json`) && JSON.parse(readFileSync(`${object}.json`));
  if (earlier.flags === flags.join(" ") && !changedSince(earlier.digests).length) return earlier;
  await run("em++", [...flags, "-MMD", "-MF", `${object}.d`, "-c", source, "-o", object]);
  const read = readFileSync(`${object}.d`, "utf8").split(/\s+/);
  const digests = digestsOf(read.filter((path) => /^(native|tests|build)\/.*[^:]$/.test(path)));
  const compiled = { object, flags: flags.join(" "), digests };
  writeFileSync(`${object}.json`, JSON.stringify(compiled));
  return compiled;
}

function compileAll(group, sources, flags) {
  return Promise.all(sources.map((source) => compile(group, source, flags)));
}

/** Parsing the standard headers for each file would take most of the time. */
async function compileLibrary() {
  const flags = ["-Os", "-DTOKENMILL_WITHOUT_PORTABLE"];
  const header = `${OBJECTS}/standard.h`;
  const content = STANDARD_HEADERS.map((name) => `#include <${name}>\n`).join("");
  if (!existsSync(header) || readFileSync(header, "utf8") !== content)
    writeFileSync(header, content);
  const { object } = await compile("header", header, [
    ...flags,
    "-xc++-header",
    "-fpch-instantiate-templates",
  ]);
  return compileAll("library", librarySources, [
    ...flags,
    "-Xclang",
    "-include-pch",
    "-Xclang",
    object,
  ]);
}

function compileKernels(set, flags = ["-O3", ...KERNEL_SETS[set]]) {
  const tables = ["integer", "attention", "float"].map(
    (part) => `native/kernels/${part}_table.cpp`,
  );
  return compileAll(set, tables, [...flags, "-DTOKENMILL_VECTOR_BYTES=16"]);
}

function link(objects, flags, output) {
  return run("em++", [...LINK, ...flags, ...objects.map(({ object }) => object), "-o", output]);
}

async function buildSet(set, library) {
  const [shared, kernels] = await Promise.all([library, compileKernels(set)]);
  const objects = [...shared, ...kernels];
  mkdirSync(`${OBJECTS}/${set}`, { recursive: true });
  const linking = Object.entries(THREADING).map(async ([threading, flags]) => {
    const stem = `${OBJECTS}/${set}/${threading}`;
    await link(objects, [...LINK_LIBRARY, ...flags], `${stem}.js`);
    writeFileSync(`${OUTPUT}/${set}-${threading}.wasm`, readFileSync(`${stem}.wasm`));
  });
  await Promise.all(linking);
  return objects.flatMap(({ digests }) => Object.keys(digests));
}

/** Both sets of kernels share a loader. */
async function copyLoader(threading) {
  const read = (set) => readFileSync(`${OBJECTS}/${set}/${threading}.js`, "utf8");
  const { transform } = await import("esbuild");
  const minified = async (set) =>
    (await transform(read(set), { minify: true, format: "esm" })).code;
  const loader = await minified("simd");
  if (loader !== (await minified("relaxed")))
    throw new Error(`The loaders of ${threading} differ.`);
  // The runtime always names the binary. An application's bundler would look for the default one.
  const defaultBinary = `new URL("${threading}.wasm",import.meta.url).href`;
  writeFileSync(`${OUTPUT}/${threading}.js`, loader.replace(defaultBinary, '""'));
}

async function build() {
  if (!staleFiles().length) return;
  installTools();
  for (const folder of [OBJECTS, OUTPUT]) mkdirSync(folder, { recursive: true });
  const library = compileLibrary();
  const sources = await Promise.all(Object.keys(KERNEL_SETS).map((set) => buildSet(set, library)));
  await Promise.all(Object.keys(THREADING).map(copyLoader));
  const outputs = readdirSync(OUTPUT).filter((name) => /\.wasm$|^(single|threads)\.js$/.test(name));
  const paths = [
    SCRIPT,
    ...sources.flat().filter((path) => path.startsWith("native/")),
    ...outputs.map((name) => `${OUTPUT}/${name}`),
  ];
  writeFileSync(RECORD, `${JSON.stringify(digestsOf(paths), null, 2)}\n`);
}

function staleFiles() {
  return changedSince(existsSync(RECORD) ? JSON.parse(readFileSync(RECORD)) : {}, librarySources);
}

function check() {
  const stale = staleFiles();
  if (!stale.length) return;
  console.error(`The WebAssembly binaries are older than ${stale.join(", ")}. Run \`make wasm\`.`);
  process.exitCode = 1;
}

async function compare() {
  installTools();
  mkdirSync(OBJECTS, { recursive: true });
  const device = ["device", "matrix", "memory", "platform_posix", "thread_pool"];
  const tests = ["tests/native/compare_kernels.cpp", "tests/native/matrix_cases.cpp"];
  const sources = [...device.map((name) => `native/runtime/${name}.cpp`), ...tests];
  const shared = await Promise.all([
    compileAll("compare", sources, ["-O1"]),
    compileKernels("portable", ["-O0", "-DTOKENMILL_ISA=portable"]),
  ]);
  for (const set of Object.keys(KERNEL_SETS)) {
    const program = `${OBJECTS}/compare-${set}.cjs`;
    await link([...shared.flat(), ...(await compileKernels(set))], [], program);
    await run("node", [program, "wasm"]);
  }
}

await { build, check, compare }[process.argv[2]]();
