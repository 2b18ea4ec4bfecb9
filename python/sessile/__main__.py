import sys

from sessile._cli import main

sys.exit(main())
