// Bundles the runtime into the Python package, beside the binaries that wasm.js has put there.
// The npm package, in dist/, is a copy of that folder with the types.
import { cpSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { build } from "esbuild";
import { noticesOf } from "../notices.js";

const built = "../src/tokenmill/workbench/packaging/site/runtime";

const { metafile } = await build({
  entryPoints: ["runtime/src/index.ts", "runtime/src/worker.ts"],
  outdir: built,
  external: ["./single.js", "./threads.js"],
  bundle: true,
  minify: true,
  format: "esm",
  target: "es2022",
  legalComments: "none",
  banner: { js: "// Built by `make web`. The licences are in licenses.txt." },
  metafile: true,
});
const notices = [noticesOf(metafile), readFileSync("runtime/wasm-licenses.txt", "utf8")];
writeFileSync(`${built}/licenses.txt`, notices.join("\n"));

rmSync("runtime/dist", { recursive: true, force: true });
cpSync(built, "runtime/dist", { recursive: true });
cpSync("../LICENSE", "runtime/dist/LICENSE");
