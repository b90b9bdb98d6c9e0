"""Polls a key with redis-py's Lock, and prints its attempt count, grant count and seconds.

Each grant increments the key `counter` without atomicity. The argument is the server's port.
"""
import sys
import time

import redis

server = redis.Redis(host="127.0.0.1", port=int(sys.argv[1]))
lock = server.lock("REDIS_LOCK_k", timeout=30)
attempt_count, grant_count, started = 200, 0, time.monotonic()
for _ in range(attempt_count):
    if lock.acquire(blocking=False):
        server.set("counter", int(server.get("counter")) + 1)
        lock.release()
        grant_count += 1
    time.sleep(0.01)
print(attempt_count, grant_count, time.monotonic() - started)
