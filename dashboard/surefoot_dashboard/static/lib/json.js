// JSON in which a whole number past 2**53, such as a seed, keeps all its digits.

const exactly = (_, value, { source } = {}) =>
  /^-?\d{16,}$/.test(source) && !Number.isSafeInteger(value) ? BigInt(source) : value;

export const parse = (text) => JSON.parse(text, /[:,[]-?\d{16}/.test(text) ? exactly : undefined);

export const stringify = (all) =>
  JSON.stringify(all, (_, value) => (typeof value === "bigint" ? JSON.rawJSON(value) : value));
