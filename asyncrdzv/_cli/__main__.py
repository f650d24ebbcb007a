import sys

from asyncrdzv._cli import main

sys.exit(main())
