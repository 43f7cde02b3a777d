/** `setTimeout` fires at once for anything longer. */
export const MAX_TIMER_MS = 2 ** 31 - 1;

/** Wakes one waiter. Every wait of a job goes through one, so an abort leaves no timer behind. */
export class Bell {
  ring = () => {};

  /** Ends on a ring or after `ms`, and throws the signal's reason on an abort. */
  async wait(signal?: AbortSignal, ms?: number): Promise<void> {
    signal?.throwIfAborted();
    await new Promise<void>((resolve) => {
      const end = () => {
        clearTimeout(timer);
        signal?.removeEventListener("abort", end);
        this.ring = () => {};
        resolve();
      };
      const timer = ms === undefined ? undefined : setTimeout(end, Math.min(Math.ceil(ms), MAX_TIMER_MS));
      signal?.addEventListener("abort", end);
      this.ring = end;
    });
    signal?.throwIfAborted();
  }
}

export const sleep = (ms: number, signal: AbortSignal) => new Bell().wait(signal, ms);
