// What wasm.js builds. The bundle imports these from beside itself.
declare module "*/threads.js" {
  export default function create(settings: object): Promise<import("./library.ts").Exports>;
}
declare module "*/single.js" {
  export default function create(settings: object): Promise<import("./library.ts").Exports>;
}
