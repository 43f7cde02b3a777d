export { type CallOptions, Client, type ClientOptions, type Frames } from "./client.js";
export type { Connection } from "./connection.js";
export { InferryError } from "./error.js";
export type * from "./types.js";
