import { Backlog } from "./backlog.js";
import { Bus } from "./bus.js";
import type { Connection } from "./connection.js";
import { Fold } from "./fold.js";
import { type Call, Recovery } from "./recovery.js";
import type { Kind } from "./subjects.js";
import type { Answer, ChatJob, CompletionJob, EmbeddingJob, Frame, Job } from "./types.js";

export interface ClientOptions {
  /** The workers' `--prefix`. The default is `llm`. */
  prefix?: string;
  /** Sent as the header `Inferry-Tenant`. */
  tenant?: string;
  /** How long a job that makes no progress is sent again. The default is 30 s. */
  retryForMs?: number;
}

export interface CallOptions {
  /** An abort cancels the job, and the call throws the signal's `reason`. */
  signal?: AbortSignal;
  traceparent?: string;
  tracestate?: string;
}

/** A stream sends its job when it is first read, and cancels it when the loop is left. */
export type Frames = AsyncGenerator<Frame, void>;

/** Sends jobs over the caller's own connection, and never closes it. A failure throws `InferryError`. */
export class Client {
  readonly #shared: Omit<Call, "kind" | "model">;

  constructor(connection: Connection, { prefix = "llm", tenant, retryForMs = 30_000 }: ClientOptions = {}) {
    if (!/^[^\s.*>]+(\.[^\s.*>]+)*$/.test(prefix)) throw new TypeError("prefix must be a subject with no wildcard");
    if (!(retryForMs >= 0)) throw new TypeError("retryForMs must be 0 or more");
    if (tenant !== undefined && !isTenant(tenant)) {
      throw new TypeError("a tenant's name has 1 to 128 bytes, no control characters, and no space at either end");
    }
    const headers: Call["headers"] = tenant === undefined ? {} : { "Inferry-Tenant": tenant };
    this.#shared = { bus: Bus.of(connection), prefix, retryForMs, served: new Map(), headers };
  }

  chat(model: string, job: ChatJob, options: CallOptions = {}): Promise<Answer> {
    return this.#whole("chat", model, job, options);
  }

  complete(model: string, job: CompletionJob, options: CallOptions = {}): Promise<Answer> {
    return this.#whole("completion", model, job, options);
  }

  embed(model: string, job: EmbeddingJob, options: CallOptions = {}): Promise<Answer> {
    return this.#whole("embedding", model, job, options);
  }

  streamChat(model: string, job: ChatJob, options: CallOptions = {}): Frames {
    return this.#stream("chat", model, job, options);
  }

  streamComplete(model: string, job: CompletionJob, options: CallOptions = {}): Frames {
    return this.#stream("completion", model, job, options);
  }

  streamEmbed(model: string, job: EmbeddingJob, options: CallOptions = {}): Frames {
    return this.#stream("embedding", model, job, options);
  }

  async #whole(kind: Kind, model: string, job: Job, options: CallOptions): Promise<Answer> {
    const fold = new Fold();
    await new Recovery(this.#call(kind, model, options), job, fold).run(options.signal);
    return fold.answer;
  }

  /** No generator itself, so that the job is copied at the call. */
  #stream(kind: Kind, model: string, job: Job, options: CallOptions): Frames {
    const backlog = new Backlog();
    const recovery = new Recovery(this.#call(kind, model, options), job, backlog);
    const frames = read(recovery, backlog, options.signal);
    // A generator would put these behind a `next` that is waiting.
    for (const name of ["return", "throw"] as const) {
      const leave = frames[name].bind(frames);
      frames[name] = (value: undefined) => {
        recovery.stop(LEFT);
        return leave(value);
      };
    }
    return frames;
  }

  #call(kind: Kind, model: string, { traceparent, tracestate }: CallOptions): Call {
    const headers = { ...this.#shared.headers };
    for (const [name, value] of Object.entries({ traceparent, tracestate })) {
      // These often come from outside, and one that a header can't carry should not fail the job.
      if (value && /^[\t -~]{1,1024}$/.test(value)) headers[name] = value;
    }
    return { ...this.#shared, kind, model, headers };
  }
}

const LEFT = Symbol("the reader has left");

async function* read(recovery: Recovery, backlog: Backlog, signal?: AbortSignal): Frames {
  const running = recovery.run(signal);
  try {
    yield* backlog.read(running, signal);
  } catch (error) {
    if (error !== LEFT) throw error;
  } finally {
    recovery.stop();
    // So that the cancel is published before the caller can close its connection.
    await running.catch(() => {});
  }
}

function isTenant(name: string): boolean {
  return /^\P{Cc}+$/u.test(name) && name.trim() === name && new TextEncoder().encode(name).length <= 128;
}
