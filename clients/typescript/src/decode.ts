// Checks a frame's JSON, fills in what the wire leaves out, and drops unknown fields.

import { badReply, InferryError } from "./error.js";
import type { Frame } from "./types.js";

export type WireFrame =
  | Frame
  | { type: "ping"; seq: number; control: string }
  | { type: "error"; seq: number; error: InferryError }
  | { type: "unknown"; seq: number };

type Read<T> = (value: unknown, name: string) => T;

function checked<T>(isValid: (value: unknown) => boolean): Read<T> {
  return (value, name) => {
    if (!isValid(value)) throw badReply(`a reply has no valid ${name}`);
    return value as T;
  };
}

function or<T, const U>(read: Read<T>, fallback: U): Read<T | U> {
  return (value, name) => (value == null ? fallback : read(value, name));
}

function list<T>(read: Read<T>): Read<T[]> {
  return (value, name) => array(value ?? [], name).map((item) => read(item, name));
}

function object<T>(fields: { [K in keyof T]: Read<T[K]> }): Read<T> {
  const readers = Object.entries<Read<unknown>>(fields);
  return (value, name) => {
    const given = record(value, name);
    const known: Record<string, unknown> = {};
    for (const [key, read] of readers) {
      const field = read(given[key], key);
      if (field !== undefined) known[key] = field;
    }
    return known as T;
  };
}

const optional = <T>(read: Read<T>) => or(read, undefined);
const array = checked<unknown[]>(Array.isArray);
const record = checked<Record<string, unknown>>((it) => typeof it === "object" && it !== null && !Array.isArray(it));
const string = checked<string>((it) => typeof it === "string");
const number = checked<number>((it) => typeof it === "number");
const count = checked<number>((it) => Number.isInteger(it) && (it as number) >= 0);
const boolean = checked<boolean>((it) => typeof it === "boolean");
// White space in a subject would break the caller's connection.
const subject = checked<string>((it) => typeof it === "string" && /^\S{0,3072}$/.test(it));
const [text, flag, total, control] = [or(string, ""), or(boolean, false), or(count, 0), or(subject, "")];

const token = { id: count, token: text, bytes: list(count), logprob: or(number, null) };
const logprob = object({ ...token, top_logprobs: optional(list(object(token))) });
const tokens = { index: count, text, token_ids: list(count), logprobs: list(logprob) };
const callee = object({ name: optional(string), arguments: text });

const start = object({ id: text, model: text, fingerprint: text, worker: text, control, warnings: list(string) });
const prompt = object({ ...tokens, more: flag });
const delta = object({
  ...tokens,
  reasoning: text,
  tool_calls: list(object({ index: count, id: optional(string), function: (it, name) => callee(it ?? {}, name) })),
  hidden_states: list(list(number)),
  finish_reason: optional(string),
  matched_stop: optional((it, name) => (typeof it === "string" ? it : count(it, name))),
});
const embedding = object({
  index: count,
  embedding: (it, name) => (typeof it === "string" ? it : list(number)(array(it, name), name)),
});
const usage = object({ prompt_tokens: total, completion_tokens: total, cached_tokens: total, reasoning_tokens: total });
const failure = object({
  code: count,
  kind: string,
  message: text,
  param: optional(string),
  retryable: flag,
  retry_after_ms: optional(count),
});

const utf8 = new TextDecoder("utf-8", { fatal: true });

function parse(data: Uint8Array): unknown {
  try {
    return JSON.parse(utf8.decode(data));
  } catch {
    throw badReply("a reply is not JSON");
  }
}

/** Gives nothing for the receipt of a JetStream stream that records jobs. */
export function decode(data: Uint8Array): WireFrame | undefined {
  const frame = record(parse(data), "frame");
  if (frame.type === undefined) return undefined;
  const [type, seq] = [string(frame.type, "type"), count(frame.seq, "seq")];
  switch (type) {
    case "start":
      return { type, seq, ...start(frame, type) };
    case "prompt":
      return { type, seq, ...prompt(frame, type) };
    case "delta":
      return { type, seq, ...delta(frame, type) };
    case "embedding":
      return { type, seq, ...embedding(frame, type) };
    case "done":
      return { type, seq, usage: usage(frame.usage, "usage") };
    case "ping":
      return { type, seq, control: control(frame.control, "control") };
    case "error": {
      const { code, kind, message, retry_after_ms: retryAfterMs, ...details } = failure(frame, type);
      return { type, seq, error: new InferryError(code, kind, message, { ...details, retryAfterMs }) };
    }
    default:
      return { type: "unknown", seq };
  }
}
