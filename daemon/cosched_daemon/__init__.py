"""coschedd, the scheduler daemon, and cosched-gateway, its relay on login nodes."""
