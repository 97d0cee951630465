"""What runs inside the daemon beside scheduling. A module here names its `Part` class as `PART`."""
