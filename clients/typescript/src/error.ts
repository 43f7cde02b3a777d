interface Details {
  param?: string;
  retryable?: boolean;
  retryAfterMs?: number;
}

/** Why a job has no whole answer: a worker's `error` frame, or the client's own finding in the same form. */
export class InferryError extends Error {
  override readonly name = "InferryError";
  /** A status code, as in HTTP. */
  readonly code: number;
  /** A stable word for the cause, such as `context_exceeded`. */
  readonly kind: string;
  /** The job's field at fault. */
  readonly param: string | undefined;
  /** Whether the job may succeed later. The client has already retried it. */
  readonly retryable: boolean;
  readonly retryAfterMs: number | undefined;

  constructor(code: number, kind: string, message: string, details: Details = {}) {
    super(message);
    this.code = code;
    this.kind = kind;
    this.param = details.param;
    this.retryable = details.retryable ?? false;
    this.retryAfterMs = details.retryAfterMs;
  }
}

export const badReply = (message: string) => new InferryError(502, "bad_reply", message);

export const unavailable = (message: string, retryable = true) =>
  new InferryError(503, "worker_unavailable", message, { retryable });

export const notFound = (model: string) =>
  new InferryError(404, "model_not_found", `no worker serves the model ${JSON.stringify(model)}`);

export const tooLate = () =>
  new InferryError(504, "timeout", "the job did not finish in time", { param: "timeout_ms" });
