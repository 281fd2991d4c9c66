"""The program of each family: a function that appends the ops of its decoder. `Family.program` names it."""
