"""spark-submit --py-files dist/sparkkm.zip jobs/fit.py, with the arguments of `sparkkm fit`."""

import sys

from sparkkm.stage.cli import main

if __name__ == "__main__":
    sys.exit(main(["fit", *sys.argv[1:]]))
