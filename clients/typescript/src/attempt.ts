import { sleep } from "./bell.js";
import { decode } from "./decode.js";
import { unavailable } from "./error.js";
import { type Inbox, isNoResponders } from "./inbox.js";
import type { Recovery } from "./recovery.js";

const MAX_SILENCE_MS = 3000;
/** It doubles each time that it runs out, so a worker that is only slow is not given up again and again. */
const REPLAY_WAIT_MS = 1000;
const MAX_DOUBLINGS = 3;
/** Replays in a row that may meet the same gap. */
const MAX_FRUITLESS_REPLAYS = 3;
const RECONNECT_RETRY_MS = 200;
/** A worker slows a stream that has sent 15 MiB since the last `renew`. */
const RENEW_AFTER_BYTES = 4 << 20;

/** Why the reading of an inbox ended. `absent` is "no responders", and `stalled` a reader that is far behind. */
type Ending = "done" | "gap" | "silent" | "absent" | "stalled" | "replay_gone";

/** One sending of a job: reads its frames in order, fills gaps by `replay`, and renews its lease. */
export class Attempt {
  /** Empty until a worker has shown that it has the job. */
  control = "";
  hasStalled = false;
  /** Its worker fell silent but is still on the bus, so it is paused or cut off, and not dead. */
  isUnanswered = false;
  #nextSeq = 0;
  /** Whether the current inbox has had anything from the worker. */
  #isAnswered = false;

  constructor(private readonly job: Recovery) {}

  get hasStarted(): boolean {
    return this.#nextSeq > 0;
  }

  /** Gives the reader the frames up to `done`. */
  async follow(inbox: Inbox): Promise<void> {
    const { job } = this;
    try {
      let ending = await this.#read(inbox, MAX_SILENCE_MS);
      if (ending === "absent") throw job.absent();
      for (let fruitless = 0; ending !== "done"; ) {
        if (ending === "stalled") {
          this.hasStalled = true;
          await job.reader.room(job.signal);
          job.retries.noteSignOfLife();
        }
        const from = this.#nextSeq;
        const next = this.control && fruitless < MAX_FRUITLESS_REPLAYS ? await this.#replay() : undefined;
        if (!next) throw unavailable(ending === "silent" ? "the worker is silent" : `frames are lost from seq ${from}`);
        fruitless = next === "gap" && this.#nextSeq === from ? fruitless + 1 : 0;
        ending = next;
      }
    } catch (error) {
      job.bus.control(this.control, "cancel");
      throw error;
    }
  }

  /** Reads on from a fresh inbox. Gives nothing if the worker is gone, or no longer has the frames. */
  async #replay(): Promise<Ending | undefined> {
    const { job } = this;
    const longer = REPLAY_WAIT_MS << Math.min(this.hasStarted ? job.workersGivenUp : 0, MAX_DOUBLINGS);
    const waitMs = Math.max(REPLAY_WAIT_MS, Math.min(longer, job.retries.spend() / 4));
    for (;;) {
      await job.connected();
      const inbox = job.bus.request(this.control, JSON.stringify({ op: "replay", from: this.#nextSeq }));
      const ending = await this.#read(inbox, waitMs);
      if (ending === "replay_gone") return undefined;
      if (this.#isAnswered) return ending;
      if (!job.bus.isUnsettled || job.retries.spend() === 0) {
        this.isUnanswered = ending === "silent";
        if (this.isUnanswered && this.hasStarted) job.workersGivenUp++;
        return undefined;
      }
      await sleep(RECONNECT_RETRY_MS, job.signal);
    }
  }

  /** Closes the inbox when it returns, so that the worker sees that nobody listens there. */
  async #read(inbox: Inbox, firstWaitMs: number): Promise<Ending> {
    const { job } = this;
    let [until, unrenewedBytes] = [performance.now() + firstWaitMs, 0];
    const renew = () => {
      unrenewedBytes = 0;
      job.bus.control(this.control, "renew");
    };
    const renewals = setInterval(renew, job.body.renewEveryMs);
    this.#isAnswered = false;
    try {
      for (;;) {
        const message = await inbox.next(until, job.signal);
        if (!message) return "silent";
        if (isNoResponders(message)) return "absent";
        const bytes = message.data.length;
        const frame = bytes > 0 ? decode(message.data) : "end";
        if (!frame) continue;
        this.#isAnswered = true;
        until = performance.now() + MAX_SILENCE_MS;
        // The empty message comes after the last frame, so that one is lost.
        if (frame === "end") return "gap";
        if (frame.type === "start" || frame.type === "ping") this.control = frame.control || this.control;
        if (frame.type === "error" && frame.error.kind === "replay_gone") return "replay_gone";
        if (frame.seq > this.#nextSeq) return "gap";
        if (frame.type === "error") throw frame.error;
        job.retries.noteSignOfLife();
        unrenewedBytes += bytes;
        // Before start, a worker that doubts whether its caller is still there waits for this.
        if ((frame.type === "ping" && !this.hasStarted) || unrenewedBytes >= RENEW_AFTER_BYTES) renew();
        if (frame.type === "ping" || frame.seq < this.#nextSeq) continue;
        this.#nextSeq++;
        const hasRoom = frame.type === "unknown" || job.passOn(frame, bytes);
        if (frame.type === "done") return "done";
        if (!hasRoom) return "stalled";
      }
    } finally {
      clearInterval(renewals);
      if (job.signal.aborted && !this.control) this.#cancelOnceNamed(inbox);
      else inbox.close();
    }
  }

  /** A job that was only just sent names its control subject within a second. Nobody waits for this. */
  #cancelOnceNamed(inbox: Inbox): void {
    inbox.linger(MAX_SILENCE_MS, (message) => {
      const frame = decode(message.data);
      if (frame?.type === "start" || frame?.type === "ping") this.job.bus.control(frame.control, "cancel");
      return frame === undefined;
    });
  }
}
