"""The same program as `dndfnet-eval`; see `python eval.py --help`."""

from dndfnet.cli.eval import main

if __name__ == "__main__":
    main()
