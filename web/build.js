// Bundles the libraries into the Python package, so that installing it needs no Node.
import { writeFileSync } from "node:fs";
import { build } from "esbuild";
import { noticesOf } from "./notices.js";

const assets = "../src/tokenmill/server/page/assets";

const { metafile } = await build({
  entryPoints: { vendor: "libraries.js" },
  outdir: assets,
  loader: { ".woff2": "file" },
  assetNames: "vendor",
  bundle: true,
  minify: true,
  format: "esm",
  target: "es2022",
  legalComments: "none",
  banner: { js: "// Built by `make web`. The licences are in vendor.txt." },
  metafile: true,
});

writeFileSync(`${assets}/vendor.txt`, noticesOf(metafile));
