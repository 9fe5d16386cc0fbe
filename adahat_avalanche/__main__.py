"""`python -m adahat_avalanche` is the `adahat` command."""

import sys

from adahat_avalanche.cli import main

sys.exit(main())
