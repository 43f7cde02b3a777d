import { notFound } from "./error.js";

export type Kind = "chat" | "completion" | "embedding";

/** A server closes a connection that sends a line of over 4,096 bytes. */
const MAX_SUBJECT_BYTES = 3072;

export function jobSubject(prefix: string, kind: Kind, model: string): string {
  const bytes = new TextEncoder().encode(model);
  let name = "";
  for (const [at, byte] of bytes.entries()) {
    const char = String.fromCharCode(byte);
    const isPlain =
      char === "." ? at > 0 && at < bytes.length - 1 && !name.endsWith(".") : /[!-~]/.test(char) && !/[*>%]/.test(char);
    name += isPlain ? char : `%${byte.toString(16).toUpperCase().padStart(2, "0")}`;
  }
  const subject = `${prefix}.v1.${kind}.${name}`;
  if (!name || subject.length > MAX_SUBJECT_BYTES) throw notFound(model);
  return subject;
}
