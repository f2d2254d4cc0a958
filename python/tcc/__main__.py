"""Runs the command line as `python -m tcc`, for machines where `tcc` is the Tiny C Compiler."""

from tcc.cli import main

if __name__ == "__main__":
    main()
