import { headers } from "@nats-io/nats-core";
import type { Connection } from "./connection.js";
import { decode } from "./decode.js";
import { badReply, type InferryError, unavailable } from "./error.js";
import { Inbox, isNoResponders } from "./inbox.js";

/** Even where the server allows more: a link further on may not. */
const MAX_PAYLOAD = 1 << 20;
const HEADER_ROOM = 4096;
const PART_WAIT_MS = 3000;
/** After a server's restart, workers may be later to reconnect than their callers. */
const RECONNECT_LAG_MS = 3000;

export type Fields = Record<string, string>;

const buses = new WeakMap<Connection, Bus>();

/** The bare transport: nothing is sent again here. */
export class Bus {
  /** A closed connection is not away, since waiting for it is of no use. */
  isAway = false;
  #backAt = -Infinity;

  /** Clients share one, since its watch lasts as long as the connection. */
  static of(connection: Connection): Bus {
    const bus = buses.get(connection) ?? new Bus(connection);
    buses.set(connection, bus);
    return bus;
  }

  private constructor(private readonly connection: Connection) {
    void this.#watch();
  }

  /** Whether "no responders" may only mean that a worker is not back yet. */
  get isUnsettled(): boolean {
    return this.isAway || performance.now() < this.#backAt + RECONNECT_LAG_MS;
  }

  /** A lost message is made up for by the next one, or by the lease. */
  control(subject: string, op: "renew" | "cancel"): void {
    if (!subject || this.isAway) return;
    try {
      this.connection.publish(subject, JSON.stringify({ op }));
    } catch {
      // The connection is closing, which the inbox reports.
    }
  }

  request(subject: string, body: Uint8Array | string, fields: Fields = {}): Inbox {
    let inbox: Inbox | undefined;
    try {
      const all = Object.keys(fields).length > 0 ? headers() : undefined;
      for (const [name, value] of Object.entries(fields)) all?.set(name, value);
      inbox = new Inbox(this.connection);
      this.connection.publish(subject, body, { reply: inbox.subject, headers: all });
      return inbox;
    } catch (error) {
      inbox?.close();
      throw unavailable(`NATS: ${(error as Error).message}`, false);
    }
  }

  /** Sends a job, in parts if it is large. Throws `absent()` if nobody takes the first of several parts. */
  async send(subject: string, body: Uint8Array, fields: Fields, signal: AbortSignal, absent: () => InferryError) {
    const limit = Math.min(this.connection.info?.max_payload ?? MAX_PAYLOAD, MAX_PAYLOAD);
    const size = limit - Math.min(HEADER_ROOM, Math.floor(limit / 4));
    if (body.length <= size) return this.request(subject, body, fields);
    for (let offset = 0, to = subject; ; offset += size) {
      const part = { ...fields, "Inferry-Part": `${offset}/${body.length}` };
      const inbox = this.request(to, body.subarray(offset, offset + size), part);
      if (offset + size >= body.length) return inbox;
      const next = await nextPartSubject(inbox, signal).finally(() => inbox.close());
      if (!next) throw offset === 0 ? absent() : unavailable("the worker left during the upload");
      to = next;
    }
  }

  async #watch(): Promise<void> {
    for await (const { type } of this.connection.status()) {
      if (type === "disconnect") this.isAway = true;
      if (type === "reconnect") [this.isAway, this.#backAt] = [false, performance.now()];
    }
    this.isAway = false;
  }
}

async function nextPartSubject(inbox: Inbox, signal: AbortSignal): Promise<string | undefined> {
  const until = performance.now() + PART_WAIT_MS;
  for (;;) {
    const message = await inbox.next(until, signal);
    if (!message) throw unavailable("no worker answered a part of the job");
    if (isNoResponders(message)) return undefined;
    const subject = message.headers?.get("Inferry-Next-Part") ?? "";
    if (/^\S{1,3072}$/.test(subject)) return subject;
    const frame = decode(message.data);
    if (frame) throw frame.type === "error" ? frame.error : badReply("the answer to a part names no next subject");
  }
}
