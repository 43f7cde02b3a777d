export { type CallOptions, Client, type ClientOptions, type Frames } from "./client.js";
export { InferryError } from "./error.js";
export type * from "./types.js";
