"""Runs inside the cluster, and starts there each command that arrives as a line of JSON."""

import json
import os
import subprocess
import sys

print("ready", flush=True)
for line in sys.stdin:
    command, folder, environment = json.loads(line)
    done = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    print(json.dumps([done.returncode, done.stdout, done.stderr]), flush=True)
