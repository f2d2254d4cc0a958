"""Lowers the graph IR to loops, prints them as source code and builds that into a library."""
