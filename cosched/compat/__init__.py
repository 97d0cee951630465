"""Other schedulers' commands, as thin skins on the client."""
