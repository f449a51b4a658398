"""The devices: their interface, how they are found, and one package for each API."""
