"""OpenAI's batch code, as its guide has it. api.rs runs this, and kills processes meanwhile."""

import json
import sys
import time

import openai

address, path = sys.argv[1:]
client = openai.OpenAI(base_url=f"http://{address}/v1", api_key="key", max_retries=8, _strict_response_validation=True)

with open(path, "rb") as rows:
    file = client.files.create(file=rows, purpose="batch", expires_after={"anchor": "created_at", "seconds": 3600})
assert client.files.retrieve(file.id) == file and file.expires_at == file.created_at + 3600
batch = client.batches.create(
    input_file_id=file.id, endpoint="/v1/completions", completion_window="24h", metadata={"night": "é"}
)
print("created", flush=True)

while batch.status in ("validating", "in_progress", "finalizing"):
    time.sleep(0.5)
    batch = client.batches.retrieve(batch.id)
assert batch.status == "completed" and batch.metadata == {"night": "é"}, batch
assert list(client.batches.list()) == [batch]

with open(path, "rb") as rows:
    text = rows.read()
assert client.files.content(file.id).read() == text
wanted = sorted(json.loads(line)["custom_id"] for line in text.splitlines())
output = client.files.content(batch.output_file_id).read()
results = [json.loads(line) for line in output.splitlines()]
[failure] = [json.loads(line) for line in client.files.content(batch.error_file_id).text.splitlines()]
assert sorted(result["custom_id"] for result in [*results, failure]) == wanted
assert all(result["response"]["status_code"] == 200 for result in results)
assert failure["error"]["line"] == 1 and client.files.retrieve(batch.output_file_id).bytes == len(output)
counts = batch.request_counts
assert (counts.total, counts.completed, counts.failed) == (len(wanted), len(wanted) - 1, 1)

deleted = [client.files.delete(listed.id).id for listed in client.files.list(limit=2)]
assert sorted(deleted) == sorted([file.id, batch.output_file_id, batch.error_file_id])
assert not list(client.files.list()) and client.batches.retrieve(batch.id) == batch
