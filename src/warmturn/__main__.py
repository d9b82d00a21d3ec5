import sys

from warmturn.cli import main

sys.exit(main())
