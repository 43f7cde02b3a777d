const FIRST_BACKOFF_MS = 20;
const MAX_BACKOFF_MS = 500;
/** Enough for several outages while a job waits in queues, yet a job that kills its workers ends. */
const MAX_REFILLS = 3;

/** How long a job may still be sent again. Each new token brings a new one. */
export class Retries {
  #left: number;
  #refillLeft: number;
  #since = performance.now();
  #backoff = FIRST_BACKOFF_MS;

  constructor(private readonly limitMs: number) {
    this.#left = limitMs;
    this.#refillLeft = MAX_REFILLS * limitMs;
  }

  /** A worker has the job, so the failures before it are over, and its time in a queue does not count. */
  noteSignOfLife(): void {
    const refill = this.#left < this.limitMs ? Math.min(this.limitMs - this.#left, this.#refillLeft) : 0;
    this.#left += refill;
    this.#refillLeft -= refill;
    this.#since = performance.now();
  }

  /** Counts the time since the last sign of life, and returns what is left. */
  spend(): number {
    const now = performance.now();
    this.#left = Math.max(0, this.#left - (now - this.#since));
    this.#since = now;
    return this.#left;
  }

  /** The pause before the next attempt, if any. It is random, since a lost worker's callers all start at once. */
  pause(askedMs = 0): number | undefined {
    const [left, backoff] = [this.spend(), this.#backoff * (0.5 + Math.random() / 2)];
    this.#backoff = Math.min(2 * this.#backoff, MAX_BACKOFF_MS);
    return askedMs < left ? Math.min(askedMs + backoff, left) : undefined;
  }
}
