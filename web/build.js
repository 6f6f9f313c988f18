// Bundles the libraries into the Python package, so that installing it needs no Node.
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { build } from "esbuild";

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

const inputs = Object.keys(metafile.inputs).filter((path) => path.startsWith("node_modules/"));
const packages = [...new Set(inputs.map((path) => path.split("/")[1]))].sort();
const notices = packages.map((name) => {
  const folder = `node_modules/${name}`;
  const { version } = JSON.parse(readFileSync(`${folder}/package.json`));
  const licence = readdirSync(folder).find((file) => /^licen[cs]e(\.\w+)?$/i.test(file));
  return `# ${name} ${version}\n\n${readFileSync(`${folder}/${licence}`, "utf8").trim()}\n`;
});
writeFileSync(`${assets}/vendor.txt`, notices.join("\n"));
