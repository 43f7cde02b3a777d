import { badReply } from "./error.js";
import type { Frame, Prompt } from "./types.js";

interface Resumed {
  index: number;
  token_ids?: number[];
  finish_reason?: string;
}

/** Lengths of a prompt's text and ids. */
type Extent = [text: number, ids: number];

/** What the reader has been given, so that attempts join into one stream. */
export class Seen {
  /** The most progress so far, since a job that starts again makes none below it. */
  best = 0;
  /** Tokens, finishes, vectors and pieces of long prompts. A short one comes even if the engine fails. */
  #progress = 0;
  #nextSeq = 0;
  readonly #begun = new Map<number, Resumed>();
  readonly #promptGiven = new Map<number, Extent>();
  readonly #promptSent = new Map<number, Extent>();

  /** Takes the caller's own `resume`, which a worker has checked by the time that it is used. */
  constructor(resume: unknown) {
    for (const choice of Array.isArray(resume) ? resume : []) this.#begun.set(choice?.index, structuredClone(choice));
  }

  get hasStart(): boolean {
    return this.#nextSeq > 0;
  }

  get hasTokens(): boolean {
    return [...this.#begun.values()].some((choice) => choice?.token_ids?.length);
  }

  /** The `resume` of the next attempt. */
  nextAttempt(): Resumed[] | undefined {
    this.#promptSent.clear();
    return this.#begun.size > 0 ? [...this.#begun.values()].sort((a, b) => a.index - b.index) : undefined;
  }

  forgetChoices(): void {
    this.#begun.clear();
    this.#promptGiven.clear();
    this.#progress = 0;
  }

  /** Makes this the reader's next frame. False if the reader has had it from an earlier attempt. */
  admit(frame: Frame): boolean {
    if (frame.type === "start") {
      if (this.hasStart) return false;
    } else if (!this.hasStart) {
      throw badReply(`a ${frame.type} frame came before start`);
    } else if (frame.type === "prompt") {
      if (!this.#trim(frame)) return false;
      if (frame.more) this.#progress++;
      else this.#begin(frame.index);
    } else if (frame.type === "delta") {
      const choice = this.#begin(frame.index);
      choice.token_ids ??= [];
      for (const id of frame.token_ids) choice.token_ids.push(id);
      choice.finish_reason = frame.finish_reason;
      this.#progress += frame.token_ids.length + (frame.finish_reason ? 1 : 0);
    } else if (frame.type === "embedding") {
      if (this.#begun.has(frame.index)) return false;
      this.#begun.set(frame.index, { index: frame.index });
      this.#progress++;
    }
    this.best = Math.max(this.best, this.#progress);
    frame.seq = this.#nextSeq++;
    return true;
  }

  #begin(index: number): Resumed {
    const choice = this.#begun.get(index) ?? { index, token_ids: [] };
    this.#begun.set(index, choice);
    return choice;
  }

  /** A prompt that was cut short comes again from its start, maybe in other pieces. */
  #trim(piece: Prompt): boolean {
    const [givenText, givenIds] = this.#promptGiven.get(piece.index) ?? [0, 0];
    const [sentText, sentIds] = this.#promptSent.get(piece.index) ?? [0, 0];
    const [text, ids] = [sentText + piece.text.length, sentIds + piece.token_ids.length];
    this.#promptSent.set(piece.index, [text, ids]);
    this.#promptGiven.set(piece.index, [Math.max(text, givenText), Math.max(ids, givenIds)]);
    piece.text = piece.text.slice(givenText - sentText);
    piece.token_ids = piece.token_ids.slice(givenIds - sentIds);
    piece.logprobs = piece.logprobs.slice(givenIds - sentIds);
    return text > givenText || ids > givenIds || !piece.more;
  }
}
