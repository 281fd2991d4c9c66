"""A module for each subcommand, with a function `run(args)`. Their arguments are in `cli.arguments`."""
