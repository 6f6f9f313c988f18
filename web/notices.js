import { readdirSync, readFileSync } from "node:fs";

/** The licences of the npm packages in a bundle, from esbuild's metafile. */
export function noticesOf({ inputs }) {
  const names = Object.keys(inputs).map(
    (path) => path.match(/^node_modules\/((@[^/]+\/)?[^/]+)/)?.[1],
  );
  const notices = [...new Set(names.filter(Boolean))].sort().map((name) => {
    const folder = `node_modules/${name}`;
    const { version } = JSON.parse(readFileSync(`${folder}/package.json`));
    const licence = readdirSync(folder).find((file) => /^licen[cs]e(\.\w+)?$/i.test(file));
    return `# ${name} ${version}\n\n${readFileSync(`${folder}/${licence}`, "utf8").trim()}\n`;
  });
  return notices.join("\n");
}
