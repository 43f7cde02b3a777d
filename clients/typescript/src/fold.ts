import type { Reader } from "./reader.js";
import type { Answer, Choice, Delta, Frame, Prompt } from "./types.js";

/** Sums a stream into a whole answer. */
export class Fold implements Reader {
  readonly answer: Answer = {
    id: "",
    model: "",
    fingerprint: "",
    warnings: [],
    usage: { prompt_tokens: 0, completion_tokens: 0, cached_tokens: 0, reasoning_tokens: 0 },
    choices: [],
    embeddings: [],
  };
  readonly #choices = new Map<number, Choice>();

  give(frame: Frame): boolean {
    if (frame.type === "start") {
      const { id, model, fingerprint, warnings } = frame;
      Object.assign(this.answer, { id, model, fingerprint, warnings });
    } else if (frame.type === "prompt") {
      addPrompt(this.#choice(frame.index), frame);
    } else if (frame.type === "delta") {
      addDelta(this.#choice(frame.index), frame);
    } else if (frame.type === "embedding") {
      this.answer.embeddings.push({ index: frame.index, embedding: frame.embedding });
    } else {
      this.answer.usage = frame.usage;
      this.answer.choices = [...this.#choices.values()].sort((a, b) => a.index - b.index);
      this.answer.embeddings.sort((a, b) => a.index - b.index);
    }
    return true;
  }

  async room(): Promise<void> {}

  restart(): boolean {
    this.#choices.clear();
    return true;
  }

  #choice(index: number): Choice {
    let choice = this.#choices.get(index);
    if (!choice) {
      choice = { index, text: "", reasoning: "", tool_calls: [], token_ids: [], logprobs: [], hidden_states: [] };
      this.#choices.set(index, choice);
    }
    return choice;
  }
}

/** A spread into `push` would overflow the stack on a long prompt. */
function append<T>(list: T[], more: T[]): void {
  for (const item of more) list.push(item);
}

function addTokens(sum: Prompt | Delta, piece: Prompt | Delta): void {
  sum.text += piece.text;
  append(sum.token_ids, piece.token_ids);
  append(sum.logprobs, piece.logprobs);
}

function addPrompt(choice: Choice, piece: Prompt): void {
  choice.prompt ??= { index: piece.index, text: "", token_ids: [], logprobs: [], more: false };
  addTokens(choice.prompt, piece);
}

function addDelta(choice: Choice, delta: Delta): void {
  addTokens(choice, delta);
  choice.reasoning += delta.reasoning;
  append(choice.hidden_states, delta.hidden_states);
  if (delta.finish_reason !== undefined) choice.finish_reason = delta.finish_reason;
  if (delta.matched_stop !== undefined) choice.matched_stop = delta.matched_stop;
  for (const piece of delta.tool_calls) {
    const call = choice.tool_calls.find(({ index }) => index === piece.index);
    if (call) call.function.arguments += piece.function.arguments;
    else choice.tool_calls.push(piece);
  }
}
