"""The OpenAI Agents SDK holds a chat of two turns, one whole and one streamed. agents.rs runs this."""

import asyncio

from agents import Agent, ModelSettings, Runner, set_tracing_disabled

set_tracing_disabled(True)
settings = ModelSettings(temperature=0, max_tokens=16)
agent = Agent("Guide", instructions="Answer briefly.", model="openai/HuggingFaceTB/SmolLM2-135M-Instruct", model_settings=settings)


async def main():
    first = await Runner.run(agent, "What is the capital of France?")
    print(first.final_output)
    second = Runner.run_streamed(agent, [*first.to_input_list(), {"role": "user", "content": "And of Italy?"}])
    async for _ in second.stream_events():
        pass
    print(second.final_output)


asyncio.run(main())
