// What a page shows is kept in its address, so that reload, Back and a shared link all keep it.

const query = () => new URLSearchParams(location.search);

export const inUrl = (name) => query().get(name);

export const allInUrl = (name) => query().getAll(name);

/** Each value may be a list. One that is empty, false or null is left out. */
export function keepInUrl(values) {
  const kept = query();
  for (const [name, value] of Object.entries(values)) {
    kept.delete(name);
    for (const each of [value].flat()) if (each || each === 0) kept.append(name, each);
  }
  const search = kept.size ? `?${kept}` : "";
  history.replaceState(null, "", location.pathname + search + location.hash);
}

/** A chart's range, as `keepInUrl` keeps a pair of numbers. */
export function rangeInUrl(name) {
  const [from, to] = allInUrl(name).map(Number);
  return from < to && Math.max(-from, to) < 1e17 ? [from, to] : null;
}
