"""The saved form of a module: its folder, its manifest, and the standalone C project."""
