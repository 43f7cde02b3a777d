import { createInbox } from "@nats-io/nats-core";
import { Bell } from "./bell.js";
import type { Connection, Message, Subscription } from "./connection.js";
import { unavailable } from "./error.js";

/** A process whose timer fires this late was busy, and may not have read what has come. */
const LATE_MS = 500;

export const isNoResponders = (message: Message) => message.data.length === 0 && message.headers?.code === 503;

/** A fresh reply subject, read with a time limit. */
export class Inbox {
  readonly subject: string;
  readonly #subscription: Subscription;
  readonly #messages: Message[] = [];
  readonly #bell = new Bell();
  #error: Error | null = null;

  constructor(connection: Connection) {
    // A login may be confined to its own inbox prefix, which the connection's interface does not tell.
    this.subject = createInbox((connection as { options?: { inboxPrefix?: string } }).options?.inboxPrefix);
    this.#subscription = connection.subscribe(this.subject, {
      callback: (error, message) => {
        if (error) this.#error = error;
        else this.#messages.push(message);
        this.#bell.ring();
      },
    });
    void this.#subscription.closed.then(() => this.#bell.ring());
  }

  /** The next message, or nothing once `performance.now()` has passed `until`. */
  async next(until: number, signal: AbortSignal): Promise<Message | undefined> {
    signal.throwIfAborted();
    const isIdle = () => this.#messages.length === 0 && !this.#error && !this.#subscription.isClosed();
    while (isIdle() && performance.now() < until) await this.#bell.wait(signal, until - performance.now());
    if (isIdle() && performance.now() > until + LATE_MS) await this.#bell.wait(signal, LATE_MS);
    if (isIdle() || this.#messages.length > 0) return this.#messages.shift();
    throw unavailable(`NATS: ${this.#error?.message ?? "the connection is closed"}`, false);
  }

  /** Stays open while `take` wants more, for `ms` at most. That wait does not keep the process alive. */
  linger(ms: number, take: (message: Message) => boolean): void {
    const signal = AbortSignal.timeout(ms);
    const read = async () => {
      for (;;) {
        while (this.#messages.length === 0) await this.#bell.wait(signal);
        if (!take(this.#messages.shift() as Message)) return;
      }
    };
    const close = () => this.close();
    read().then(close, close);
  }

  close(): void {
    this.#subscription.unsubscribe();
  }
}
