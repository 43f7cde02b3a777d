import { InferryError } from "./error.js";
import type { Job } from "./types.js";

const MAX_BYTES = 32 << 20;
const LEASE_MS = 5000;
const MAX_LEASE_MS = 4 * LEASE_MS;
const RENEW_EVERY_MS = 1000;

const utf8 = new TextEncoder();

function write(fields: Job): string {
  let param: string | undefined;
  try {
    return JSON.stringify(fields, function (this: unknown, name, value) {
      if (this === fields) param = name;
      // JSON would turn it into null, which a worker reads as unset.
      if (typeof value === "number" && !Number.isFinite(value)) throw new RangeError("a number must be finite");
      return value;
    });
  } catch (error) {
    throw new InferryError(400, "invalid_job", `${param}: ${(error as Error).message}`, { param });
  }
}

/** A job's JSON, written once, and the few fields that differ for each attempt. */
export class Body {
  readonly varying: Job;
  /** The other fields, each after a comma, and the closing brace. */
  readonly #fixed: Uint8Array;
  readonly #ownLease: unknown;
  #leaseMs = LEASE_MS;

  constructor(job: Job) {
    // The subject names the model, and a server may map that to another.
    const { model: _model, stream: _stream, lease_ms, timeout_ms, job_id, fingerprint, resume, ...fixed } = job;
    this.varying = JSON.parse(write({ timeout_ms, job_id, fingerprint, resume }));
    this.#ownLease = JSON.parse(write({ lease_ms })).lease_ms;
    this.#fixed = utf8.encode(`,${write({ stream: true, ...fixed }).slice(1)}`);
    if (this.#fixed.length > MAX_BYTES) {
      throw new InferryError(413, "too_large", `the job has ${this.#fixed.length} bytes, of ${MAX_BYTES} allowed`);
    }
  }

  get renewEveryMs(): number {
    return Math.min(RENEW_EVERY_MS, typeof this.#ownLease === "number" ? this.#ownLease / 3 : Infinity);
  }

  /** A lease that lapsed while its caller lived was too short for that caller's share of the CPU. */
  lengthenLease(): void {
    this.#leaseMs = Math.min(2 * this.#leaseMs, MAX_LEASE_MS);
  }

  encode(): Uint8Array {
    const fields = { ...this.varying, lease_ms: this.#ownLease ?? this.#leaseMs };
    const head = utf8.encode(JSON.stringify(fields).slice(0, -1));
    const whole = new Uint8Array(head.length + this.#fixed.length);
    whole.set(head);
    whole.set(this.#fixed, head.length);
    return whole;
  }
}
