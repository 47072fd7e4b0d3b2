# Whatever this machine has.
memory_gib: null # of one rank's device; null: ask the device
timeout_minutes: 30 # how long a rank waits for the others
