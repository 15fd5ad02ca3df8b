"""Run paritycheck from a checkout: python cli.py --help."""

from paritycheck.commands import main

if __name__ == "__main__":
    main()
