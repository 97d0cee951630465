import sys

from cosched.cli.main import main

sys.exit(main())
