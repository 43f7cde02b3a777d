import type { Msg, PublishOptions } from "@nats-io/nats-core";

export type Message = Pick<Msg, "data" | "headers">;

export interface Subscription {
  readonly closed: Promise<unknown>;
  isClosed(): boolean;
  unsubscribe(): void;
}

/** What is used of a `NatsConnection`. Asking for all of it would refuse one from another version of nats-core. */
export interface Connection {
  readonly info?: { max_payload: number };
  publish(subject: string, data: Uint8Array | string, options?: Pick<PublishOptions, "reply" | "headers">): void;
  subscribe(subject: string, options: { callback: (error: Error | null, message: Message) => undefined }): Subscription;
  status(): AsyncIterable<{ type: string }>;
}
