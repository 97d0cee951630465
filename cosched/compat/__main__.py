import sys

from cosched.compat import main

sys.exit(main())
