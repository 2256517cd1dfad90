import sys

from mindspeed_muon.cli import main

if __name__ == "__main__":
    sys.exit(main())
