// Makes one call for the scenarios' runner, and prints what the client gives as JSON lines.
//
//     node driver.mjs NATS_URL CALL_FILE

import { readFile } from "node:fs/promises";
import { text } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { connect } from "@nats-io/transport-node";
import { Client, InferryError } from "../dist/index.js";

const METHODS = {
  chat: ["chat", "streamChat"],
  completion: ["complete", "streamComplete"],
  embedding: ["embed", "streamEmbed"],
};

const print = (line) => console.log(JSON.stringify(line));

const [servers, file] = process.argv.slice(2);
const call = JSON.parse(await readFile(file, "utf8"));
const connection = await connect({ servers, maxReconnectAttempts: -1, reconnectTimeWait: 200 });
const client = new Client(connection, { tenant: call.tenant });
const [whole, stream] = METHODS[call.kind];
const request = [call.model, call.job, { traceparent: call.traceparent }];

try {
  if (call.whole) {
    print({ type: "result", ...(await client[whole](...request)) });
  } else {
    let count = 0;
    const frames = client[stream](...request);
    // The call has copied the job, so no worker may see this.
    for (const name of Object.keys(call.job)) delete call.job[name];
    for await (const frame of frames) {
      print(frame);
      if (++count === call.leave_after) {
        if (call.impatient) await Promise.all([frames.next(), frames.return()]);
        break;
      }
      if (count === 1 && call.pause_ms) await sleep(call.pause_ms);
    }
  }
} catch (error) {
  if (!(error instanceof InferryError)) throw error;
  print({ type: "error", code: error.code, kind: error.kind, message: error.message });
}
print({ type: "end" });

// With the connection open, the runner can tell a client that has stopped from one that has gone.
await text(process.stdin);
await connection.close();
