// Turns samples of the server's status into values over time. Null stands for no value.

// No poll is this late, unless the computer has slept.
const LONGEST_STEP_SECONDS = 90;
const SECONDS_CURRENT = 30;

const sum = (values) => values.reduce((total, value) => total + value, 0);
export const ratio = (amount, per) => (per > 0 ? amount / per : null);
export const level = ({ models }, name) => sum(models.map(({ counters }) => counters[name] ?? 0));
export const waiting = (status) =>
  level(status, "waiting_sequences") + sum(status.models.map((model) => model.waiting_requests));

/** How much a counter rose. It falls when a model is loaded again, or a replica leaves. */
function gain(before, after, name) {
  const earlier = new Map(before.models.map((model) => [model.name, model.counters[name] ?? 0]));
  const own = (model) => Math.max(0, (model.counters[name] ?? 0) - (earlier.get(model.name) ?? 0));
  return sum(after.models.map(own));
}

/** Each series has its `values`, and as `current` the latest one that still describes the server. */
export function seriesOf(samples) {
  const isAnswered = samples.map(
    ({ time, status }, index) =>
      Boolean(status) && time - (samples[index - 1]?.time ?? time) < LONGEST_STEP_SECONDS,
  );
  const isUnbroken = isAnswered.map((is, index) => is && isAnswered[index - 1]);
  const oldest = samples.at(-1).time - SECONDS_CURRENT;
  const firstCurrent =
    1 + samples.findLastIndex(({ time }, index) => !isUnbroken[index] || time < oldest);

  // `undefined` is a poll without a measurement, which a chart bridges. Null breaks its line.
  function series(measure) {
    const values = samples.map((sample, index) =>
      isUnbroken[index] ? (measure(sample, samples[index - 1]) ?? undefined) : null,
    );
    return { values, current: values.slice(firstCurrent).findLast(Number.isFinite) };
  }
  const gainOf = (now, before, name) => gain(before.status, now.status, name);
  return {
    levels(measure) {
      const values = samples.map(({ status }, index) =>
        isAnswered[index] ? measure(status) : null,
      );
      return { values, current: values.at(-1) };
    },
    rate: (name) => series((now, before) => gainOf(now, before, name) / (now.time - before.time)),
    mean: (amount, per) =>
      series((now, before) => ratio(gainOf(now, before, amount), gainOf(now, before, per))),
  };
}
