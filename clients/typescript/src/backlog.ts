import { Bell } from "./bell.js";
import type { Reader } from "./reader.js";
import type { Frame } from "./types.js";

const MAX_BYTES = 8 << 20;

/** Holds a stream's frames, so that its lease is renewed however slowly they are read. */
export class Backlog implements Reader {
  #frames: [Frame, bytes: number][] = [];
  #bytes = 0;
  readonly #filled = new Bell();
  readonly #drained = new Bell();

  give(frame: Frame, bytes: number): boolean {
    this.#frames.push([frame, bytes]);
    this.#bytes += bytes;
    this.#filled.ring();
    return this.#bytes < MAX_BYTES;
  }

  /** Waits for half of it, or each frame read would cost a replay. */
  async room(signal: AbortSignal): Promise<void> {
    while (this.#bytes > MAX_BYTES / 2) await this.#drained.wait(signal);
  }

  restart(): boolean {
    return false;
  }

  /** Yields the frames until `job` has ended, then throws its error if it has one. */
  async *read(job: Promise<void>, signal?: AbortSignal): AsyncGenerator<Frame, void> {
    let hasEnded = false;
    const end = () => {
      hasEnded = true;
      this.#filled.ring();
    };
    job.then(end, end);
    while (!hasEnded || this.#frames.length > 0) {
      if (this.#frames.length === 0) await this.#filled.wait();
      for (const [frame, bytes] of this.#frames.splice(0, 256)) {
        signal?.throwIfAborted();
        this.#bytes -= bytes;
        this.#drained.ring();
        yield frame;
      }
    }
    await job;
  }
}
