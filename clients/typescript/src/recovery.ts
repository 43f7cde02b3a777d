import { Attempt } from "./attempt.js";
import { MAX_TIMER_MS, sleep } from "./bell.js";
import { Body } from "./body.js";
import type { Bus, Fields } from "./bus.js";
import { InferryError, notFound, tooLate, unavailable } from "./error.js";
import type { Reader } from "./reader.js";
import { Retries } from "./retries.js";
import { Seen } from "./seen.js";
import { jobSubject, type Kind } from "./subjects.js";
import type { Frame, Job } from "./types.js";

/** Attempts in a row that may start and bring nothing. The job may be what kills them. */
const MAX_STRIKES = 3;
/** At the deadline the worker's own error, or its last frame, may be on its way. */
const DEADLINE_GRACE_MS = 100;
const CHECK_CONNECTION_EVERY_MS = 50;
/** A model that was served this recently is waited for, as its workers may be restarting. */
const SERVED_FOR_MS = 60_000;

/** What a job takes from its client and its call. */
export interface Call {
  bus: Bus;
  prefix: string;
  retryForMs: number;
  /** When each model was last served. */
  served: Map<string, number>;
  kind: Kind;
  model: string;
  headers: Fields;
}

/** Sends a job until its answer is whole. */
export class Recovery {
  readonly bus: Bus;
  readonly body: Body;
  readonly #stop = new AbortController();
  readonly signal = this.#stop.signal;
  /** Set by `run`, since a stream may be read long after its call. */
  retries!: Retries;
  /** How often a worker that ran the job was taken for dead, on its silence alone. */
  workersGivenUp = 0;
  readonly #seen: Seen;
  #deadline = Infinity;
  #model: string;
  #strikes = 0;
  #isFresh = true;
  #canContinue = true;
  #metBadToken = false;
  /** What ended the last attempt that had started. */
  #loss: InferryError | undefined;

  constructor(
    private readonly call: Call,
    job: Job,
    readonly reader: Reader,
  ) {
    this.bus = call.bus;
    this.body = new Body(job);
    this.#seen = new Seen(this.body.varying.resume);
    this.#model = call.model;
  }

  async run(signal?: AbortSignal): Promise<void> {
    signal?.throwIfAborted();
    this.retries = new Retries(this.call.retryForMs);
    // Any other value goes to the worker as it is, to be refused there.
    const timeout = this.body.varying.timeout_ms ?? 0;
    if (Number.isInteger(timeout) && timeout > 0) this.#deadline = performance.now() + timeout;
    const abort = () => this.stop(signal?.reason);
    signal?.addEventListener("abort", abort);
    const limit = this.#deadline - performance.now() + DEADLINE_GRACE_MS;
    const timer = limit < MAX_TIMER_MS ? setTimeout(() => this.stop(tooLate()), limit) : undefined;
    try {
      for (let error = await this.#attempt(); error; error = await this.#attempt()) await this.#prepareRetry(error);
    } finally {
      clearTimeout(timer);
      signal?.removeEventListener("abort", abort);
    }
  }

  /** Cancels the job. `run` then throws `reason`. */
  stop(reason?: unknown): void {
    this.#stop.abort(reason);
  }

  /** The error for "no responders". */
  absent = (): InferryError => notFound(this.#model);

  /** Waits out a NATS outage. What was published meanwhile would be dropped, or sent when nobody wants it. */
  async connected(): Promise<void> {
    while (this.bus.isAway) {
      if (this.retries.spend() === 0) throw unavailable("no NATS server can be reached");
      await sleep(CHECK_CONNECTION_EVERY_MS, this.signal);
    }
    this.signal.throwIfAborted();
  }

  /** Gives the reader a frame that it has not had. Returns whether it has room for more. */
  passOn(frame: Frame, bytes: number): boolean {
    const { best } = this.#seen;
    if (!this.#seen.admit(frame)) return true;
    if (frame.type === "start") {
      Object.assign(this.body.varying, { job_id: frame.id, fingerprint: frame.fingerprint });
      // Behind an alias there may be several models, and only this one can go on with the answer.
      this.#model = frame.model || this.#model;
    }
    if (frame.type === "start" || frame.type === "done") {
      for (const model of [this.call.model, this.#model]) this.call.served.set(model, performance.now());
    }
    if (frame.type === "start" || this.#seen.best > best) this.retries = new Retries(this.call.retryForMs);
    return this.reader.give(frame, bytes);
  }

  /** Returns what ended the attempt, unless that was `done`. */
  async #attempt(): Promise<InferryError | undefined> {
    const subject = jobSubject(this.call.prefix, this.call.kind, this.#model);
    const [attempt, best] = [new Attempt(this), this.#seen.best];
    try {
      await this.connected();
      // The first attempt has the caller's own `timeout_ms`.
      if (this.#loss && this.#deadline < Infinity) {
        this.body.varying.timeout_ms = Math.ceil(this.#deadline - performance.now());
        if (this.body.varying.timeout_ms <= 0) throw tooLate();
      }
      const inbox = await this.bus.send(subject, this.body.encode(), this.call.headers, this.signal, this.absent);
      await attempt.follow(inbox);
      return undefined;
    } catch (error) {
      this.signal.throwIfAborted();
      if (!(error instanceof InferryError)) throw error;
      if (error.kind === "lease_lapsed" && !attempt.hasStalled) this.body.lengthenLease();
      if (this.#seen.best > best || attempt.hasStalled) this.#strikes = 0;
      else if (attempt.hasStarted && error.code !== 429 && !attempt.isUnanswered) this.#strikes++;
      if (attempt.hasStarted) this.#loss = undefined;
      if (attempt.control || !this.bus.isUnsettled) this.#isFresh &&= error.kind === "model_not_found";
      return error;
    }
  }

  /** Readies the next attempt, or throws the error that the reader gets. */
  async #prepareRetry(cause: InferryError): Promise<void> {
    const seen = this.#seen;
    let error = cause;
    const isAbsent = error.kind === "model_not_found";
    if (isAbsent && this.#isFresh && !this.bus.isUnsettled) {
      if (performance.now() > (this.call.served.get(this.#model) ?? -Infinity) + SERVED_FOR_MS) throw error;
      this.#isFresh = false;
    }
    if (error.kind === "unsupported" && error.param === "resume" && seen.hasStart && seen.hasTokens && this.#loss) {
      [this.#canContinue, error] = [false, this.#loss];
    }
    // A second one is no accident, and sampling past each would hide a wrong tokenizer.
    if (error.kind === "undecodable_token" && this.#metBadToken) throw error;
    this.#metBadToken ||= error.kind === "undecodable_token";

    const pause = error.retryable || isAbsent ? this.retries.pause(error.retryAfterMs) : undefined;
    if (pause === undefined || this.#strikes >= MAX_STRIKES) {
      // The model exists, so what became of its worker says more.
      throw isAbsent && seen.hasStart ? (this.#loss ?? error) : error;
    }
    if (error.retryAfterMs !== undefined && performance.now() + pause >= this.#deadline) throw error;
    if (seen.hasStart) {
      if (!this.#canContinue && seen.hasTokens) {
        if (!this.reader.restart()) throw error;
        seen.forgetChoices();
      }
      this.body.varying.resume = seen.nextAttempt();
    }
    this.#loss ??= error;
    await sleep(pause, this.signal);
  }
}
