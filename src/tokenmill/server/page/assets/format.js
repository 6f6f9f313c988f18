export function bytes(count) {
  if (count >= 1e9) return `${(count / 1e9).toFixed(1)} GB`;
  if (count >= 1e6 || count === 0) return `${Math.round(count / 1e6)} MB`;
  return `${Math.ceil(count / 1e3)} kB`;
}

export function duration(seconds) {
  return seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(2)} s`;
}

/** A place in a recording, as in 1:05. */
export function clock(seconds) {
  return `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
}

export function count(value) {
  return value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });
}

export function compact(value) {
  return value.toLocaleString("en", { notation: "compact" });
}

/** A probability, with enough digits to tell small ones apart. */
export function score(share) {
  const notation = share !== 0 && Math.abs(share) < 1e-8 ? "scientific" : "standard";
  const maximumSignificantDigits = Math.abs(share) < 0.01 ? 2 : 4;
  return share.toLocaleString("en", { style: "percent", notation, maximumSignificantDigits });
}

export function percent(share) {
  return `${count(100 * share)}%`;
}
