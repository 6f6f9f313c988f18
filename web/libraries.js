// All that the page takes from npm.
import htm from "htm";
import hljs from "highlight.js/lib/core";
import bash from "highlight.js/lib/languages/bash";
import cpp from "highlight.js/lib/languages/cpp";
import go from "highlight.js/lib/languages/go";
import java from "highlight.js/lib/languages/java";
import javascript from "highlight.js/lib/languages/javascript";
import json from "highlight.js/lib/languages/json";
import python from "highlight.js/lib/languages/python";
import rust from "highlight.js/lib/languages/rust";
import sql from "highlight.js/lib/languages/sql";
import xml from "highlight.js/lib/languages/xml";
import yaml from "highlight.js/lib/languages/yaml";
import { h } from "preact";
import "temml/dist/Temml-Local.css";
import "uplot/dist/uPlot.min.css";

const languages = { bash, cpp, go, java, javascript, json, python, rust, sql, xml, yaml };
for (const [name, language] of Object.entries(languages)) hljs.registerLanguage(name, language);
hljs.registerAliases(["c"], { languageName: "cpp" });
hljs.registerAliases(["ts", "typescript"], { languageName: "javascript" });

export const html = htm.bind(h);
export { hljs };
export { default as DOMPurify } from "dompurify";
export * as idb from "idb-keyval";
export { Marked } from "marked";
export { Component, render } from "preact";
export { useEffect, useId, useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
export { default as temml } from "temml";
export { default as uPlot } from "uplot";
