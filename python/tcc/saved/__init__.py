"""The saved form of a module: its folder, its manifest, its weights, and the standalone C project."""
