"""Times `extract_many` with whichever client is on the path. It reads its job from standard input."""

import json
import sys
import time

from structgen import Client

if __name__ == "__main__":
    job = json.load(sys.stdin)
    with Client(job["url"]) as client:
        list(client.extract_many(job["warm_up"], job["schema"], concurrency=job["clients"]))
        started, was_busy = time.time(), time.process_time()
        results = list(client.extract_many(job["texts"], job["schema"], concurrency=job["clients"]))
        ended, busy = time.time(), time.process_time() - was_busy
    print(json.dumps([started, ended, busy, sum(result.error is not None for result in results)]))
