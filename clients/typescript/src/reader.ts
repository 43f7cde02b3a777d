import type { Frame } from "./types.js";

/** Where a job's frames go. */
export interface Reader {
  /** Returns whether there is room for more. */
  give(frame: Frame, bytes: number): boolean;
  room(signal: AbortSignal): Promise<void>;
  /** Forgets the choices so far, if it can, for an answer that must start again. */
  restart(): boolean;
}
