"""The Hydra configs, installed as `dndfnet.conf`."""
