// Jobs and replies, with the wire's field names. A string or list that the wire leaves out is empty here.

/** Fields that are not named here go to the worker as they are. */
export interface Job {
  /** One deadline for all attempts. */
  timeout_ms?: number;
  [field: string]: unknown;
}

export interface ChatJob extends Job {
  messages: readonly object[];
}

/** A text, token ids, or a list of either. */
export type Input = string | readonly number[] | readonly string[] | readonly (readonly number[])[];

export interface CompletionJob extends Job {
  prompt: Input;
}

export interface EmbeddingJob extends Job {
  input: Input;
  encoding_format?: "float" | "base64";
}

export interface Logprob {
  id: number;
  token: string;
  bytes: number[];
  /** Null for a prompt's first token. */
  logprob: number | null;
  top_logprobs?: Logprob[];
}

/** In a delta, only a call's first piece has `id` and `name`, and the pieces' `arguments` join to JSON. */
export interface ToolCall {
  index: number;
  id?: string;
  function: { name?: string; arguments: string };
}

export interface Usage {
  prompt_tokens: number;
  completion_tokens: number;
  cached_tokens: number;
  reasoning_tokens: number;
}

export interface Start {
  id: string;
  model: string;
  fingerprint: string;
  worker: string;
  /** Whoever knows this subject can read and cancel the job. */
  control: string;
  warnings: string[];
}

export interface Prompt {
  index: number;
  text: string;
  token_ids: number[];
  logprobs: Logprob[];
  /** Another piece of this prompt follows. */
  more: boolean;
}

export interface Delta {
  index: number;
  text: string;
  reasoning: string;
  tool_calls: ToolCall[];
  token_ids: number[];
  logprobs: Logprob[];
  hidden_states: number[][];
  /** `stop`, `length`, `tool_calls` or `cancelled`, on a choice's last delta. */
  finish_reason?: string;
  matched_stop?: string | number;
}

export interface Embedding {
  index: number;
  /** A string with `encoding_format: "base64"`. */
  embedding: number[] | string;
}

/** `seq` counts from 0 with no gap, across all attempts. */
export type Frame = { seq: number } & (
  | ({ type: "start" } & Start)
  | ({ type: "prompt" } & Prompt)
  | ({ type: "delta" } & Delta)
  | ({ type: "embedding" } & Embedding)
  | { type: "done"; usage: Usage }
);

/** The sum of one choice's frames. */
export interface Choice extends Delta {
  prompt?: Prompt;
}

export interface Answer extends Omit<Start, "worker" | "control"> {
  usage: Usage;
  choices: Choice[];
  embeddings: Embedding[];
}
