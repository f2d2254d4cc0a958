"""Products on instructions that multiply small matrices: the tiles of Intel's AMX, and Arm's smmla and bfmmla."""
