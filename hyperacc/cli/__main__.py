import sys

from hyperacc.cli import main

if __name__ == "__main__":
    sys.exit(main())
