// Streams one answer, on the stock NATS client (`npm install` in this folder). It fails if a frame
// or the worker is lost; recover.py shows how to go on.
//
//     node ask.mjs nats://127.0.0.1:4222 MODEL "Why is the sky blue?"

import { connect, createInbox } from "@nats-io/transport-node";

async function* deltas(bus, model, job) {
  const inbox = bus.subscribe(createInbox());
  const body = JSON.stringify({ ...job, stream: true });
  bus.publish(`llm.v1.chat.${model}`, body, { reply: inbox.getSubject() });
  // A live worker pings every second.
  const silence = setTimeout(() => inbox.unsubscribe(), 5000).unref();
  let seq = 0;
  for await (const message of inbox) {
    silence.refresh();
    if (message.headers?.code === 503) throw new Error(`no worker serves ${model}`);
    if (message.data.length === 0) break;
    const frame = message.json();
    // The receipt of a stream that records jobs has no type.
    if (!frame.type) continue;
    if (frame.type === "error") throw new Error(frame.message);
    if (frame.seq !== seq) break;
    if (frame.type === "done") return;
    if (frame.type === "delta") yield frame;
    if (frame.type !== "ping") seq++;
  }
  throw new Error("part of the answer is lost");
}

const [servers, model, question] = process.argv.slice(2);
const bus = await connect({ servers });
try {
  const job = { messages: [{ role: "user", content: question }], temperature: 0 };
  for await (const delta of deltas(bus, model, job)) process.stdout.write(delta.text ?? "");
  console.log();
} catch (error) {
  console.error(`error: ${error.message}`);
  process.exitCode = 1;
} finally {
  await bus.close();
}
