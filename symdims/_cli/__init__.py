"""This package is the command line. `command.main` carries it out."""
