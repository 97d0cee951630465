"""cosched top. It asks the daemon only for what is on the screen, and never from the UI thread."""
