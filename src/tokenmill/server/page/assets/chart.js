import { SECONDS_KEPT } from "./polling.js";
import { html, uPlot, useLayoutEffect, useRef } from "./vendor.js";

const HEIGHT = 130;

function options(box, series, format, floor) {
  const colour = (name) => () => getComputedStyle(box).getPropertyValue(name);
  const axis = { stroke: colour("--muted"), font: "11px system-ui", ticks: { show: false } };
  const ago = (plot, ticks) => ticks.map((tick) => (tick ? `${-tick} s ago` : "now"));
  return {
    width: box.clientWidth,
    height: HEIGHT,
    padding: [8, 14, 0, 0],
    legend: { show: false },
    cursor: { show: false },
    scales: {
      x: { time: false, range: [-SECONDS_KEPT, 0] },
      y: { range: (plot, low, high) => [0, Math.max(1.1 * high || 0, floor)] },
    },
    axes: [
      { ...axis, size: 24, incrs: [60], space: 40, values: ago, grid: { show: false } },
      {
        ...axis,
        size: 54,
        space: 32,
        values: (plot, ticks) => ticks.map(format),
        grid: { stroke: colour("--line"), width: 1 },
      },
    ],
    series: [
      {},
      ...series.map((_, index) => ({
        stroke: colour(`--series-${index}`),
        width: 2,
        points: { show: false },
      })),
    ],
  };
}

/** `series` has pairs of a name and one of `seriesOf`. */
export function Chart({ title, times, series, format, floor = 1 }) {
  const [box, plot] = [useRef(), useRef()];
  useLayoutEffect(() => {
    plot.current = new uPlot(options(box.current, series, format, floor), [[]], box.current);
    const resize = new ResizeObserver(() =>
      plot.current.setSize({ width: box.current.clientWidth, height: HEIGHT }),
    );
    resize.observe(box.current);
    return () => {
      resize.disconnect();
      plot.current.destroy();
    };
  }, []);
  useLayoutEffect(() => {
    const ages = times.map((time) => time - times.at(-1));
    plot.current.setData([ages, ...series.map(([, { values }]) => values)]);
  });
  return html`<section class="card chart" aria-label=${title}>
    <h2>${title}</h2>
    <dl class="figures">
      ${series.map(
        ([name, { current }], index) =>
          html`<div>
            <dt class="series-${index}">${name}</dt>
            <dd>${Number.isFinite(current) ? format(current) : "–"}</dd>
          </div>`,
      )}
    </dl>
    <div ref=${box} aria-hidden="true" />
  </section>`;
}
