"""The same program as `dndfnet-train`; see `python train.py --help`."""

from dndfnet.cli.train import main

if __name__ == "__main__":
    main()
